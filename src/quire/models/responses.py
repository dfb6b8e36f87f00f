"""OpenAI's Responses protocol. Nothing is stored with the server, so each request is whole."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from quire.core.errors import ModelError
from quire.core.events import Delta, TextDelta, ThinkingDelta
from quire.core.messages import (
    AssistantMessage,
    Block,
    Message,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    Usage,
)
from quire.core.model import Request
from quire.core.records import to_json
from quire.core.text import repair_unicode
from quire.models.chat.reply import ChatUsage, Timings, TokenDetails, convert_usage
from quire.models.encoding import Json, ReplyBuilder, encode_images, parse_calls, short_id
from quire.models.failures import parse_refusal
from quire.models.route import Route
from quire.models.streaming import StreamingClient
from quire.models.tuning import Tuning
from quire.settings.schema import Retry

WIRE = "openai-responses"

_STATUSES = {429: "rate_limit|insufficient_quota", 400: "invalid|image|policy|mismatch"}

_MIN_OUTPUT = 16
_MAX_ID_LENGTH = 64

_CALL = "function_call"


class ResponsesPart(Struct):
    """One part of a message's content."""

    text: str | None = None
    refusal: str | None = None


class ResponsesItem(Struct):
    """A message, a piece of reasoning or a call."""

    type: str
    id: str | None = None
    status: str | None = None
    content: list[ResponsesPart] | None = None
    phase: str | None = None
    summary: list[dict[str, Any]] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None

    @property
    def text(self) -> str:
        summaries = "\n\n".join(str(part.get("text", "")) for part in self.summary or ())
        return summaries or "".join(part.text or part.refusal or "" for part in self.content or ())


class ResponsesUsage(Struct):
    """The token counts of a response."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    @property
    def usage(self) -> Usage | None:
        counts = ChatUsage(
            self.input_tokens,
            self.output_tokens,
            prompt_tokens_details=self.input_tokens_details,
            completion_tokens_details=self.output_tokens_details,
        )
        return convert_usage(counts, Timings())


class Incomplete(Struct):
    """The reason why a response stopped early."""

    reason: str | None = None


class FinishedResponse(Struct):
    """The whole response, as its last event gives it."""

    output: list[ResponsesItem] | None = None
    usage: ResponsesUsage | None = None
    incomplete_details: Incomplete | None = None


class ResponsesEvent(Struct):
    """One streamed event, with only the fields that Quire reads."""

    type: str
    delta: Any = None
    item: ResponsesItem | None = None
    response: FinishedResponse | None = None


class ResponsesRequestWriter:
    """Encoder of requests for one route. A message is encoded once for as long as it is sent."""

    def __init__(self, route: Route) -> None:
        self._route = route
        # Keyed by identity, so each value holds its message to keep its id from reuse.
        self._encoded: dict[int, tuple[Message, list[bytes]]] = {}
        self._refused_reasoning: set[str] = set()

    def body(self, request: Request, tuning: Tuning) -> bytes:
        earlier = self._encoded
        self._encoded = {}
        items: list[bytes] = []
        for message in request.messages:
            known = earlier.get(id(message)) or (message, self._encode(message, request.blobs))
            self._encoded[id(message)] = known
            items += known[1]
        return b'%s,"input":[%s]}' % (
            to_json(self._base_fields(request) | self.options(request, tuning))[:-1],
            b",".join(items),
        )

    def drop_reasoning(self, request: Request) -> None:
        """Never again send the reasoning that is in this request. Later reasoning still goes."""
        self._encoded = {}
        for message in request.messages:
            for block in message.content:
                match block:
                    case Thinking(opaque={"item": {"encrypted_content": str(encrypted)}}):
                        self._refused_reasoning.add(encrypted)

    def options(self, request: Request, tuning: Tuning) -> Json:
        options: Json = {
            "max_output_tokens": max(_MIN_OUTPUT, request.max_tokens),
            # Requests that start alike share a key, so it outlasts a summary and a resume.
            "prompt_cache_key": hashlib.sha256(to_json(request.prompt)).hexdigest()[:32],
            "include": ["reasoning.encrypted_content"],
            **tuning.sampling,
        }
        if effort := tuning.effort:
            summary = {"summary": "auto"} if effort != "none" else {}
            options["reasoning"] = {"effort": effort, **summary}
        if request.prompt.tools and not request.may_call:
            options["tool_choice"] = "none"
        return tuning.drop_refused(options)

    def _base_fields(self, request: Request) -> Json:
        head: Json = {
            "model": self._route.info.name,
            "stream": True,
            "store": False,
            "instructions": request.prompt.system,
        }
        for tool in request.prompt.tools:
            # Strict schemas, the default, would make every optional argument a required one.
            spec = {"name": tool.name, "description": tool.description, "strict": False}
            function = {"type": "function", **spec, "parameters": tool.parameters}
            head.setdefault("tools", []).append(function)
        return head

    def _encode(self, message: Message, blobs: Path) -> list[bytes]:
        if isinstance(message, AssistantMessage):
            return list(map(to_json, self._encode_reply(message)))
        text, images = encode_images(message.text, [message], blobs, self._route.info.vision)
        content = _encode_content(text, images)
        if isinstance(message, ToolMessage):
            call_id = _fit_call_id(message.tool_call_id)
            return [
                to_json({"type": "function_call_output", "call_id": call_id, "output": content})
            ]
        return [to_json({"role": "user", "content": content})]

    def _encode_reply(self, message: AssistantMessage) -> Iterator[Json]:
        """Yield a reply's items. Reasoning goes only to its own model, with what it led to."""
        is_own = (message.wire, message.model) == (WIRE, self._route.info.name)
        reasoning: list[Json] = []
        phase: Json = {}
        for block in message.content:
            match block:
                case Thinking(opaque={"item": dict(item)}) if is_own:
                    if item["encrypted_content"] not in self._refused_reasoning:
                        reasoning.append(item)
                case Thinking(opaque={"phase": label}) if is_own:
                    phase = {"phase": label}
                case Text() | ToolCall():
                    yield from reasoning
                    yield _encode_block(block, phase)
                    reasoning = []
                    phase = {}


