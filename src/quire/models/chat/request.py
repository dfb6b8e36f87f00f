"""Encoding a request of the chat protocols."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import msgspec

from quire.core.messages import (
    AssistantMessage,
    Message,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from quire.core.model import Prompt, Request, ToolSpec
from quire.core.records import to_json
from quire.core.schema import Schema
from quire.models.encoding import Json, encode_images
from quire.models.http.exchange import Body
from quire.models.route import Route
from quire.models.tuning import Tuning

_PLAIN_KEYWORDS = ("type", "description", "enum", "required")

_UNREAD_CALL = "(My call could not be read.)"  # so that the note on it follows a reply
_PIECE_BYTES = 100_000
_NO_REASONING = " "  # an empty field counts as missing


def simplify_tool_schema(tool: ToolSpec) -> Schema:
    """Describe a tool in the part of JSON Schema that Gemini takes."""
    has_arguments = tool.parameters.get("properties")
    parameters = {"parameters": _simplify(tool.parameters)} if has_arguments else {}
    return {"name": tool.name, "description": tool.description, **parameters}


def _simplify(schema: Schema) -> Schema:
    if schema.get("type") == "object" and not schema.get("properties"):
        # The text becomes an object again when the call is fitted to the tool's own schema.
        description = f"{schema.get('description', '')} A JSON object, as text."
        return {"type": "string", "description": description.strip()}
    plain = {key: schema[key] for key in _PLAIN_KEYWORDS if key in schema}
    if "properties" in schema:
        plain["properties"] = {name: _simplify(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        plain["items"] = _simplify(schema["items"])
    return plain


class ChatRequestWriter:
    """Encoder of Chat Completions requests for one route.

    While a conversation only grows, only its end is encoded again.
    """

    wire = "openai-chat"

    def __init__(self, route: Route) -> None:
        self._route = route
        self._dialect = route.runtime.dialect
        self._last_sent: list[Message] = []
        """The messages last sent, up to and with the reply that began their last step."""
        self._encoded: list[bytes] = []
        """The encoding of the messages before that reply, each with a comma before it."""
        self._last_step: tuple[list[Message], bytes] = [], b""
        """That reply and what followed it, and their encoding."""
        self._last_prompt: tuple[Prompt, bytes, bytes] | None = None

    def body(self, request: Request, tuning: Tuning) -> Body:
        messages = list(request.messages)
        if messages[: len(self._last_sent)] != self._last_sent:
            self._last_sent = []
            self._encoded = []
        done = max(0, len(self._last_sent) - 1)
        if (step := _last_step(messages)) > done:
            has_room = self._encoded and len(self._encoded[-1]) < _PIECE_BYTES
            last = self._encoded.pop() if has_room else b""
            self._encoded.append(last + self._encode_steps(messages[done:step], request.blobs))
            self._last_sent += messages[len(self._last_sent) : step + 1]
            done = step
        tools, system = self._encode_prompt(request.prompt)
        fields: Json = {"model": self._route.info.name, "stream": True}
        fields |= {"tools": msgspec.Raw(tools)} if request.prompt.tools else {}
        opening = to_json(fields | self.options(request, tuning))[:-1] + b',"messages":['
        end = self._encode_steps(messages[done:], request.blobs)
        first, *rest = [*filter(None, (system, *self._encoded, end))] or [b""]
        return [opening + first[1:], *rest, b"]}"]

    def options(self, request: Request, tuning: Tuning) -> Json:
        """Return all of a request but its model, messages and tools."""
        cap = "max_completion_tokens" if "max_tokens" in tuning.refused else "max_tokens"
        fields: Json = {cap: request.max_tokens, **tuning.sampling}
        fields |= self._thinking_options(tuning)
        fields["stream_options"] = {"include_usage": True}
        if self._route.info.name.startswith(self._route.runtime.dialect.caches_on_request):
            fields["cache_control"] = {"type": "ephemeral"}
        if request.prompt.tools and (request.must_call or not request.may_call):
            fields["tool_choice"] = "required" if request.may_call else "none"
        if request.schema:
            form = {"name": "reply", "schema": request.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": form}
        return tuning.drop_refused(fields)

    def _thinking_options(self, tuning: Tuning) -> Json:
        if self._route.thinking == "default":
            return {}
        dialect = self._route.runtime.dialect
        thinks = self._route.thinking != "off"
        fields: Json = {}
        if effort := tuning.effort:
            is_nested = dialect.effort_in == "reasoning"
            fields[dialect.effort_in] = {"effort": effort} if is_nested else effort
        if dialect.thinking_switch:
            fields["thinking"] = {"type": "enabled" if thinks else "disabled"}
        if dialect.thinking_flag and not thinks:
            fields["enable_thinking"] = False
        if self._route.runtime.template_thinking:
            fields["chat_template_kwargs"] = {"enable_thinking": thinks}
        return fields

    def _encode_user(self, text: str, pictures: Sequence[tuple[str, str]]) -> Json:
        urls = (f"data:{media_type};base64,{data}" for media_type, data in pictures)
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {
            "role": "user",
            "content": [{"type": "text", "text": text}, *images] if images else text,
        }

    def _encode_call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": to_json(call.arguments).decode()}
        return {"id": call.id, "type": "function", "function": function}

    def _encode_result(self, message: ToolMessage) -> Json:
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}

    def _encode_steps(self, messages: list[Message], blobs: Path) -> bytes:
        if messages != self._last_step[0]:
            turns = (self._encode(role, run, blobs) for role, run in _group_turns(messages))
            self._last_step = messages, b"".join(turns)
        return self._last_step[1]

    def _encode_prompt(self, prompt: Prompt) -> tuple[bytes, bytes]:
        """Return the tools, and the system message with a comma before it."""
        if not (self._last_prompt and self._last_prompt[0] == prompt):
            is_plain = self._dialect.plain_schemas
            functions = map(simplify_tool_schema, prompt.tools) if is_plain else prompt.tools
            tools = to_json([{"type": "function", "function": each} for each in functions])
            system = b"," + to_json({"role": "system", "content": prompt.system})
            self._last_prompt = prompt, tools, system if prompt.system else b""
        return self._last_prompt[1:]

    def _encode(self, role: type[Message], run: Sequence[Message], blobs: Path) -> bytes:
        results = [message for message in run if isinstance(message, ToolMessage)]
        text = "\n\n".join(filter(None, (_message_text(message) for message in run)))
        if role is UserMessage:
            written = [self._encode_user(*encode_images(text, run, blobs, self._route.info.vision))]
        elif role is AssistantMessage:
            replies = [m for m in run if isinstance(m, AssistantMessage)]
            written = [self._encode_reply(text, replies)]
        else:
            written = list(map(self._encode_result, results))
        return b"".join(b"," + to_json(message) for message in written)

    def _encode_reply(self, text: str, run: Sequence[AssistantMessage]) -> Json:
        written: Json = {"role": "assistant", "content": text}
        if self._dialect.thinking_switch and self._route.thinking != "off":
            written["reasoning_content"] = _NO_REASONING
        calls: list[Json] = []
        for message in run:
            # Reasoning and signatures go back intact, but only to the model that made them.
            is_own = (message.wire, message.model) == (self.wire, self._route.info.name)
            for block in message.content:
                if isinstance(block, ToolCall):
                    extra = self._accepted_fields(block.opaque) if is_own and block.opaque else {}
                    calls.append(self._encode_call(block) | extra)
                elif isinstance(block, Thinking) and is_own and block.opaque:
                    reasoning = _reasoning_fields(block.text, block.opaque, text)
                    written |= self._accepted_fields(reasoning)
        if calls and (signature := self._dialect.placeholder_signature):
            # Of parallel calls, only the first is signed.
            calls[0].setdefault("extra_content", {"google": {"thought_signature": signature}})
        return written | ({"tool_calls": calls} if calls else {})

    def _accepted_fields(self, fields: Json) -> Json:
        """Keep the reasoning fields that this runtime takes. Another may serve the same model."""
        accepted = self._dialect.reasoning_fields
        if accepted is None:
            return {name: value for name, value in fields.items() if name != "content"}
        return {name: value for name, value in fields.items() if name in accepted}


class OllamaRequestWriter(ChatRequestWriter):
    """Encoder of requests in Ollama's own protocol."""

    wire = "ollama"

    def options(self, request: Request, tuning: Tuning) -> Json:
        """Return the options. There is no `tool_choice`, so an unwanted call is rejected later.

        Dropping the tools instead would empty the cache.
        """
        sizes = {"num_ctx": self._route.info.window, "num_predict": request.max_tokens}
        fields: Json = {"truncate": False, "shift": False}
        if tuning.effort or self._route.thinking == "off":
            fields["think"] = tuning.effort or False
        if request.schema:
            fields["format"] = request.schema
        return {"options": sizes | tuning.sampling, **tuning.drop_refused(fields)}

    def _encode_user(self, text: str, pictures: Sequence[tuple[str, str]]) -> Json:
        images = {"images": [data for _, data in pictures]} if pictures else {}
        return {"role": "user", "content": text, **images}

    def _encode_call(self, call: ToolCall) -> Json:
        return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}

    def _encode_result(self, message: ToolMessage) -> Json:
        names = {"tool_call_id": message.tool_call_id, "tool_name": message.tool_name}
        return {"role": "tool", **names, "content": message.text}


