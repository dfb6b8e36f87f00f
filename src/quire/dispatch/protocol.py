"""The JSON lines between an orchestrator and a worker.

The worker's input has the spec and then orders. Its output has the run's entries and requests.
Its standard error is the control lane, where a long entry cannot hold up a heartbeat.
"""

import hashlib
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar

import msgspec

from quire.core.checks import CheckFacts
from quire.core.effects import Autonomy, Grant
from quire.core.events import ApprovalRequested, Delta
from quire.core.fetch_scope import FetchScope
from quire.core.messages import AssistantMessage, Message, Usage
from quire.core.model import ModelInfo, Prompt
from quire.core.process import ignore
from quire.core.records import Record, to_json
from quire.core.text import MB
from quire.core.work import Attestation, ParentSpan, Quality
from quire.dispatch.board import BoardEntry, Body
from quire.dispatch.recipes import Recipe
from quire.ledger.entries import KnownEntry, Protected
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.safety_file import SafetyFileRules
from quire.settings.schema import SandboxSettings, Settings, UndoSettings

VERSION = 1
CONTROL = b"@quire-control/1 "
MAX_LINE = 64 * MB
HEARTBEAT_SECONDS = 1
START_SECONDS = 120
NODE_VARIABLE = "QUIRE_NODE"
REPORT_FOLDERS = tuple(f"{PROJECT_FOLDER}/{name}/" for name in ("artifacts", "wiki"))
"""What workers read and write of Quire's own folder. It travels in frames, and not with a copy."""

DONE = 0
BAD_START = 2
"""The exit statuses of a worker that did not crash."""


class _Frame(Record, frozen=True, tag=True):
    """One line of the protocol. The name of a frame's class is its tag on the wire."""


class SentFile(Record, frozen=True):
    """A small file that travels in a spec. Its `path` is relative."""

    path: str
    data: bytes
    is_executable: bool = False


class RemoteSetup(Record, frozen=True):
    """What a worker in a node's copy of the project cannot look up there.

    `root`, `config` and `blobs` are the orchestrator's folders, by which all frames name paths.
    `config_files` make the run's config folder, and `project_files` fill gaps in the copy.
    `trusted` and `grants` are as in the user's consent. The `model` is relayed.
    """

    root: str
    config: str
    blobs: str
    model: ModelInfo
    config_files: tuple[SentFile, ...] = ()
    project_files: tuple[SentFile, ...] = ()
    trusted: dict[str, str] = {}
    grants: tuple[Grant, ...] = ()


class Spec(_Frame, frozen=True):
    """The first message to a worker: its task, recipe, settings and permissions.

    Its route is the `settings`' orchestrator. It works in `root`, by the safety files of the
    `project`, and keeps its own copy of its session
    under `folder`. Its changes are undone as part of any `parent`.
    """

    version: int
    root: str
    recipe: Recipe
    prompt: str
    settings: Settings
    project: str
    api_key: str | None = None
    grants: tuple[Grant, ...] = ()
    protected: tuple[Protected, ...] = ()
    write_roots: tuple[str, ...] | None = None
    parent: ParentSpan | None = None
    session: str = ""
    folder: str = ""
    remote: RemoteSetup | None = None
    fetch_scope: FetchScope = FetchScope()


class Command(_Frame, frozen=True):
    """A program to run in the sandbox, with its limits. `guarded` paths are read-only."""

    version: int
    root: str
    project: str
    sandbox: SandboxSettings
    guarded: tuple[str, ...]
    write_roots: tuple[str, ...] | None
    argv: tuple[str, ...]
    cwd: str
    env: dict[str, str]
    undo: UndoSettings
    session: str
    parent: ParentSpan | None
    rules: SafetyFileRules | None = None
    """The user's, for a node that cannot read the user's safety files."""


class Commands(_Frame, frozen=True):
    """An opening for a worker that takes `Execute` orders. In a `workdir`, `root` is `.`."""

    version: int
    root: str


