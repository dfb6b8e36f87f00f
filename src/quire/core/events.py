"""The events that a session sends to its front end. Every event can be serialised."""

from collections.abc import Callable
from typing import Any, Literal

from quire.core.effects import Effect, Grant
from quire.core.messages import AssistantMessage, ToolCall, ToolMessage, Usage, UserMessage
from quire.core.records import Record
from quire.core.work import WorkerRun

CallOutcome = Literal["ok", "error", "blocked", "interrupted"]
TurnStatus = Literal["completed", "stopped", "cancelled", "failed"]
Verification = Literal["no_mutation", "validation_evidence", "unvalidated_mutation"]
"""Whether a turn changed files, and whether a check passed after its last change."""


MAIN_AGENT = "the main agent"


class Outcome(Record, frozen=True):
    """How a turn ended. `stopped` means that a guard cut it short; `reason` says why.

    `run_id` names the turn's receipt.
    """

    status: TurnStatus
    text: str
    usage: Usage
    requests: int
    reason: str | None = None
    changed: tuple[str, ...] = ()
    verification: Verification = "no_mutation"
    run_id: str = ""


class TurnStarted(Record, frozen=True, tag=True):
    """The session has begun work on a prompt."""


class StepStarted(Record, frozen=True, tag=True):
    """A request is about to go to the model."""


class TextDelta(Record, frozen=True, tag=True):
    """More of the answer."""

    text: str


class ThinkingDelta(Record, frozen=True, tag=True):
    """More of the reasoning."""

    text: str


class Retracted(Record, frozen=True, tag=True):
    """Discard the deltas of this step so far: the reply starts again."""


class MessageAdded(Record, frozen=True, tag=True):
    """A message is in the ledger, as the entry `entry`."""

    entry: str
    message: UserMessage | AssistantMessage


class ToolStarted(Record, frozen=True, tag=True):
    """A call has reached the gate."""

    call: ToolCall


class ApprovalRequested(Record, frozen=True, tag=True):
    """A call waits for an `Answer` that carries this `id`.

    `rule` names what asks. `grants` is what an answer for the session, or for always, allows.
    """

    id: str
    call: ToolCall
    effects: tuple[Effect, ...]
    reason: str
    rule: str = ""
    grants: tuple[Grant, ...] = ()
    unsandboxed: bool = False
    diff: str = ""
    asked_by: str = MAIN_AGENT


class Option(Record, frozen=True):
    """A suggested answer."""

    label: str
    description: str = ""


class Question(Record, frozen=True, rename=None):
    """One question. Any text is an answer; `options` are suggestions."""

    question: str
    header: str = ""
    options: tuple[Option, ...] = ()
    multi_select: bool = False


class QuestionsAsked(Record, frozen=True, tag=True):
    """The model waits for a `Respond` that carries this `id`."""

    id: str
    questions: tuple[Question, ...]


class ToolOutput(Record, frozen=True, tag=True):
    """The end of a running call's output so far, a few times a second."""

    call: ToolCall
    text: str


class ToolEnded(Record, frozen=True, tag=True):
    """A call has its result. `details` is for people and is not sent to the model."""

    entry: str
    call: ToolCall
    message: ToolMessage
    outcome: CallOutcome
    duration_ms: int
    details: dict[str, Any]


class JobChanged(Record, frozen=True, tag=True):
    """A background job is `queued` or `running`, or has ended in the way that `state` says."""

    id: str
    command: str
    state: str


class WorkerChanged(Record, frozen=True, tag=True):
    """A worker has started, taken a step or ended."""

    run: WorkerRun


class Notice(Record, frozen=True, tag=True):
    """Something that the person should know.

    Another event tells of a `denial` as well. A `verdict` belongs after the turn's answer. An
    `adaptation` says what Quire does differently for this server.
    """

    level: Literal["info", "warning", "error"]
    text: str
    topic: Literal["denial", "verdict", "adaptation"] | None = None


class ResultsEvicted(Record, frozen=True, tag=True):
    """These entries have left the model's view, each for its reason. The ledger keeps them."""

    reasons: dict[str, str]


class ResultRecalled(Record, frozen=True, tag=True):
    """An evicted or summarised message was fetched, by the model's `tool` or by the user."""

    ref: str
    trigger: Literal["tool", "operator"]
    tokens: int


class Progress(Record, frozen=True, tag=True):
    """How far a long job, such as a download, has come. With no `total`, `done` is in seconds."""

    label: str
    done: int
    total: int


class TurnEnded(Record, frozen=True, tag=True):
    """The last event of every turn."""

    outcome: Outcome


Delta = TextDelta | ThinkingDelta | Retracted
Event = (
    TurnStarted
    | StepStarted
    | Delta
    | MessageAdded
    | ToolStarted
    | ApprovalRequested
    | QuestionsAsked
    | ToolOutput
    | ToolEnded
    | JobChanged
    | WorkerChanged
    | Notice
    | ResultsEvicted
    | ResultRecalled
    | Progress
    | TurnEnded
)
Listener = Callable[[Event], object]


def warn_once(emit: Listener) -> Callable[[str | None], None]:
    """Return a function that gives each warning only the first time."""
    given: set[str] = set()

    def warn(text: str | None) -> None:
        if text and text not in given:
            given.add(text)
            emit(Notice("warning", text))

    return warn
