"""The streamed events of a Messages reply, and their assembly into a message.

The event types hold only what Quire reads. Servers differ, so nearly every field is optional.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.events import Delta, TextDelta, ThinkingDelta
from quire.core.messages import AssistantMessage, Block, StopReason, Text, Thinking, ToolCall, Usage
from quire.core.text import repair_unicode
from quire.models.encoding import ReplyBuilder, parse_calls
from quire.models.route import Route

WIRE = "anthropic-messages"

_CUT_OFF = ("max_tokens", "model_context_window_exceeded")


class OutputDetails(Struct, frozen=True):
    """The breakdown of a reply's output tokens."""

    thinking_tokens: int | None = None


class MessagesUsage(Struct, frozen=True):
    """Running totals of tokens. `input_tokens` leaves out what the cache read or wrote."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None


class MessagesPart(Struct, frozen=True):
    """The start of a block or of the message, or a change to either."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    usage: MessagesUsage | None = None


class MessagesEvent(Struct, frozen=True):
    """One streamed event."""

    type: str
    index: int = 0
    message: MessagesPart | None = None
    content_block: MessagesPart | None = None
    delta: MessagesPart | None = None
    usage: MessagesUsage | None = None


@dataclass
class _PartialBlock:
    """A block whose content is still arriving."""

    start: MessagesPart
    pieces: list[str] = field(default_factory=list)
    signature: str = ""

    @property
    def arguments(self) -> str:
        """The JSON of a call's input. Some servers give it whole at the start, and stream none."""
        return "".join(self.pieces).strip() or json.dumps(self.start.input or {})


class MessagesReplyBuilder(ReplyBuilder[MessagesEvent]):
    """Builder of a reply from Messages events.

    `after` is the digest of the request, which is kept with each signature.
    """

    def __init__(self, route: Route, after: bytes, emit: Callable[[Delta], None]) -> None:
        super().__init__(route, WIRE, emit)
        self._after = after.hex()
        self._blocks: dict[int, _PartialBlock] = {}
        self._stop_reason: str | None = None
        self._usage: Usage | None = None

    @property
    def is_finished(self) -> bool:
        return self._stop_reason is not None

    @property
    def usage(self) -> Usage | None:
        return self._usage

    def add(self, event: MessagesEvent) -> None:
        """Take an event. One of an unknown type is passed over, as the protocol asks."""
        self.has_events = True
        match event:
            case MessagesEvent(type="message_start", message=MessagesPart() as message):
                # Its count of output is a placeholder, which must not stand if no other comes.
                self._update_usage(message.usage and replace(message.usage, output_tokens=None))
            case MessagesEvent(type="content_block_start", content_block=MessagesPart() as start):
                self.has_begun = True
                self._blocks[event.index] = _PartialBlock(start)
                self._extend(self._blocks[event.index], start)
            case MessagesEvent(type="content_block_delta", delta=MessagesPart() as delta):
                if event.index not in self._blocks:
                    raise self._unfinished_error()
                self._extend(self._blocks[event.index], delta)
            case MessagesEvent(type="message_delta", delta=MessagesPart() as delta):
                self._stop_reason = delta.stop_reason or self._stop_reason
                self._update_usage(event.usage)
            case MessagesEvent(type="message_stop"):
                self.has_ended = True

    def message(self) -> AssistantMessage:
        if not self.has_events:
            raise self._empty_error()
        if self._stop_reason is None:
            raise self._unfinished_error()
        if self._stop_reason == "refusal":
            raise ModelError(f"The model at `{self._target}` declined to go on. Reword the task.")
        uses = [block for block in self._blocks.values() if block.start.type == "tool_use"]
        if self._stop_reason in _CUT_OFF:
            return self.assemble("callCut" if uses else "length")
        calls = parse_calls((use.start.id, use.start.name, use.arguments) for use in uses)
        if calls is None or self._stop_reason == "schema_enforcement_failed":
            return self.assemble("malformed")
        return self.assemble("toolUse" if calls else "stop", calls)

    def assemble(self, stop: StopReason, calls: Sequence[ToolCall] = ()) -> AssistantMessage:
        blocks: list[Block] = []
        waiting = list(calls)
        for block in self._blocks.values():
            start = block.start
            text = repair_unicode("".join(block.pieces))
            signed = {"signature": block.signature or start.data, "after": self._after}
            if start.type == "text" and text.strip():
                blocks.append(Text(text))
            elif start.type == "thinking" and (block.signature or text.strip()):
                blocks.append(Thinking(text, signed if block.signature else None))
            elif start.type == "redacted_thinking" and start.data:
                blocks.append(Thinking("", signed | {"redacted": True}))
            elif start.type == "tool_use" and waiting:
                blocks.append(waiting.pop(0))
        return self._message(blocks, stop)

    def _extend(self, block: _PartialBlock, part: MessagesPart) -> None:
        block.pieces.append(part.text or part.thinking or part.partial_json or "")
        self._count_output(block.pieces[-1])
        block.signature += part.signature or ""
        if part.text:
            self._emit(TextDelta(repair_unicode(part.text)))
        if part.thinking:
            self._emit(ThinkingDelta(repair_unicode(part.thinking)))

    def _update_usage(self, counts: MessagesUsage | None) -> None:
        if counts is None:
            return
        details = counts.output_tokens_details
        given = {
            "input": counts.input_tokens,
            "output": counts.output_tokens,
            "cache_read": counts.cache_read_input_tokens,
            "cache_write": counts.cache_creation_input_tokens,
            "reasoning": details and details.thinking_tokens,
        }
        known = {name: tokens for name, tokens in given.items() if tokens is not None}
        self._usage = replace(self._usage or Usage(), **known)