class Probe(_Frame, frozen=True):
    """An opening that asks which of these files and servers the node cannot see."""

    version: int
    root: str
    sandbox: SandboxSettings
    files: tuple[str, ...]
    urls: dict[str, str]


class BatchOrder(_Frame, frozen=True):
    """An opening that nothing follows: it runs a command for at most `timeout` seconds.

    The worker answers with two files in `folder`.
    """

    version: int
    root: str
    command: Command
    folder: str
    timeout: float | None = None


BATCH_LOG = "output.log"
BATCH_STATUS = "status"
BATCH_TIMED_OUT = "timeout"
"""What the status file holds in place of a number."""

Opening = Spec | Commands | Probe | BatchOrder


class Renew(_Frame, frozen=True):
    """A lease: the worker may live until its own monotonic clock reads `until`."""

    until: float


class Admit(_Frame, frozen=True):
    """The acceptance of the attestation, after which the work may begin."""


class Execute(_Frame, frozen=True):
    """An order to run a command, for at most `timeout` seconds."""

    command: Command
    timeout: float | None


class Assess(_Frame, frozen=True):
    """An order to assess the latest command as a check, whose words are `argv`.

    `declared` has the text and the folder of each of the project's commands, and `builds` the
    start and the end of each whole build that the session has made in this copy.
    """

    argv: tuple[str, ...]
    name: str
    added: tuple[str, ...]
    declared: dict[str, tuple[str, str]]
    builds: dict[str, tuple[int, int]]


class Guide(_Frame, frozen=True):
    """A message for the worker's model, to be read before its next step."""

    text: str


class Restrict(_Frame, frozen=True):
    """The worker's limits from its next call on. The `protected` paths add to those that it has."""

    autonomy: Autonomy
    fetch_scope: FetchScope
    protected: tuple[Protected, ...]


class Stop(_Frame, frozen=True):
    """An order to end the run now."""


class Decision(_Frame, frozen=True):
    """The answer to an `Escalated` request."""

    request: str
    allow: bool
    reason: str = ""


class BoardUpdate(_Frame, frozen=True, tag="LedgerDelta"):
    """New entries on the batch's board."""

    entries: tuple[BoardEntry, ...]


class PostAnswered(_Frame, frozen=True):
    """The answer to a `Post`."""

    refusal: str | None = None


class ModelStreamed(_Frame, frozen=True):
    """More of the reply to the `ModelAsked` of this `number`."""

    number: int
    delta: Delta


class ModelDiscarded(_Frame, frozen=True):
    """The usage of a try at a request that was paid for, and gave no reply to keep."""

    number: int
    usage: Usage | None


class ModelReplied(_Frame, frozen=True):
    """The whole reply to a request."""

    number: int
    reply: AssistantMessage


class ModelFailed(_Frame, frozen=True):
    """The error that ended a request. `fields` are the other arguments of its class."""

    number: int
    kind: Literal["overflow", "model", "ceiling", "other"]
    message: str
    fields: dict[str, Any] = {}


ModelNews = ModelStreamed | ModelDiscarded | ModelReplied | ModelFailed
Order = (
    Renew
    | Admit
    | Execute
    | Assess
    | Guide
    | Restrict
    | Stop
    | Decision
    | BoardUpdate
    | PostAnswered
    | ModelNews
)


class Recorded(_Frame, frozen=True):
    """An entry that the worker added to its ledger."""

    entry: KnownEntry


class Escalated(_Frame, frozen=True):
    """A call that needs approval."""

    request: ApprovalRequested


class Answered(_Frame, frozen=True):
    """The worker's final answer."""

    text: str


class ReplyDelta(_Frame, frozen=True, tag="Wrote"):
    """More of the reply that is arriving. With no text, the reply starts again."""

    text: str = ""


class Printed(_Frame, frozen=True):
    """Output of a `Command`."""

    data: bytes


class Exited(_Frame, frozen=True):
    """The end of a `Command`. It has no `status` if it ran out of time."""

    status: int | None


