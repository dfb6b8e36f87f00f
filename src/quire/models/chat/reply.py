"""Assembling one reply from its chunks."""

from collections.abc import Callable, Collection
from typing import Any

from quire.core.errors import ContextOverflowError
from quire.core.events import Delta, ThinkingDelta
from quire.core.messages import AssistantMessage, Block, Stop, Text, Thinking, ToolCall
from quire.core.text import well_formed
from quire.models.chat.calls import joined_calls
from quire.models.chat.chunks import CallDelta, ChatUsage, ChoiceDelta, Chunk, Timings, usage_of
from quire.models.pricing import priced
from quire.models.replies import broke_off, filtered
from quire.models.route import Route
from quire.models.think_tags import ThinkTags

_CUT_OFF = ("length", "max_tokens", "model_length")
_FAILED = ("error", "abort", "insufficient_system_resource")


class ChatReplyBuilder:
    """Takes chunks in order and gives the finished message. `tools` names those on offer."""

    def __init__(
        self, route: Route, wire: str, emit: Callable[[Delta], None], tools: Collection[str] = ()
    ) -> None:
        self.begun = False
        self._route, self._wire, self._emit = route, wire, emit
        self._content = ThinkTags(emit)
        self._reasoning: list[str] = []
        self._opaque: dict[str, Any] = {}
        self._tools = tools
        self._call_pieces: list[CallDelta] = []
        self._finish: str | None = None
        self._has_chunks = False
        self._counts, self._timings = ChatUsage(), Timings()

    @property
    def finished(self) -> bool:
        return self._finish is not None

    def add(self, chunk: Chunk) -> None:
        self._has_chunks = True
        self._counts, self._timings = chunk.counts or self._counts, chunk.timings or self._timings
        for choice in (chunk.choices or ())[:1]:
            self._finish = choice.finish_reason or self._finish
            if delta := choice.delta or choice.message:
                self._add_delta(delta)

    def message(self) -> AssistantMessage:
        """Return the reply, or raise `ModelError` if the server never finished it."""
        target = self._route.info.target
        if self._finish is None and not self._has_chunks:
            # This is how LM Studio can answer a request that does not fit.
            raise ContextOverflowError(f"The reply from `{target}` was empty.", evidence="silence")
        if self._finish is None or self._finish in _FAILED:
            raise broke_off(target)
        if self._finish.startswith("content_filter"):  # Gemini adds its reason
            raise filtered(target)
        if "malformed_function_call" in self._finish.lower():
            return self.without_calls("malformed")
        if self._finish in _CUT_OFF:
            return self.without_calls("callCut" if self._call_pieces else "length")
        if (calls := joined_calls(self._call_pieces, self._tools)) is None:
            return self.without_calls("malformed")
        return self._assemble(calls, "toolUse" if calls else "stop")

    def without_calls(self, stop: Stop) -> AssistantMessage:
        """Return what was said. If one call is incomplete, none of them may run."""
        return self._assemble([], stop)

    def _assemble(self, calls: list[ToolCall], stop: Stop) -> AssistantMessage:
        self._content.finish()
        blocks: list[Block] = []
        thinking = well_formed("".join(self._reasoning) + self._content.thinking)
        if thinking.strip() or self._opaque:
            blocks.append(Thinking(thinking, self._opaque or None))
        if self._content.answer.strip():
            blocks.append(Text(well_formed(self._content.answer)))
        usage = (counted := usage_of(self._counts, self._timings)) and priced(counted, self._route)
        return AssistantMessage((*blocks, *calls), stop, usage, self._wire, self._route.info.name)

    def _add_delta(self, delta: ChoiceDelta) -> None:
        if given := delta.reasoning_given:
            self._opaque["field"], reasoning = given
            self._reasoning.append(reasoning)
            self._content.expect_no_tags()
            self._emit(ThinkingDelta(reasoning))
        for detail in delta.reasoning_details or ():
            _add_detail(self._opaque.setdefault("details", []), detail)
        if delta.text:
            self._content.feed(delta.text)
        self._call_pieces += delta.tool_calls or ()
        self.begun |= bool(given or delta.content or delta.tool_calls)


def _add_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """Join the streamed pieces of a signed reasoning block."""
    last = details[-1] if details else {}
    key = next((k for k in ("text", "summary") if isinstance(last.get(k), str)), None)
    if key is None or any(last.get(k) != piece.get(k) for k in ("type", "index")):
        details.append(dict(piece))
        return
    joined = last[key] + str(piece.get(key) or "")
    last |= {name: value for name, value in piece.items() if value} | {key: joined}
