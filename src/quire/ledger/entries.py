"""Every kind of line in a ledger."""

from typing import Any, Literal

from quire.core.checks import CheckFacts
from quire.core.effects import Autonomy, Effect, Grant, Reads, Runs, Writes
from quire.core.events import CallOutcome, TurnStatus, Verification
from quire.core.messages import AssistantMessage, ToolCall, ToolMessage, Usage, UserMessage
from quire.core.model import ModelInfo, Prompt
from quire.core.records import Count, Record
from quire.core.text import format_count
from quire.core.work import Origin, ParentSpan, RunJudgement, TreeInterval, WorkOrder

FORMAT_VERSION = 1
"""Raised only when an older Quire would misread a ledger. It passes over unknown kinds."""

BACKGROUND_MODEL = "background model"
"""What reports call the model behind `MemorySet`, whose name is not recorded."""

UNSANDBOXED = "unsandboxed"
"""The `sandbox` in the details of a call that none confined."""

EvictionReason = Literal[
    "stale_after_mutation",
    "superseded_read",
    "failure_resolved",
    "listing_consumed",
    "thinking_turn_closed",
    "age_horizon",
    "operator",
]
"""Why a unit was evicted. When several apply, the first is given."""

FOLDED = "folded"
"""The reason that is shown for a unit that a timeline has replaced."""

SummaryTrigger = Literal["auto", "force", "overflow"]
ColdReason = Literal["working_set_evict", "compaction", "model_change", "prompt_change", "branch"]


class Header(Record, frozen=True, tag="quireSession", tag_field="kind"):
    """The first line of a ledger. A fork names the session and entry that it was taken from."""

    version: int
    id: str
    at: str
    cwd: str
    quire_version: str
    parent_session: str | None = None
    parent_entry: str | None = None


class BaseEntry(Record, frozen=True, kw_only=True, tag_field="kind"):
    """The fields that all entries share. The ledger fills them in as it appends."""

    id: str = ""
    parent: str | None = None
    at: str = ""


class PromptSet(BaseEntry, frozen=True, tag="prompt"):
    """The system text and tool schemas that are sent from here on."""

    prompt: Prompt


class ModelSet(BaseEntry, frozen=True, tag="model"):
    """The model that answers from here on."""

    model: ModelInfo


class AutonomySet(BaseEntry, frozen=True, tag="autonomy"):
    """The level that the gate enforces from here on."""

    level: Autonomy


class RootChanged(BaseEntry, frozen=True, tag="root"):
    """The project's root from here on. The folder that was the root until now is at `moved_to`.

    The two differ for a session that began in a subfolder, when that counted as a project.
    """

    root: str
    moved_to: str


class BatchJob(Record, frozen=True, omit_defaults=False):
    """The scheduler's job that Quire itself runs in."""

    scheduler: Literal["slurm", "pbs", "lsf"]
    id: str
    cluster: str | None = None
    partition: str | None = None
    nodes: str | None = None


class Identity(Record, frozen=True, omit_defaults=False):
    """The user, machine and process that ran a turn."""

    host: str
    user: str
    pid: int
    job: BatchJob | None


class TurnOpened(BaseEntry, frozen=True, tag="turnStart"):
    """The start of a run. It repeats the conditions, so that its receipt needs no earlier entry.

    `head` is the commit that was checked out, and `network` whether the sandbox allows one.
    """

    run: str
    model: ModelInfo
    autonomy: Autonomy
    network: bool
    identity: Identity
    quire_version: str
    head: str | None = None
    previous_run: str | None = None
    commission: WorkOrder | None = None
    root: str | None = None
    """The project's root, which may have moved since the header was written. A worker has none."""


class RunJudged(BaseEntry, frozen=True, tag="workerEnd"):
    """The orchestrator's judgement of a run, in the worker's ledger."""

    settlement: RunJudgement


class WorkerRunStarted(BaseEntry, frozen=True, tag="workerStart"):
    """The start of a worker's run, in the orchestrator's ledger."""

    run: str
    agent: str


class WorkerCheck(Record, frozen=True):
    """The result of a worker's check on a tree. `at` is by the orchestrator's clock."""

    run_id: str
    check: str
    passed: bool
    at: str
    tree: str
    facts: CheckFacts = CheckFacts()


