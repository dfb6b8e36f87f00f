"""Units, which are the messages of the working set, and the markers of evicted ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from quire.context.access import PathAccess, absolute_path, tool_access
from quire.context.tokens import message_tokens
from quire.core.events import CallOutcome
from quire.core.messages import AssistantMessage, Message, Thinking, ToolCall, UserMessage


@dataclass(eq=False)
class Unit:
    """One message of the working set. `ref` is the id of its ledger entry.

    `turn` counts the user's messages, and `step` the replies. A result has the `call` that it
    answers. Once evicted, its message holds the marker.
    """

    ref: str
    message: Message
    turn: int
    step: int
    root: str
    call: ToolCall | None = None
    outcome: CallOutcome | None = None
    observation: Mapping[str, Any] = field(default_factory=dict)
    hashes: Mapping[str, str] = field(default_factory=dict)
    evicted: bool = False
    tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = message_tokens(self.message)

    @property
    def from_user(self) -> bool:
        return isinstance(self.message, UserMessage) and self.message.origin != "quire"

    @property
    def is_absent(self) -> bool:
        """Whether only a marker stands for it. An evicted reply has lost only its reasoning."""
        return self.evicted and not isinstance(self.message, AssistantMessage)

    @property
    def has_thinking(self) -> bool:
        return any(isinstance(block, Thinking) and block.text for block in self.message.content)

    @cached_property
    def _call_tokens(self) -> int:
        return message_tokens(AssistantMessage((self.call,))) if self.call else 0

    @property
    def tokens_with_call(self) -> int:
        """The tokens of this unit and of the call that it cannot be sent without."""
        return self.tokens + self._call_tokens

    @property
    def named_path(self) -> str | None:
        """The one file that the call was about, as the model wrote it."""
        path = self.call.arguments.get("path") if self.call else None
        return path if isinstance(path, str) else None

    @cached_property
    def tool_access(self) -> PathAccess:
        """What the call touched, if it was to one of the file tools."""
        return tool_access(self.call, self.observation, self.root) if self.call else PathAccess()

    @cached_property
    def access(self) -> PathAccess:
        """What the call touched, by way of the shell too. It is parsed only when first needed."""
        if self.call is None or self.call.name != "bash":
            return self.tool_access
        from quire.context.shell_access import shell_access

        arguments = self.call.arguments
        options = arguments.get("options")
        folder = (options if isinstance(options, dict) else {}).get("cwd", arguments.get("cwd"))
        return shell_access(
            str(arguments.get("command")), absolute_path(self.root, str(folder or "."))
        )


def without_thinking(message: AssistantMessage) -> AssistantMessage:
    """Drop the reasoning. Where a server sent it in a field, that field must still go back."""
    blocks = [
        Thinking("", {"field": block.opaque["field"]})
        if isinstance(block, Thinking) and block.opaque
        else block
        for block in message.content
        if not isinstance(block, Thinking) or (message.calls and "field" in (block.opaque or ()))
    ]
    return replace(message, content=tuple(blocks))