def _encode_block(block: Text | ToolCall, phase: Json) -> Json:
    """Encode text or a call. An item id would tie it to reasoning that may be evicted."""
    if isinstance(block, Text):
        return {"role": "assistant", "content": block.text, **phase}
    function = {"name": block.name, "arguments": to_json(block.arguments).decode()}
    return {"type": "function_call", "call_id": _fit_call_id(block.id), **function}


def _encode_content(text: str, pictures: list[tuple[str, str]]) -> str | list[Json]:
    urls = (f"data:{media_type};base64,{data}" for media_type, data in pictures)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return [{"type": "input_text", "text": text}, *images] if images else text


def _fit_call_id(given: str) -> str:
    return given if len(given) <= _MAX_ID_LENGTH else short_id(given)


class ResponsesReplyBuilder(ReplyBuilder[ResponsesEvent]):
    """Builder of a reply from its finished items. Deltas are only shown.

    An item that has only been opened does not begin the reply, because the model may then reason in
    silence for longer than a stall is allowed to last.
    """

    def __init__(self, route: Route, emit: Callable[[Delta], None]) -> None:
        super().__init__(route, WIRE, emit)
        self._items: list[ResponsesItem] = []
        self._calls_opened = 0
        self._has_thought = False
        self._is_complete = False
        self._end: FinishedResponse | None = None

    @property
    def is_finished(self) -> bool:
        return self._end is not None

    @property
    def usage(self) -> Usage | None:
        return self._end.usage.usage if self._end and self._end.usage else None

    def add(self, event: ResponsesEvent) -> None:
        match event.type.removeprefix("response."), event:
            case "output_text.delta" | "refusal.delta", ResponsesEvent(delta=str(text)):
                self._emit(TextDelta(text))
            case "reasoning_summary_text.delta" | "reasoning_text.delta", ResponsesEvent(
                delta=str(text)
            ):
                self._has_thought = True
                self._emit(ThinkingDelta(text))
            case "reasoning_summary_part.added", _ if self._has_thought:
                self._emit(ThinkingDelta("\n\n"))
            case "output_item.added", ResponsesEvent(item=ResponsesItem() as item):
                self._calls_opened += item.type == _CALL
            case "output_item.done", ResponsesEvent(item=ResponsesItem() as item):
                self._items.append(item)
            case ("completed" | "incomplete") as how, ResponsesEvent(
                response=FinishedResponse() as end
            ):
                self._end = end
                self._is_complete = how == "completed"
                self.has_ended = True
                if len(end.output or ()) > len(self._items):
                    self._items = end.output or []
        self.has_begun |= bool(event.delta)
        self._count_output(str(event.delta or ""))

    def message(self) -> AssistantMessage:
        if self._end is None:
            raise self._unfinished_error()
        if (why := self._end.incomplete_details) and why.reason == "content_filter":
            raise self._filtered_error()
        call_items = [item for item in self._items if item.type == _CALL]
        if not self._is_complete:
            return self.assemble("callCut" if call_items or self._calls_opened else "length")
        calls = parse_calls((d.call_id, d.name, d.arguments or "") for d in call_items)
        has_unfinished = any(item.status not in (None, "completed") for item in call_items)
        if calls is None or has_unfinished or len(calls) < self._calls_opened:
            return self.assemble("malformed")
        return self.assemble("toolUse" if calls else "stop", calls)

    def assemble(self, stop: StopReason, calls: Sequence[ToolCall] = ()) -> AssistantMessage:
        blocks: list[Block] = []
        waiting = list(calls)
        for item in self._items:
            if item.type == _CALL and waiting:
                blocks.append(waiting.pop(0))
            blocks += _item_blocks(item)
        return self._message(blocks, stop)


