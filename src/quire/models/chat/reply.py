"""The streamed chunks of a chat reply, and their assembly into a message.

The chunk types hold only what Quire reads. Servers may omit or null any field.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from msgspec import Struct

from quire.core.events import Delta, Retracted, TextDelta, ThinkingDelta
from quire.core.messages import AssistantMessage, Block, StopReason, Text, Thinking, ToolCall, Usage
from quire.core.records import MAX_COUNT
from quire.core.text import repair_unicode
from quire.models.chat.calls import CallDelta, join_calls
from quire.models.encoding import ReplyBuilder
from quire.models.route import Route

_OPEN = "<think>"
_CLOSE = "</think>"

_CUT_OFF = ("length", "max_tokens", "model_length")
_FAILED = ("error", "abort", "insufficient_system_resource")


class ChoiceDelta(Struct):
    """What one chunk adds to the reply."""

    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[CallDelta] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(str(part.get("text", "")) for part in self.content)
        return self.content or ""

    @property
    def reasoning_field(self) -> tuple[str, str] | None:
        """The field that holds reasoning, and its text. Mistral's is a part of the content."""
        for name in ("reasoning_content", "reasoning", "thinking"):
            if text := getattr(self, name):
                return name, text
        parts = self.content if isinstance(self.content, list) else ()
        text = "".join(_nested_text(part.get("thinking")) for part in parts)
        return ("content", text) if text else None


def _nested_text(value: Any) -> str:
    match value:
        case str(text) | {"text": str(text)}:
            return text
        case list(parts):
            return "".join(_nested_text(part) for part in parts if not isinstance(part, list))
        case _:
            return ""


class ChunkChoice(Struct):
    """One of a chunk's choices. Quire asks for only one."""

    delta: ChoiceDelta | None = None
    message: ChoiceDelta | None = None  # from a server that does not stream
    finish_reason: str | None = None


class TokenDetails(Struct):
    """The breakdown of a prompt's or a completion's tokens."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Costs(Struct):
    """OpenRouter's breakdown of a cost."""

    upstream_inference_cost: float | None = None


class ChatUsage(Struct):
    """The token counts and the cost, in every form that servers give them."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    cost: Any = None  # dollars at OpenRouter; other servers give the name to other things
    cost_details: Costs | None = None
    is_byok: bool | None = None

    @property
    def dollars(self) -> float | None:
        """The cost. With the user's own key at a provider, OpenRouter's `cost` is only its fee."""
        if not isinstance(self.cost, int | float) or not 0 <= self.cost < MAX_COUNT:
            return None
        upstream = self.is_byok and (self.cost_details or Costs()).upstream_inference_cost
        return float(self.cost + (upstream or 0))


class GroqExtras(Struct):
    """Groq's own field, which holds its usage."""

    usage: ChatUsage | None = None


class Timings(Struct):
    """llama.cpp's own figures. `cache_n` tokens came from its prefix cache."""

    cache_n: int | None = None


class Chunk(Struct):
    """One streamed event."""

    choices: list[ChunkChoice] | None = None
    usage: ChatUsage | None = None
    timings: Timings | None = None
    x_groq: GroqExtras | None = None

    @property
    def counts(self) -> ChatUsage | None:
        return self.usage or (self.x_groq.usage if self.x_groq else None)


def convert_usage(counts: ChatUsage, timings: Timings) -> Usage | None:
    """Return the usage, or None if the server measured nothing."""
    prompt = counts.prompt_tokens or 0
    output = counts.completion_tokens or 0
    if not (prompt or output or counts.dollars):
        return None
    details = counts.prompt_tokens_details or TokenDetails()
    cached = timings.cache_n or details.cached_tokens or counts.prompt_cache_hit_tokens or 0
    read = min(prompt, cached)
    written = min(prompt - read, details.cache_write_tokens or 0)
    # Gemini bills for thinking, but counts it only in the total.
    unlisted = max(0, (counts.total_tokens or 0) - prompt - output) if prompt else 0
    reasoning = (counts.completion_tokens_details or TokenDetails()).reasoning_tokens or unlisted
    fresh = prompt - read - written
    return Usage(fresh, output + unlisted, read, written, reasoning, counts.dollars)


