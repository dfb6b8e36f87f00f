"""The messages of a conversation, in a form that is independent of any provider."""

from typing import Any, Literal

from quire.core.records import Count, Record, new_id
from quire.core.text import one_line

EVICTED_PREFIX = "[evicted ref="
"""The prefix of the marker that replaces an evicted result. The result's ref follows."""
TIMELINE_HEADING = "[quire] Timeline of old steps, with refs to recall:"
"""The first line of the note that replaces a run of steps."""
INTERNAL_CALL_PREFIX = "quire-"
"""The prefix of the id of a call that Quire made, and no model."""


class Text(Record, frozen=True, tag="text"):
    """A block of plain text."""

    text: str


class Image(Record, frozen=True, tag="image"):
    """A picture. `blob` names its file in the blob folder."""

    media_type: str
    blob: str


class Thinking(Record, frozen=True, tag="thinking"):
    """Reasoning that is not part of the answer. `opaque` is for the model that wrote it."""

    text: str
    opaque: dict[str, Any] | None = None


class ToolCall(Record, frozen=True, tag="toolCall"):
    """A complete request to run a tool. `opaque` is for the model that wrote it."""

    id: str
    name: str
    arguments: dict[str, Any]
    opaque: dict[str, Any] | None = None

    @property
    def subject(self) -> str:
        """The command, path or other thing that the call acts on."""
        if self.name == "apply_patch" and "patch" in self.arguments:
            from quire.core.patches import paths_in

            folder = str(self.arguments.get("cwd") or ".")
            return " ".join(paths_in(str(self.arguments["patch"]), folder))
        if self.name == "jobs" and self.arguments.get("action") == "send":
            options = self.arguments.get("options")
            given = self.arguments | (options if isinstance(options, dict) else {})
            return " ".join(str(given[key]) for key in ("action", "id", "text") if key in given)
        keys = ("command", "pattern", "op", "path", "check", "url", "action", "id", "name")
        return " ".join(str(self.arguments[key]) for key in keys if key in self.arguments)

    @property
    def summary(self) -> str:
        """The tool and its subject, in one line for people."""
        return one_line(f"{self.name} {self.subject}", 120)


def internal_call(tool: str, /, **arguments: Any) -> ToolCall:
    """Return a call that Quire makes itself. Its result is in the ledger, and no reply holds it."""
    return ToolCall(INTERNAL_CALL_PREFIX + new_id(), tool, arguments)


class Usage(Record, frozen=True):
    """Token counts and their cost. `input` leaves out what came from the server's cache.

    They are `estimated` if any of them is Quire's own figure, for one that a server did not give.
    """

    input: Count = 0
    output: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
    reasoning: Count = 0
    cost_usd: float | None = None
    estimated: bool = False

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost_usd, other.cost_usd) if cost is not None]
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.reasoning + other.reasoning,
            sum(costs) if costs else None,
            self.estimated or other.estimated,
        )


Block = Text | Image | Thinking | ToolCall

StopReason = Literal["stop", "toolUse", "length", "callCut", "malformed", "aborted"]
"""Why a reply ended. `length` and `callCut` ran out of tokens, in its words or in a call.

Only a `toolUse` reply holds calls: an incomplete call is never kept.
"""


class _Message(Record, frozen=True, tag_field="role"):
    content: tuple[Block, ...]

    @property
    def text(self) -> str:
        return "\n\n".join(block.text for block in self.content if isinstance(block, Text))


WORKER_RESULT = "[worker result]"
"""The start of a message in which the user passes on what a worker wrote."""


class UserMessage(_Message, frozen=True, tag="user"):
    """The user's words, or a note from Quire that travels in the user's role."""

    origin: Literal["user", "steer", "quire"] = "user"


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """One reply. `wire` and `model` say whom the opaque data in its blocks is for.

    `fault` tells the model what was wrong with a `malformed` reply.
    """

    stop: StopReason = "stop"
    usage: Usage | None = None
    wire: str = ""
    model: str = ""
    fault: str = ""

    @property
    def calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class ToolMessage(_Message, frozen=True, tag="toolResult"):
    """The result of one call, as the model reads it."""

    tool_call_id: str
    tool_name: str
    is_error: bool = False


Message = UserMessage | AssistantMessage | ToolMessage


def note(text: str) -> UserMessage:
    """Return a message from Quire to the model, for the tail of the conversation."""
    return UserMessage((Text(f"[quire] {text}"),), origin="quire")