class WorkerRunEnded(BaseEntry, frozen=True, tag="workerRun"):
    """The end of a worker's run, in the orchestrator's ledger. Its answer is in its receipt."""

    run: str
    agent: str
    origin: Origin
    usage: Usage
    checks: tuple[WorkerCheck, ...] = ()
    is_internal: bool = False


TaskStatus = Literal["pending", "active", "completed", "blocked", "cancelled"]


class BoardTask(Record, frozen=True):
    """A task on the board. `user_task` is the id of the inbox task that it was picked from."""

    id: str
    title: str
    status: TaskStatus = "pending"
    note: str = ""
    user_task: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("pending", "active")


class BoardSet(BaseEntry, frozen=True, tag="taskLedger"):
    """The whole task board from here on. `made` counts the ids that have been given out."""

    title: str = ""
    tasks: tuple[BoardTask, ...] = ()
    made: int = 0


class MemorySet(BaseEntry, frozen=True, tag="taskMemory"):
    """The session's whole memory from here on, by id. `usage` is the background model's."""

    status: str = ""
    knowledge: dict[str, str] = {}
    procedural: dict[str, str] = {}
    made: int = 0
    usage: Usage | None = None


class RequestDiscarded(BaseEntry, frozen=True, tag="discardedRequest"):
    """A request that was paid for, and whose reply was cut, cancelled or not used."""

    usage: Usage
    background: bool = False


class ShellDefinition(Record, frozen=True):
    """Bash's text for a variable, a function or an alias. With no field set, it is unset."""

    text: str = ""
    blob: str | None = None
    """Where the text is, if it is long or not ASCII."""
    secret: str | None = None
    """The id under which the running session holds a text that must not be stored."""


class ShellChanged(BaseEntry, frozen=True, tag="shell"):
    """Changes to what the session's commands start with, made under `sandbox`.

    A key is a kind and a name, such as `variable PATH`. None puts it back as Quire found it.
    """

    sandbox: str
    changes: dict[str, ShellDefinition | None]


class Snapshotted(BaseEntry, frozen=True, tag="snapshot"):
    """The project's tree before the first call of a turn that could change it."""

    tree: str
    changed_tests: tuple[str, ...] = ()
    """The files with tests or tolerances that the turn went on to change."""


class PromptCache(Record, frozen=True):
    """How a request fared in the server's prefix cache, and why a miss was to be expected."""

    backend_verdict: Literal["hot", "partial", "small", "cold"]
    expected_cold_reasons: tuple[ColdReason, ...] = ()


class MessageEntry(BaseEntry, frozen=True, tag="message"):
    """A message to or from the model."""

    message: UserMessage | AssistantMessage
    prompt_cache: PromptCache | None = None


class ToolReturned(BaseEntry, frozen=True, tag="toolResult"):
    """The result of a call, with its effects and the content hashes that the model learned."""

    message: ToolMessage
    outcome: CallOutcome
    effects: tuple[Effect, ...] = ()
    hashes: dict[str, str] = {}
    details: dict[str, Any] = {}
    duration_ms: Count = 0
    approved: bool = False
    """The user was asked, and allowed it."""
    span: ParentSpan | None = None
    """Where undo has recorded what the call changed."""

    def call_from_effects(self) -> ToolCall:
        """Return a call to show for this result, where no reply has one, as for Quire's own."""
        commands = [each.command for each in self.effects if isinstance(each, Runs)]
        paths = [str(each.path) for each in self.effects if isinstance(each, Reads | Writes)]
        arguments = {"path": paths[0]} if paths else {}
        if commands:
            arguments = {"command": " && ".join(commands)}
        return ToolCall(self.message.tool_call_id, self.message.tool_name, arguments)


class EvictedItem(Record, frozen=True):
    """One evicted unit. `marker` is sent in place of a result's body; reasoning has none."""

    ref: str
    reason: EvictionReason
    tokens_freed: int
    marker: str
    by: str | None = None


class Timeline(Record, frozen=True):
    """A run of old steps, and the `text` that is sent in place of their calls and results.

    `refs` may name earlier timelines, which this one takes in. `read` and `written` are the latest
    files that the steps touched, relative to the project.
    """

    refs: tuple[str, ...]
    text: str
    tokens_freed: int
    steps: int
    read: tuple[str, ...] = ()
    written: tuple[str, ...] = ()


