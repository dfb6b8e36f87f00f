"""A session's events, as the updates that an editor shows."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from acp import schema

from quire.chat.ledger_events import own_words
from quire.core import events
from quire.core.diffs import diff_rows
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall, UserMessage
from quire.core.patch_calls import file_calls
from quire.core.text import KB, clip_line, well_formed
from quire.core.tool import Tool
from quire.ledger.entries import BoardSet

MAX_SHOWN = 16 * KB

_STATES: dict[str, schema.PlanEntryStatus] = {"active": "in_progress", "completed": "completed"}


class UpdateTranslator:
    """Models use a call's id again in later replies, so the editor's id names the reply too."""

    def __init__(self, root: Path, tools: Callable[[], Mapping[str, Tool]] = dict) -> None:
        self._tools = tools
        self._root, self._reply, self._has_words = root, "", False
        self._running: set[str] = set()

    def live(self, event: events.Event) -> Iterator[Any]:
        match event:
            case events.TextDelta():
                self._has_words = True
                yield said(event.text)
            case events.ThinkingDelta():
                yield schema.AgentThoughtChunk(content=_words(event.text))
            case events.Retracted() if self._has_words:
                yield aside("The reply starts again.")
            case events.MessageAdded(message=AssistantMessage()):
                self._reply, self._has_words = event.entry, False
            case events.ToolStarted(call=call):
                self._running.add(self._id(call))
                yield schema.ToolCallStart(**self.about(call), status="in_progress")
            case events.ToolOutput(call=call):
                yield schema.ToolCallProgress(
                    tool_call_id=self._id(call), content=[shown(event.text)]
                )
            case events.ToolEnded(call=call):
                if self._id(call) not in self._running:  # it began in an earlier process
                    yield from self.live(events.ToolStarted(call))
                self._running.remove(self._id(call))
                yield self._ended(event)
            case events.Notice(level="warning" | "error") if event.topic != "denial":
                yield aside(event.text)

    def stored(self, event: events.Event) -> Iterator[Any]:
        """What was streamed the first time comes whole."""
        match event:
            case events.MessageAdded(message=UserMessage(origin="user" | "steer") as message):
                yield schema.UserMessageChunk(content=_words(own_words(message)))
            case events.MessageAdded(message=AssistantMessage() as reply):
                for block in reply.content:
                    if isinstance(block, Text | Thinking):
                        kind = events.TextDelta if isinstance(block, Text) else events.ThinkingDelta
                        yield from self.live(kind(block.text))
        yield from self.live(event)

    def about(self, call: ToolCall) -> dict[str, Any]:
        return {
            "tool_call_id": self._id(call),
            "title": well_formed(call.summary),
            "kind": tool.kind if (tool := self._tools().get(call.name)) else "other",
            "locations": [schema.ToolCallLocation(path=path) for path in self._paths(call)],
            "raw_input": call.arguments,
        }

    def changes(self, call: ToolCall, diff: str) -> list[Any]:
        """Give each hunk as its text before and after."""
        hunks = groupby(diff_rows(well_formed(diff)), lambda row: row.kind in ("gap", "file"))
        found = []
        paths = self._paths(call)
        for is_gap, group in hunks:
            rows = list(group)
            if is_gap:
                named = [str(self._root / row.text) for row in rows if row.kind == "file"]
                paths = named[-1:] if paths and named else paths
                continue
            old, new = (
                "".join(f"{row.text}\n" for row in rows if row.kind != other)
                for other in ("added", "removed")
            )
            found += [
                schema.FileEditToolCallContent(path=path, old_text=old or None, new_text=new)
                for path in paths
            ]
        return found

    def _ended(self, ended: events.ToolEnded) -> schema.ToolCallProgress:
        return schema.ToolCallProgress(
            tool_call_id=self._id(ended.call),
            status="completed" if ended.outcome == "ok" else "failed",
            content=[
                *self.changes(ended.call, ended.details.get("diff", "")),
                shown(ended.message.text),
            ],
        )

    def _id(self, call: ToolCall) -> str:
        return f"{self._reply}-{call.id}"

    def _paths(self, call: ToolCall) -> list[str]:
        paths = (each.arguments.get("path") for each in file_calls(call))
        return [well_formed(str(self._root / path)) for path in paths if isinstance(path, str)]


def said(markdown: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_words(markdown))


def aside(text: str) -> schema.AgentMessageChunk:
    """Return words of Quire's own, set off from the model's."""
    return said(f"\n\n{as_written(text)}\n\n")


def as_written(text: str, language: str = "") -> str:
    """Fence text, so that an editor reads no Markdown in it."""
    fence = "```"
    while fence in text:
        fence *= 2
    return f"{fence}{language}\n{text}\n{fence}"


def plan_of(board: BoardSet) -> schema.AgentPlanUpdate:
    wanted = (task for task in board.tasks if task.status != "cancelled")
    entries = [
        schema.PlanEntry(
            content=t.title, priority="medium", status=_STATES.get(t.status, "pending")
        )
        for t in wanted
    ]
    return schema.AgentPlanUpdate(entries=entries)


def shown(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=_words(as_written(clip_line(text, MAX_SHOWN))))


def _words(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=well_formed(text))