def _last_step(messages: Sequence[Message]) -> int:
    """Find the last reply that opens a turn, so that nothing after it alters what is before."""
    for at in range(len(messages) - 1, 0, -1):
        message = messages[at]
        before = messages[at - 1]
        is_reply = isinstance(message, AssistantMessage) and _is_sendable(message)
        if is_reply and not isinstance(before, AssistantMessage):
            return at
    return 0


def _group_turns(messages: Sequence[Message]) -> Iterator[tuple[type[Message], list[Message]]]:
    """Group neighbours in one role, because chat templates reject two such turns running.

    A tool message can hold only text, so a result with images also opens a user turn.
    """
    with_images: list[Message] = []
    for role, neighbours in groupby(filter(_is_sendable, messages), key=type):
        run = list(neighbours)
        if with_images and role is not UserMessage:
            yield UserMessage, with_images
        yield role, with_images + run if role is UserMessage else run
        with_images = [m for m in run if len(m.content) > 1] if role is ToolMessage else []
    if with_images:
        yield UserMessage, with_images


def _message_text(message: Message) -> str:
    if isinstance(message, AssistantMessage) and message.fault:
        return message.text or _UNREAD_CALL
    return (
        f"The image from {message.tool_name}:" if isinstance(message, ToolMessage) else message.text
    )


def _is_sendable(message: Message) -> bool:
    """Return whether a server would accept a message. One cut off while thinking is empty."""
    if not isinstance(message, AssistantMessage):
        return True
    return bool(message.fault) or any(not isinstance(block, Thinking) for block in message.content)


def _reasoning_fields(thought: str, opaque: Json, answer: str) -> Json:
    """Put reasoning where it came from. The `thought` is empty once it is evicted."""
    if details := opaque.get("details"):
        return {"reasoning_details": details}
    if opaque["field"] != "content":
        return {opaque["field"]: thought or _NO_REASONING}
    part = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
    said = [{"type": "text", "text": answer}] if answer else []
    return {"content": [part, *said]} if thought else {}
