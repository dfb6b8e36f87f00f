"""Assembling one reply from its events."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from quire.core.errors import ContextOverflowError, ModelError
from quire.core.events import Delta, TextDelta, ThinkingDelta
from quire.core.messages import AssistantMessage, Block, Stop, Text, Thinking, ToolCall, Usage
from quire.core.text import well_formed
from quire.models.anthropic.events import MessagesEvent, MessagesPart, MessagesUsage
from quire.models.pricing import priced
from quire.models.replies import broke_off, parsed_arguments, usable_id
from quire.models.route import Route

NAME = "anthropic-messages"

_CUT_OFF = ("max_tokens", "model_context_window_exceeded")


@dataclass
class _PartialBlock:
    """A block whose content is still arriving."""

    start: MessagesPart
    pieces: list[str] = field(default_factory=list)
    signature: str = ""

    def arguments(self) -> dict[str, Any] | None:
        """Some servers give the whole input at the start, and stream none of it."""
        return parsed_arguments("".join(self.pieces).strip() or json.dumps(self.start.input or {}))


class MessagesReplyBuilder:
    """Takes events in order and gives the finished message.

    `after` is the digest of the request, which is kept with each signature.
    """

    def __init__(self, route: Route, after: bytes, emit: Callable[[Delta], None]) -> None:
        self._route, self._after, self._emit = route, after.hex(), emit
        self._drafts: dict[int, _PartialBlock] = {}
        self._stop_reason: str | None = None
        self._usage: Usage | None = None
        self._has_events = False

    @property
    def begun(self) -> bool:
        return bool(self._drafts)

    @property
    def finished(self) -> bool:
        return self._stop_reason is not None

    def add(self, event: MessagesEvent) -> None:
        """Take an event. One of an unknown type is passed over, as the protocol asks."""
        self._has_events = True
        match event:
            case MessagesEvent(type="message_start", message=MessagesPart() as message):
                self._count(message.usage)
            case MessagesEvent(type="content_block_start", content_block=MessagesPart() as start):
                self._drafts[event.index] = _PartialBlock(start)
                self._extend(self._drafts[event.index], start)
            case MessagesEvent(type="content_block_delta", delta=MessagesPart() as delta):
                if event.index not in self._drafts:
                    raise broke_off(self._route.info.target)
                self._extend(self._drafts[event.index], delta)
            case MessagesEvent(type="message_delta", delta=MessagesPart() as delta):
                self._stop_reason = delta.stop_reason or self._stop_reason
                self._count(event.usage)

    def message(self) -> AssistantMessage:
        """Return the reply, or raise `ModelError` if the server never finished it."""
        target = self._route.info.target
        if not self._has_events:
            raise ContextOverflowError(f"The reply from `{target}` was empty.", evidence="silence")
        if self._stop_reason is None:
            raise broke_off(target)
        if self._stop_reason == "refusal":
            raise ModelError(f"The model at `{target}` declined to go on. Reword the task.")
        calls = [draft for draft in self._drafts.values() if draft.start.type == "tool_use"]
        if self._stop_reason in _CUT_OFF:
            return self._assemble("callCut" if calls else "length")
        if any(call.arguments() is None or not call.start.name for call in calls):
            return self._assemble("malformed")
        if self._stop_reason == "schema_enforcement_failed":
            return self._assemble("malformed")
        return self._assemble("toolUse" if calls else "stop")

    def without_calls(self, stop: Stop) -> AssistantMessage:
        return self._assemble(stop)

    def _assemble(self, stop: Stop) -> AssistantMessage:
        """Return the blocks in their order. Only a `toolUse` reply keeps its calls."""
        blocks: list[Block] = []
        for draft in self._drafts.values():
            start, text = draft.start, well_formed("".join(draft.pieces))
            signed = {"signature": draft.signature or start.data, "after": self._after}
            if start.type == "text" and text.strip():
                blocks.append(Text(text))
            elif start.type == "thinking" and (draft.signature or text.strip()):
                blocks.append(Thinking(text, signed if draft.signature else None))
            elif start.type == "redacted_thinking" and start.data:
                blocks.append(Thinking("", signed | {"redacted": True}))
            elif start.type == "tool_use" and stop == "toolUse":
                taken = [block.id for block in blocks if isinstance(block, ToolCall)]
                call_id = usable_id(start.id, taken)
                blocks.append(ToolCall(call_id, start.name or "", draft.arguments() or {}))
        usage = self._usage and priced(self._usage, self._route)
        return AssistantMessage(tuple(blocks), stop, usage, NAME, self._route.info.name)

    def _extend(self, draft: _PartialBlock, part: MessagesPart) -> None:
        draft.pieces.append(part.text or part.thinking or part.partial_json or "")
        draft.signature += part.signature or ""
        if part.text:
            self._emit(TextDelta(well_formed(part.text)))
        if part.thinking:
            self._emit(ThinkingDelta(well_formed(part.thinking)))

    def _count(self, counts: MessagesUsage | None) -> None:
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
