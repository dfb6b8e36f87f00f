"""Writing the body of a request."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from quire.core.messages import AssistantMessage, Message, Text, Thinking, ToolCall, ToolMessage
from quire.core.model import Request
from quire.core.records import to_json
from quire.models.adapt.tuning import Tuning
from quire.models.chat.portable import pictured, short_id
from quire.models.chat.wire import Json
from quire.models.responses.events import WIRE
from quire.models.route import Route

_LEAST_OUTPUT = 16
_LONGEST_ID = 64


class ResponsesRequestWriter:
    """Encodes requests for one route. A message is encoded once for as long as it is sent."""

    def __init__(self, route: Route) -> None:
        self._route = route
        # Keyed by identity, so each value holds its message to keep its id from reuse.
        self._encoded: dict[int, tuple[Message, list[bytes]]] = {}
        self._unreadable: set[str] = set()

    def body(self, request: Request, tuning: Tuning) -> bytes:
        earlier, self._encoded = self._encoded, {}
        items: list[bytes] = []
        for message in request.messages:
            known = earlier.get(id(message)) or (message, self._encode(message, request.blobs))
            self._encoded[id(message)] = known
            items += known[1]
        return b'%s,"input":[%s]}' % (
            to_json(self._head(request) | self.options(request, tuning))[:-1],
            b",".join(items),
        )

    def drop_reasoning(self, request: Request) -> None:
        """Never again send the reasoning that is in this request. Later reasoning still goes."""
        self._encoded = {}
        for message in request.messages:
            for block in message.content:
                match block:
                    case Thinking(opaque={"item": {"encrypted_content": str(sealed)}}):
                        self._unreadable.add(sealed)

    def options(self, request: Request, tuning: Tuning) -> Json:
        options: Json = {
            "max_output_tokens": max(_LEAST_OUTPUT, request.max_tokens),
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
        return tuning.allowed(options)

    def _head(self, request: Request) -> Json:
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
            return list(map(to_json, self._said(message)))
        content = _content(*pictured(message.text, [message], blobs, self._route.info.vision))
        if isinstance(message, ToolMessage):
            call_id = _call_id(message.tool_call_id)
            return [
                to_json({"type": "function_call_output", "call_id": call_id, "output": content})
            ]
        return [to_json({"role": "user", "content": content})]

    def _said(self, message: AssistantMessage) -> Iterator[Json]:
        """Reasoning goes only to the model that wrote it, and only with what it led to."""
        own = (message.wire, message.model) == (WIRE, self._route.info.name)
        reasoning: list[Json] = []
        phase: Json = {}
        for block in message.content:
            match block:
                case Thinking(opaque={"item": dict(item)}) if own:
                    if item["encrypted_content"] not in self._unreadable:
                        reasoning.append(item)
                case Thinking(opaque={"phase": label}) if own:
                    phase = {"phase": label}
                case Text() | ToolCall():
                    yield from reasoning
                    yield _item(block, phase)
                    reasoning, phase = [], {}


def _item(block: Text | ToolCall, phase: Json) -> Json:
    """Neither has the id of its item, which would tie it to reasoning that may be evicted."""
    if isinstance(block, Text):
        return {"role": "assistant", "content": block.text, **phase}
    function = {"name": block.name, "arguments": to_json(block.arguments).decode()}
    return {"type": "function_call", "call_id": _call_id(block.id), **function}


def _content(text: str, pictures: list[tuple[str, str]]) -> str | list[Json]:
    urls = (f"data:{media_type};base64,{data}" for media_type, data in pictures)
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
    return [{"type": "input_text", "text": text}, *images] if images else text


def _call_id(given: str) -> str:
    return given if len(given) <= _LONGEST_ID else short_id(given)