def _item_blocks(item: ResponsesItem) -> Iterator[Block]:
    text = repair_unicode(item.text)
    if item.type == "reasoning" and item.encrypted_content:
        encrypted = {"type": item.type, "id": item.id, "summary": item.summary or []}
        encrypted["encrypted_content"] = item.encrypted_content
        yield Thinking(text, {"item": json.loads(to_json(encrypted))})
    elif item.type == "reasoning" and text.strip():
        yield Thinking(text)
    elif item.type == "message" and text.strip():
        if item.phase:  # it must go back with the text, which has no room for it
            yield Thinking("", {"phase": item.phase})
        yield Text(text)


class ResponsesClient(StreamingClient[ResponsesEvent]):
    """The client of the Responses protocol."""

    expected = "a stream of responses"

    def __init__(self, route: Route, retry: Retry) -> None:
        super().__init__(route, retry)
        self._writer = ResponsesRequestWriter(route)

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    def _endpoint(self, root: str) -> str:
        return root.removesuffix("/responses") + "/responses"

    async def _send(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        builder = ResponsesReplyBuilder(self._route, emit)
        return await self._stream(request, [self._writer.body(request, tuning)], builder)

    def _recover(self, request: Request, error: ModelError) -> bool:
        """Drop reasoning that was encrypted for another organisation's key."""
        if is_unreadable := "invalid_encrypted_content" in error.response_text:
            self._writer.drop_reasoning(request)
        return is_unreadable

    def _parse(self, name: str, fields: object) -> ResponsesEvent:
        match fields:
            case {"error": error} if error:
                raise self._stream_error(error)
            case {"type": "error"}:
                raise self._stream_error(fields)
            case {"type": "response.failed", "response": dict(response)}:
                raise self._stream_error(response.get("error") or "the response failed")
        return msgspec.convert(fields, ResponsesEvent, strict=False)

    def _stream_error(self, error: object) -> ModelError:
        """Interpret an error in a stream. It has no status, so its code stands in for one."""
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = next((n for n, signs in _STATUSES.items() if re.search(signs, code)), None)
        return parse_refusal(self._route, status, error, {})
