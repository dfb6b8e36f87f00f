"""Tool calls as text, for a model or a template that has none: each reply must fit a schema."""

import json
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from quire.core.events import Delta, TextDelta
from quire.core.messages import (
    AssistantMessage,
    Block,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from quire.core.model import Prompt, Request, ToolSpec
from quire.core.records import new_id
from quire.core.schema import Schema
from quire.core.text import well_formed
from quire.core.tool import OPTIONS
from quire.models.adapt.client import ModelClient
from quire.models.adapt.tuning import Tuning

# A small model calls far better once it has said what is wrong.
_INSTRUCTIONS = """\
Reply with one JSON object. To use a tool: \
{"thought": "what is wrong and what you will do, briefly", "tool": NAME, "arguments": {...}}
When the task is done: {"answer": "what you did"}

Tools:"""
_TEXT: Schema = {"type": "string"}


def constrained(request: Request) -> Request:
    """Return a request that describes the tools in its system text, and has no calls."""
    messages = list(map(_as_text, request.messages))
    if not (tools := request.prompt.tools):
        return replace(request, messages=messages)
    system = "\n".join([request.prompt.system, "", _INSTRUCTIONS, *map(_described, tools)])
    forms = [] if request.may_call and request.must_call else [_form(answer=_TEXT)]
    if request.may_call:
        forms += [
            _form(thought=_TEXT, tool={"enum": [t.name]}, arguments=_closed(t)) for t in tools
        ]
    schema = None if request.in_prose else {"anyOf": forms}
    return replace(request, prompt=Prompt(system, ()), messages=messages, schema=schema)


async def constrained_reply(
    client: ModelClient, request: Request, emit: Callable[[Delta], None], tuning: Tuning
) -> AssistantMessage:
    """Send a `constrained` request, and turn the JSON of its reply into words and calls."""
    reply = await client.reply(
        request, lambda delta: None if isinstance(delta, TextDelta) else emit(delta), tuning
    )
    reply = _interpreted(reply)
    if reply.text:
        emit(TextDelta(reply.text))
    return reply


def _form(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _closed(tool: ToolSpec) -> Schema:
    """Leave out the free-form property, which such a model would fill with noise."""
    properties = {k: s for k, s in tool.parameters["properties"].items() if k != OPTIONS}
    return tool.parameters | {"properties": properties, "additionalProperties": False}


def _described(tool: ToolSpec) -> str:
    return f"- {tool.name} {_outline(_closed(tool))}: {tool.description}"


def _outline(schema: Schema) -> str:
    """Sketch a schema in few tokens, as in {"path": string, "limit"?: integer}."""
    if "properties" in schema:
        required = schema.get("required", ())
        fields = (
            f'"{key}"{"" if key in required else "?"}: {_outline(value)}'
            for key, value in schema["properties"].items()
        )
        return "{" + ", ".join(fields) + "}"
    if "items" in schema:
        return f"[{_outline(schema['items'])}]"
    return "|".join(map(json.dumps, schema.get("enum", ()))) or str(schema.get("type", "any"))


def _as_text(message: Message) -> Message:
    if isinstance(message, ToolMessage):
        images = (block for block in message.content if isinstance(block, Image))
        return UserMessage((Text(f"Result of {message.tool_name}:\n{message.text}"), *images))
    if isinstance(message, AssistantMessage) and message.calls:
        forms = (json.dumps(form, ensure_ascii=False) for form in _forms_of(message))
        return AssistantMessage(tuple(map(Text, forms)))
    return message


def _forms_of(reply: AssistantMessage) -> Iterator[dict[str, object]]:
    thought = reply.text
    for call in reply.calls:
        yield {"thought": thought, "tool": call.name, "arguments": call.arguments}
        thought = ""


def _interpreted(reply: AssistantMessage) -> AssistantMessage:
    """A server that ignores the schema may send native calls, prose, or JSON in a fence."""
    text = reply.text.strip().removeprefix("```json").removesuffix("```").strip()
    if reply.calls or not text.startswith("{"):
        return reply
    thinking: list[Block] = [block for block in reply.content if isinstance(block, Thinking)]
    try:
        form = json.loads(text, strict=False) if reply.stop == "stop" else None
    except (ValueError, RecursionError):
        form = None
    match form:
        case {"tool": str(name), "arguments": dict(arguments), **rest}:
            thought = well_formed(str(rest.get("thought") or ""))
            blocks = [*thinking, *([Text(thought)] if thought.strip() else [])]
            call = ToolCall(new_id(9), name, arguments)
            return replace(reply, content=(*blocks, call), stop="toolUse")
        case {"answer": str(answer)}:
            return replace(reply, content=(*thinking, Text(well_formed(answer))))
        case dict():
            return reply
        case _:
            stop = "callCut" if reply.stop == "length" else "malformed"
            return replace(reply, content=tuple(thinking), stop=stop)