class Evicted(BaseEntry, frozen=True, tag="contextEviction"):
    """The removal of units from the working set. Their entries are untouched."""

    policy_id: str
    trigger: Literal["pressure", "operator"]
    evicted: tuple[EvictedItem, ...]
    tokens_before: int
    tokens_after: int
    pressure_before: float
    saturated: bool = False
    timelines: tuple[Timeline, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        """Why each unit left, by its ref."""
        folded = {ref: FOLDED for each in self.timelines for ref in each.refs}
        return folded | {item.ref: item.reason for item in self.evicted}

    @property
    def tokens_freed(self) -> int:
        items = sum(item.tokens_freed for item in self.evicted)
        return items + sum(each.tokens_freed for each in self.timelines)

    @property
    def extent(self) -> str:
        """How much left, as in "3 items and 20 old steps"."""
        steps = sum(each.steps for each in self.timelines)
        counts = (len(self.evicted), "item"), (steps, "old step")
        return " and ".join(format_count(*each) for each in counts if each[0]) or "timeline rows"


class Recalled(BaseEntry, frozen=True, tag="contextRecall"):
    """A request for an evicted body. It counts as churn and does not undo the eviction."""

    ref: str
    trigger: Literal["tool", "operator"]
    tokens_readmitted: int
    tool_call_id: str | None = None


class Summarised(BaseEntry, frozen=True, tag="compactionSummary"):
    """A summary. `checkpoint` is sent in place of all before `first_kept` that is not `carried`."""

    summary: str
    checkpoint: str
    first_kept: str | None
    trigger: SummaryTrigger
    tokens_before: int
    tokens_after: int
    carried: tuple[str, ...] = ()
    read_files: tuple[str, ...] = ()
    modified_files: tuple[str, ...] = ()
    usage: Usage | None = None


class Granted(BaseEntry, frozen=True, tag="grant"):
    """Approvals that the user has given for the rest of the session."""

    grants: tuple[Grant, ...]


class Protected(BaseEntry, frozen=True, tag="protectedArtifact"):
    """A path that may not be written or deleted from here on or, once `released`, may be again."""

    path: str
    reason: str
    source: Literal["user", "validation"]
    released: bool = False


class Checked(BaseEntry, frozen=True, tag="check"):
    """The result of a check that ran to its end."""

    check: str
    passed: bool
    exit_code: int | None = None
    tree: TreeInterval | None = None
    facts: CheckFacts = CheckFacts()


class TurnClosed(BaseEntry, frozen=True, tag="turnEnd"):
    """How a turn ended. A turn that was killed has no such entry."""

    status: TurnStatus
    reason: str | None = None
    verification: Verification = "no_mutation"
    changed: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()
    """Those of the changed files that only a checkout, the user's hook or a delegate changed."""
    tree: str | None = None
    worker_checks: tuple[WorkerCheck, ...] = ()
    """Those that the verification rests on."""


class Branched(BaseEntry, frozen=True, tag="branch"):
    """A switch that makes its parent the end of the active branch. `left` was the end before."""

    left: str | None


class Unrecognised(BaseEntry, frozen=True, tag="unrecognised"):
    """A placeholder for a line that this version cannot interpret. The line stays in the file."""


KnownEntry = (
    PromptSet
    | ModelSet
    | AutonomySet
    | RootChanged
    | TurnOpened
    | Snapshotted
    | RunJudged
    | WorkerRunStarted
    | WorkerRunEnded
    | BoardSet
    | MemorySet
    | RequestDiscarded
    | ShellChanged
    | MessageEntry
    | ToolReturned
    | Evicted
    | Recalled
    | Summarised
    | Granted
    | Protected
    | Checked
    | TurnClosed
    | Branched
)
Entry = KnownEntry | Unrecognised


def usage_in(entry: Entry) -> Usage | None:
    """Return what the request behind an entry used, if there was one and that is known."""
    match entry:
        case MessageEntry(message=AssistantMessage(usage=usage)):
            return usage
        case Summarised() | MemorySet() | RequestDiscarded():
            return entry.usage
        case _:
            return None
