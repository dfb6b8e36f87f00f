"""What an export shows, in terms of no format. All the text in it is untrusted."""

from typing import Literal

from quire.core.messages import Image, ToolCall
from quire.core.records import Record, to_json
from quire.core.text import one_line
from quire.ledger.entries import ToolReturned


class MessagePart(Record, frozen=True):
    """A message from the user, or a note from Quire to the model."""

    speaker: str
    text: str
    images: tuple[Image, ...]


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
    """Reasoning. `evicted` gives the reason if it has left the working set."""

    text: str
    evicted: str | None


class CallPart(Record, frozen=True):
    """A call and its result, whole even if it has been `evicted`."""

    call: ToolCall
    result: ToolReturned | None = None
    evicted: str | None = None

    @property
    def target(self) -> str:
        return self.call.summary.removeprefix(one_line(self.call.name, 120)).strip()

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "unanswered"

    @property
    def time(self) -> str:
        if self.result is None:
            return ""
        taken = self.result.duration_ms
        return f"{taken} ms" if taken < 1000 else f"{taken / 1000:,.1f} s"

    @property
    def arguments(self) -> str:
        """One to a line. Text stands as it is, so that a script can be read and copied."""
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
    """Room was made after `step`. `summary` is what the model wrote for it, in Markdown."""

    id: str
    kind: Literal["eviction", "summary"]
    step: int
    text: str
    summary: str = ""


class RemarkPart(Record, frozen=True):
    """Anything else that happened, in a sentence."""

    text: str
    tone: Literal["plain", "good", "doubtful", "bad"] = "plain"


Part = MessagePart | StepPart | ReplyPart | ThoughtPart | CallPart | CompactionPart | RemarkPart


class SessionExport(Record, frozen=True):
    """`facts` are the header's lines, by their labels."""

    title: str
    facts: dict[str, str]
    parts: list[Part]
