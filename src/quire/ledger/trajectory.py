"""A session from any agent, as ledger entries in Quire's own terms."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from quire.core.messages import AssistantMessage, Block, Text, ToolCall, ToolMessage, UserMessage
from quire.core.records import Record
from quire.core.text import format_count, repair_unicode
from quire.ledger.entries import MessageEntry, ToolReturned


class Trajectory(Record, frozen=True):
    """A session's messages and results, without any eviction, summary or token count.

    Each of the `warnings` is a sentence about a part of the log that was not understood.
    """

    name: str
    root: str
    entries: Sequence[MessageEntry | ToolReturned]
    warnings: Sequence[str] = ()


class TrajectoryBuilder:
    """Builds a trajectory from a log's pieces, in order. Adjacent reply blocks are joined."""

    def __init__(self) -> None:
        self.root = "/"
        self._entries: list[MessageEntry | ToolReturned] = []
        self._pending_calls: dict[str, str] = {}
        self._reply_index: int | None = None
        self._warnings: list[str] = []
        self._stray_results = 0
        self.has_calls = False

    def warn(self, clause: str) -> None:
        self._warnings.append(clause)

    def add_user_message(self, text: str, *, injected: bool = False) -> None:
        """Add the user's words, or text that the agent's program put in their place."""
        if text.strip():
            origin: Any = "quire" if injected else "user"
            self.add(MessageEntry(UserMessage((Text(repair_unicode(text)),), origin)))

    def add_reply_block(self, block: Block, *, continues: bool = False) -> None:
        """Add a block of a reply. With `continues`, it joins the last reply even across results."""
        if isinstance(block, ToolCall):
            self._pending_calls[block.id] = block.name
            self.has_calls = True
        is_adjacent = self._reply_index == len(self._entries) - 1
        if self._reply_index is None or not (continues or is_adjacent):
            self.add(MessageEntry(AssistantMessage(())))
            self._reply_index = len(self._entries) - 1
        said = self._entries[self._reply_index]
        assert isinstance(said, MessageEntry)
        grown = replace(said.message, content=(*said.message.content, block))
        self._entries[self._reply_index] = replace(said, message=grown)

    def add_result(self, call_id: str, text: str, *, failed: bool = False) -> None:
        if name := self._pending_calls.pop(call_id, None):
            message = ToolMessage((Text(repair_unicode(text)),), call_id, name, failed)
            self.add(ToolReturned(message, "error" if failed else "ok"))
        else:
            self._stray_results += 1

    def add(self, entry: MessageEntry | ToolReturned) -> None:
        self._entries.append(replace(entry, id=f"e{len(self._entries):07}"))

    def build(self, name: str) -> Trajectory:
        clauses = list(self._warnings)
        if self._stray_results:
            clauses.append(f"no call was found for {format_count(self._stray_results, 'result')}")
        if not any(isinstance(each, ToolReturned) for each in self._entries):
            clauses.append("it yields no tool results, so it says little about a policy")
        elif unanswered := self._count_unanswered():
            clauses.append(f"no result was found for {format_count(unanswered, 'call')}")
        return Trajectory(name, self.root, self._entries, [f"{name}: {each}." for each in clauses])

    def _count_unanswered(self) -> int:
        """Count calls with no result, except the last reply's, which may still have run."""
        replies = (each.message for each in self._entries[: self._reply_index or 0])
        calls = (c for reply in replies if isinstance(reply, AssistantMessage) for c in reply.calls)
        return sum(call.id in self._pending_calls for call in calls)