class Assessed(_Frame, frozen=True):
    """The answer to `Assess`. There are no `facts` if the command checked nothing."""

    passed: bool
    facts: CheckFacts | None
    builds: dict[str, tuple[int, int]]


class Probed(_Frame, frozen=True):
    """The answer to a `Probe`."""

    unseen_files: tuple[str, ...]
    unseen_targets: tuple[str, ...]
    is_writable: bool
    memory: int
    build: str = ""
    git: str = ""


class ModelAsked(_Frame, frozen=True):
    """A `Request` for the orchestrator to put to the model, as it differs from the one before.

    Its messages are the first `kept` of that one's and then the `added`. Without a `prompt`, it
    has the same.
    """

    number: int
    prompt: Prompt | None
    kept: int
    added: tuple[Message, ...]
    max_tokens: int
    may_call: bool = True
    must_call: bool = False
    in_prose: bool = False
    schema: dict[str, Any] | None = None


class ModelCancelled(_Frame, frozen=True):
    """Word that the reply to the latest request is no longer wanted."""


class BlobStored(_Frame, frozen=True):
    """An image or a long result, which is sent before the first frame that names it."""

    suffix: str
    data: bytes


class Warned(_Frame, frozen=True):
    """A warning for the user."""

    text: str


class Appraised(_Frame, frozen=True):
    """What only the files of a node's copy can tell about a run that has closed.

    `fault` and `quality` are the answer's. `files` has the mode and the id of the content of each
    source file that the run left, if a check ran on those. `reports` are what it wrote in the
    `REPORT_FOLDERS`.
    """

    fault: str | None
    quality: Quality
    files: dict[str, str] | None
    reports: tuple[SentFile, ...] = ()


RemoteOutput = ModelAsked | ModelCancelled | BlobStored | Warned | Appraised
Output = (
    Recorded
    | Escalated
    | Answered
    | ReplyDelta
    | Printed
    | Exited
    | Assessed
    | Probed
    | RemoteOutput
)


class Placed(_Frame, frozen=True):
    """The start of a queued job, which the job's shell reports before there is a worker."""

    job: str
    step: str


class Announce(_Frame, frozen=True):
    """The worker's attestation, made `at` a time of its monotonic clock."""

    attestation: Attestation
    at: float


class Heartbeat(_Frame, frozen=True):
    """A sign that the worker's loop was running, `at` a time of its monotonic clock."""

    at: float


class CannotStart(_Frame, frozen=True):
    """The reason why the worker cannot do its work."""

    reason: str


class Post(_Frame, frozen=True):
    """A post for the batch's board."""

    body: Body


Control = Placed | Announce | Heartbeat | CannotStart | Post

_F = TypeVar("_F")


def encode_frame(frame: _Frame) -> bytes:
    return to_json(frame) + b"\n"


def echo_command(frame: Control) -> str:
    """Return the shell commands that write a control frame, on a line of its own."""
    line = (CONTROL + encode_frame(frame)).decode().strip()
    return f"echo >&2; echo {shlex.quote(line)} >&2"


def digest_of(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()


class FrameReader(Generic[_F]):
    """A sink that decodes lines: frames of `kind` go to `on_frame`, the rest to `on_other`."""

    def __init__(
        self,
        kind: Any,
        on_frame: Callable[[_F], None],
        on_other: Callable[[bytes], object] = ignore,
        prefix: bytes = b"",
    ) -> None:
        self._decode = msgspec.json.Decoder(kind).decode
        self._on_frame = on_frame
        self._on_other = on_other
        self._prefix = prefix
        self._unfinished = bytearray()

    def __call__(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(self._unfinished + end)
            self._unfinished = bytearray()
            self._read(line)
        if len(self._unfinished) < MAX_LINE:  # a longer one is cut, and so will not parse
            self._unfinished += rest

    def _read(self, line: bytes) -> None:
        frame = None
        with suppress(ValueError, RecursionError):
            if line.startswith(self._prefix):
                frame = self._decode(line.removeprefix(self._prefix))
        if frame is None:
            self._on_other(line + b"\n")
        else:
            self._on_frame(frame)