class ThinkTagSplitter:
    """Splitter of streamed content at think tags, however the chunks divide them.

    Some templates open the tag in the prompt, so a reply has only the closing one. What came before
    it was streamed as the answer, and is then retracted and sent again as reasoning.
    """

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._state: Literal["start", "thinking", "unsure", "closed", "answer"] = "start"
        self._pending = ""
        self._thinking: list[str] = []
        self._answer: list[str] = []

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def expect_no_tags(self) -> None:
        """Note that the server sends reasoning apart, so a tag in the content is only text."""
        if self._state == "start":
            self._state = "closed"

    def feed(self, text: str) -> None:
        self._pending += text
        if self._state == "start":
            opening = self._pending.lstrip()
            if opening.startswith(_OPEN):
                self._state = "thinking"
                self._pending = opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening):
                return
            else:
                self._state = "unsure"
        if self._state in ("thinking", "unsure"):
            self._look_for_close()
        if self._state == "closed" and self._pending.strip():
            self._state = "answer"
            self._pending = self._pending.lstrip("\r\n")
        if self._state == "answer":
            self._flush(len(self._pending))

    def finish(self) -> None:
        if self._state != "closed":
            self._flush(len(self._pending))

    def _look_for_close(self) -> None:
        at = self._pending.find(_CLOSE)
        if at < 0:
            tail = self._pending.rfind("<")
            could_be_tag = tail >= 0 and _CLOSE.startswith(self._pending[tail:])
            self._flush(tail if could_be_tag else len(self._pending))
            return
        self._flush(at)
        if self._state == "unsure":
            before = self.answer
            if _OPEN in before or before.count("`") % 2 or before.endswith(("'", '"', " ")):
                self._state = "answer"  # the tag is being quoted
                return
            self._emit(Retracted())
            self._emit(ThinkingDelta(before))
            self._thinking = [before]
            self._answer = []
        self._state = "closed"
        self._pending = self._pending.removeprefix(_CLOSE)

    def _flush(self, length: int) -> None:
        text = self._pending[:length]
        self._pending = self._pending[length:]
        if text and self._state == "thinking":
            self._thinking.append(text)
            self._emit(ThinkingDelta(text))
        elif text:
            self._answer.append(text)
            self._emit(TextDelta(text))


class ChatReplyBuilder(ReplyBuilder[Chunk]):
    """Builder of a reply from chat chunks. `tools` names those on offer."""

    def __init__(
        self, route: Route, wire: str, emit: Callable[[Delta], None], tools: Collection[str] = ()
    ) -> None:
        super().__init__(route, wire, emit)
        self._content = ThinkTagSplitter(emit)
        self._reasoning: list[str] = []
        self._opaque: dict[str, Any] = {}
        self._tools = tools
        self._call_pieces: list[CallDelta] = []
        self._finish: str | None = None
        self._counts = ChatUsage()
        self._timings = Timings()

    @property
    def is_finished(self) -> bool:
        return self._finish is not None

    @property
    def usage(self) -> Usage | None:
        return convert_usage(self._counts, self._timings)

    def add(self, chunk: Chunk) -> None:
        self.has_events = True
        self._counts = chunk.counts or self._counts
        self._timings = chunk.timings or self._timings
        for choice in (chunk.choices or ())[:1]:
            self._finish = choice.finish_reason or self._finish
            if delta := choice.delta or choice.message:
                self._add_delta(delta)

    def message(self) -> AssistantMessage:
        if self._finish is None and not self.has_events:
            raise self._empty_error()
        if self._finish is None or self._finish in _FAILED:
            raise self._unfinished_error()
        if self._finish.startswith("content_filter"):  # Gemini adds its reason
            raise self._filtered_error()
        if "malformed_function_call" in self._finish.lower():
            return self.assemble("malformed")
        if self._finish in _CUT_OFF:
            return self.assemble("callCut" if self._call_pieces else "length")
        if (calls := join_calls(self._call_pieces, self._tools)) is None:
            return self.assemble("malformed")
        return self.assemble("toolUse" if calls else "stop", calls)

    def assemble(self, stop: StopReason, calls: Sequence[ToolCall] = ()) -> AssistantMessage:
        self._content.finish()
        blocks: list[Block] = []
        thinking = repair_unicode("".join(self._reasoning) + self._content.thinking)
        if thinking.strip() or self._opaque:
            blocks.append(Thinking(thinking, self._opaque or None))
        if self._content.answer.strip():
            blocks.append(Text(repair_unicode(self._content.answer)))
        return self._message([*blocks, *calls], stop)

    def _add_delta(self, delta: ChoiceDelta) -> None:
        if given := delta.reasoning_field:
            self._opaque["field"], reasoning = given
            self._reasoning.append(reasoning)
            self._count_output(reasoning)
            self._content.expect_no_tags()
            self._emit(ThinkingDelta(reasoning))
        for detail in delta.reasoning_details or ():
            _add_detail(self._opaque.setdefault("details", []), detail)
        if delta.text:
            self._content.feed(delta.text)
            self._count_output(delta.text)
        for piece in delta.tool_calls or ():
            self._call_pieces.append(piece)
            self._count_output(str((piece.function and piece.function.arguments) or ""))
        self.has_begun |= bool(given or delta.content or delta.tool_calls)


def _add_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """Join the streamed pieces of a signed reasoning block."""
    last = details[-1] if details else {}
    key = next((k for k in ("text", "summary") if isinstance(last.get(k), str)), None)
    if key is None or any(last.get(k) != piece.get(k) for k in ("type", "index")):
        details.append(dict(piece))
        return
    joined = last[key] + str(piece.get(key) or "")
    last |= {name: value for name, value in piece.items() if value} | {key: joined}
