"""The parts that an export is made of, in any format. All their text is untrusted."""

from typing import Literal

from quire.core.checks import CheckFacts
from quire.core.messages import Image, ToolCall
from quire.core.records import Record, to_json
from quire.core.text import one_line
from quire.ledger import entries
from quire.reports.export.command_changes import CommandChanges


class MessagePart(Record, frozen=True):
    """A message from the user, or a note from Quire to the model. `files` are names and texts."""

    speaker: str
    text: str
    images: tuple[Image, ...]
    files: list[tuple[str, str]]


class StepPart(Record, frozen=True):
    """The start of a reply, with the size of the request that it answers."""

    number: int
    tokens: int
    estimated: bool
    window: int | None


class ReplyPart(Record, frozen=True):
    """The model's words, in Markdown."""

    text: str


class ThoughtPart(Record, frozen=True):
    """The model's reasoning. `evicted` gives the reason if it has left the working set."""

    text: str
    evicted: str | None


class CheckPart(Record, frozen=True):
    """The result of a check. `worker` names who ran it, if the session's own agent did not."""

    check: str
    passed: bool
    exit_code: int | None
    facts: CheckFacts
    worker: str = ""

    @property
    def heading(self) -> str:
        whose = f" of the worker {self.worker}" if self.worker else ""
        status = f" (exit status {self.exit_code})" if self.exit_code else ""
        return f"Check{whose} {'passed' if self.passed else 'failed'}: {self.check}{status}"


class CallPart(Record, frozen=True):
    """A call and its result, whole even if it has been `evicted`, with the `checks` that it ran."""

    call: ToolCall
    result: entries.ToolReturned | None = None
    evicted: str | None = None
    checks: tuple[CheckPart, ...] = ()
    changes: CommandChanges = CommandChanges()

    @property
    def target(self) -> str:
        return self.call.summary.removeprefix(one_line(self.call.name, 120)).strip()

    @property
    def outcome(self) -> str:
        outcome = self.result.outcome if self.result else "unanswered"
        # A pipe hides the status of a check, so that its command succeeds.
        has_failed = not all(check.passed for check in self.checks)
        return "failed" if outcome == "ok" and has_failed else outcome

    @property
    def time(self) -> str:
        if self.result is None:
            return ""
        taken = self.result.duration_ms
        return f"{taken} ms" if taken < 1000 else f"{taken / 1000:,.1f} s"

    @property
    def arguments(self) -> str:
        """The arguments, one to a line. Strings are unquoted, so that a script can be copied."""
        lines = []
        for name, value in self.call.arguments.items():
            text = value if isinstance(value, str) else to_json(value).decode()
            lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
        return "\n".join(lines)

    @property
    def output(self) -> str:
        return self.result.message.text if self.result else ""

    @property
    def images(self) -> list[Image]:
        blocks = self.result.message.content if self.result else ()
        return [block for block in blocks if isinstance(block, Image)]

    @property
    def diff(self) -> str:
        diff = self.result.details.get("diff") if self.result else None
        return diff if isinstance(diff, str) else ""


class CompactionPart(Record, frozen=True):
    """An eviction or a summary after `step`. `summary` is what the model wrote, in Markdown."""

    id: str
    kind: Literal["eviction", "summary"]
    step: int
    text: str
    summary: str = ""


class RemarkPart(Record, frozen=True):
    """Anything else that happened, in a sentence."""

    text: str
    tone: Literal["plain", "good", "doubtful", "bad"] = "plain"


Part = (
    MessagePart
    | StepPart
    | ReplyPart
    | ThoughtPart
    | CallPart
    | CheckPart
    | CompactionPart
    | RemarkPart
)
