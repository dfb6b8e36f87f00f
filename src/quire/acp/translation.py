"""Translation between the protocol and a session: prompts come in, and events go out as updates."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from quire.agent.attachments import UnsavedFile
from quire.chat.ledger_events import typed_text
from quire.core import events
from quire.core.diffs import diff_rows
from quire.core.errors import UsageError
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall, UserMessage
from quire.core.patch_calls import expand_patch_call
from quire.core.text import KB, clip_line, repair_unicode
from quire.core.tool import Tool
from quire.ledger.entries import BoardSet
from quire.workspace.files import display_path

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
                content: list[Any] = [call_content(event.text)]
                yield schema.ToolCallProgress(tool_call_id=self._id(call), content=content)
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
            "title": repair_unicode(call.summary),
            "kind": tool.kind if (tool := self._tools().get(call.name)) else "other",
            "locations": [schema.ToolCallLocation(path=path) for path in self._paths(call)],
            "raw_input": call.arguments,
        }

    def diff_contents(self, call: ToolCall, diff: str) -> list[Any]:
        """Return each hunk of a diff as its text before and after."""
        hunks = groupby(diff_rows(repair_unicode(diff)), lambda row: row.kind in ("gap", "file"))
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
                *self.diff_contents(ended.call, ended.details.get("diff", "")),
                call_content(ended.message.text),
            ],
        )

    def _id(self, call: ToolCall) -> str:
        """Return the editor's id for a call. It names the reply too, since models reuse ids."""
        return f"{self._reply}-{call.id}"

    def _paths(self, call: ToolCall) -> list[str]:
        paths = (each.arguments.get("path") for each in expand_patch_call(call))
        return [repair_unicode(str(self._root / path)) for path in paths if isinstance(path, str)]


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
    entries = []
    for task in wanted:
        status = _STATES.get(task.status, "pending")
        entries.append(schema.PlanEntry(content=task.title, priority="medium", status=status))
    return schema.AgentPlanUpdate(entries=entries)


def call_content(text: str) -> schema.ContentToolCallContent:
    fenced = fence_text(clip_line(text, MAX_CONTENT))
    return schema.ContentToolCallContent(content=_text_block(fenced))


def _text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=repair_unicode(text))


def parse_prompt(blocks: Sequence[Any], root: Path) -> tuple[str, list[UnsavedFile]]:
    """Return a prompt's text and files. A link is only named, so that policy governs reading it."""
    words = []
    files = []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ResourceContentBlock():
                words.append(_display_name(block.uri, root))
            case schema.ImageContentBlock():
                files.append(UnsavedFile("the image", _decode_base64(block.data)))
            case schema.EmbeddedResourceContentBlock(resource=inner):
                is_text = isinstance(inner, schema.TextResourceContents)
                data = (
                    inner.text.encode(errors="replace") if is_text else _decode_base64(inner.blob)
                )
                words.append(name := _display_name(inner.uri, root))
                files.append(UnsavedFile(name, data))
            case _:
                raise UsageError("Quire takes text, images and files, but not sound.")
    text = ""
    for piece in words:
        text += piece if text[-1:].isspace() or piece[:1].isspace() else f" {piece}"
    return text.strip() or ("Look at this." if files else ""), files


def parse_servers(given: Sequence[Any] | None) -> dict[str, dict[str, Any]]:
    """Return the editor's MCP servers as `mcpServers` would have them."""

    def to_config(server: Any) -> dict[str, Any]:
        values: dict[str, Any] = server.model_dump(include={"command", "args", "url", "type"})
        for key in ("env", "headers"):
            values[key] = {pair.name: pair.value for pair in getattr(server, key, ())}
        return values

    return {server.name: to_config(server) for server in given or ()}


def _display_name(uri: str, root: Path) -> str:
    if not uri.startswith("file://"):
        return uri
    parts = urlsplit(uri)
    return display_path(root, Path(unquote(parts.path))) + (
        f"#{parts.fragment}" if parts.fragment else ""
    )


def _decode_base64(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise UsageError("An attachment is not valid base64.") from None
