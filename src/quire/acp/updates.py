"""Translation of a session's events into the updates that an editor shows."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from acp import schema

from quire.chat.ledger_events import typed_text
from quire.core import events
from quire.core.diffs import diff_rows
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall, UserMessage
from quire.core.patch_calls import file_calls
from quire.core.text import KB, clip_line, well_formed
from quire.core.tool import Tool
from quire.ledger.entries import BoardSet

MAX_CONTENT = 16 * KB

_STATES: dict[str, schema.PlanEntryStatus] = {"active": "in_progress", "completed": "completed"}


class UpdateTranslator:
    """The translator of one session's events. It tracks the reply and its running calls."""

    def __init__(self, root: Path, tools: Callable[[], Mapping[str, Tool]] = dict) -> None:
        self._tools = tools
        self._root = root
        self._reply = ""
        self._has_text = False
        self._running: set[str] = set()

    def translate(self, event: events.Event) -> Iterator[Any]:
        """Translate an event as it happens."""
        match event:
            case events.TextDelta():
                self._has_text = True
                yield message_chunk(event.text)
            case events.ThinkingDelta():
                yield schema.AgentThoughtChunk(content=_text_block(event.text))
            case events.Retracted() if self._has_text:
                yield notice_chunk("The reply starts again.")
            case events.MessageAdded(message=AssistantMessage()):
                self._reply = event.entry
                self._has_text = False
            case events.ToolStarted(call=call):
                self._running.add(self._id(call))
                yield schema.ToolCallStart(**self.describe_call(call), status="in_progress")
            case events.ToolOutput(call=call):
                yield schema.ToolCallProgress(
                    tool_call_id=self._id(call), content=[call_content(event.text)]
                )
            case events.ToolEnded(call=call):
                if self._id(call) not in self._running:  # it began in an earlier process
                    yield from self.translate(events.ToolStarted(call))
                self._running.remove(self._id(call))
                yield self._final_update(event)
            case events.Notice(level="warning" | "error") if event.topic != "denial":
                yield notice_chunk(event.text)

    def translate_stored(self, event: events.Event) -> Iterator[Any]:
        """Translate an event from the ledger, with whole messages in place of their streams."""
        match event:
            case events.MessageAdded(message=UserMessage(origin="user" | "steer") as message):
                yield schema.UserMessageChunk(content=_text_block(typed_text(message)))
            case events.MessageAdded(message=AssistantMessage() as reply):
                for block in reply.content:
                    if isinstance(block, Text | Thinking):
                        kind = events.TextDelta if isinstance(block, Text) else events.ThinkingDelta
                        yield from self.translate(kind(block.text))
        yield from self.translate(event)

    def describe_call(self, call: ToolCall) -> dict[str, Any]:
        """Return the fields that describe a call to the editor."""
        return {
            "tool_call_id": self._id(call),
            "title": well_formed(call.summary),
            "kind": tool.kind if (tool := self._tools().get(call.name)) else "other",
            "locations": [schema.ToolCallLocation(path=path) for path in self._paths(call)],
            "raw_input": call.arguments,
        }

    def changes(self, call: ToolCall, diff: str) -> list[Any]:
        """Return each hunk of a diff as its text before and after."""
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

    def _final_update(self, ended: events.ToolEnded) -> schema.ToolCallProgress:
        return schema.ToolCallProgress(
            tool_call_id=self._id(ended.call),
            status="completed" if ended.outcome == "ok" else "failed",
            content=[
                *self.changes(ended.call, ended.details.get("diff", "")),
                call_content(ended.message.text),
            ],
        )

    def _id(self, call: ToolCall) -> str:
        """Return the editor's id for a call. It names the reply too, since models reuse ids."""
        return f"{self._reply}-{call.id}"

    def _paths(self, call: ToolCall) -> list[str]:
        paths = (each.arguments.get("path") for each in file_calls(call))
        return [well_formed(str(self._root / path)) for path in paths if isinstance(path, str)]


def message_chunk(markdown: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_text_block(markdown))


def notice_chunk(text: str) -> schema.AgentMessageChunk:
    """Return a message of Quire's own, set off from the model's text."""
    return message_chunk(f"\n\n{fence_text(text)}\n\n")


def fence_text(text: str, language: str = "") -> str:
    """Fence text, so that an editor reads no Markdown in it."""
    fence = "```"
    while fence in text:
        fence *= 2
    return f"{fence}{language}\n{text}\n{fence}"


def plan_update(board: BoardSet) -> schema.AgentPlanUpdate:
    wanted = (task for task in board.tasks if task.status != "cancelled")
    entries = [
        schema.PlanEntry(
            content=t.title, priority="medium", status=_STATES.get(t.status, "pending")
        )
        for t in wanted
    ]
    return schema.AgentPlanUpdate(entries=entries)


def call_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(
        content=_text_block(fence_text(clip_line(text, MAX_CONTENT)))
    )


def _text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=well_formed(text))
