"""Rewriting a conversation for a server, up to giving tools, calls and results as text.

The ledger keeps the conversation as it was. Each rewrite of a longer conversation begins as that of
the shorter did, so the server's cache holds.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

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
from quire.core.records import new_id, to_json
from quire.core.schema import Schema
from quire.core.text import repair_unicode
from quire.core.tool import OPTIONS
from quire.models.adaptations import CALLS_AS_TEXT, Adaptation, Adaptations, Kind, subjects_of
from quire.models.encoding import short_id
from quire.models.streaming import StreamingClient
from quire.models.tuning import Tuning

_AFTER_RESULTS = AssistantMessage((Text("I have the results."),))
_NO_IMAGE = "[The server refused an image here, so it is left out. It may be damaged or too large.]"
_NO_TEXT = Text("[The server refused the text of this message, so it is left out.]")

# A small model calls far better once it has said what is wrong.
_INSTRUCTIONS = """\
Reply with one JSON object. To use a tool: \
{"thought": "what is wrong and what you will do, briefly", "tool": NAME, "arguments": {...}}
When the task is done: {"answer": "what you did"}

Tools:"""
_TEXT: Schema = {"type": "string"}


def rewrite_request(request: Request, adaptations: Adaptations) -> Request:
    """Return the request with its messages and prompt as the adaptations want them."""
    request = replace(request, messages=list(_replace_refused(request.messages, adaptations)))
    if CALLS_AS_TEXT in adaptations:
        request = _constrain(request)
    for kind, rewrite in _REWRITES.items():
        if Adaptation(kind) in adaptations:
            request = replace(request, messages=list(rewrite(request.messages)))
    if Adaptation("no_system_role") in adaptations:
        messages = [UserMessage((Text(request.prompt.system),)), *request.messages]
        request = replace(request, prompt=replace(request.prompt, system=""), messages=messages)
    return request


def digest_message(message: Message) -> str:
    return hashlib.blake2b(to_json(message), digest_size=8).hexdigest()


def last_user_index(messages: Sequence[Message]) -> int:
    """Return the index of the user's latest message, or -1."""
    is_users = (isinstance(m, UserMessage) and m.origin != "quire" for m in messages)
    return max((at for at, holds in enumerate(is_users) if holds), default=-1)


def _replace_refused(messages: Sequence[Message], adaptations: Adaptations) -> Iterator[Message]:
    """Put notes in place of what was refused. The user's latest words always go."""
    images = subjects_of(adaptations, "without_images")
    texts = subjects_of(adaptations, "without_text")
    if not (images or texts):
        yield from messages
        return
    prompt = last_user_index(messages)
    for at, message in enumerate(messages):
        digest = digest_message(message)
        if digest in texts and at != prompt:
            calls = (_strip_call(block) for block in message.content if isinstance(block, ToolCall))
            yield replace(message, content=(_NO_TEXT, *calls))
        elif digest in images:
            yield replace(message, content=(Text(f"{message.text}\n\n{_NO_IMAGE}"),))
        else:
            yield message


def _strip_call(call: ToolCall) -> ToolCall:
    """Keep only what pairs a call with its result, under a name that every API takes."""
    return ToolCall(call.id, re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64], {})


def _filter_blocks(wanted: Callable[[Block, AssistantMessage], bool], message: Message) -> Message:
    if not isinstance(message, AssistantMessage):
        return message
    return replace(message, content=tuple(b for b in message.content if wanted(b, message)))


def _drop_reasoning(messages: Sequence[Message]) -> Iterable[Message]:
    return (_filter_blocks(lambda block, _: not isinstance(block, Thinking), m) for m in messages)


def _drop_text_beside_calls(messages: Sequence[Message]) -> Iterable[Message]:
    def wanted(block: Block, reply: AssistantMessage) -> bool:
        return not (isinstance(block, Text) and reply.calls)

    return (_filter_blocks(wanted, message) for message in messages)


def _split_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call a reply of its own. Results follow their reply in the order of its calls."""
    later: list[AssistantMessage] = []
    for message in messages:
        if isinstance(message, AssistantMessage) and len(calls := message.calls) > 1:
            words = (block for block in message.content if not isinstance(block, ToolCall))
            yield replace(message, content=(*words, calls[0]))
            later = [replace(message, content=(call,)) for call in calls[1:]]
            continue
        yield message
        if later:
            yield later.pop(0)


def _insert_reply_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Put a reply between results and a user turn. A result's images are a user turn too."""
    runs = [list(run) for _, run in groupby(filter(_has_content, messages), key=type)]
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        images: list[Message] = []
        for message in run:
            shown = [block for block in message.content if isinstance(block, Image)]
            if isinstance(message, ToolMessage) and shown:
                images.append(UserMessage((Text(f"The image from {message.tool_name}:"), *shown)))
                message = replace(message, content=(Text(message.text),))
            yield message
        user_follows = images or (following and isinstance(following[0], UserMessage))
        if isinstance(run[0], ToolMessage) and user_follows:
            yield from (_AFTER_RESULTS, *images)


def _has_content(message: Message) -> bool:
    is_faulty = isinstance(message, AssistantMessage) and message.fault
    return bool(is_faulty) or any(not isinstance(block, Thinking) for block in message.content)


def _shorten_ids(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if isinstance(message, ToolMessage):
            yield replace(message, tool_call_id=short_id(message.tool_call_id))
        else:
            blocks = (
                replace(block, id=short_id(block.id)) if isinstance(block, ToolCall) else block
                for block in message.content
            )
            yield replace(message, content=tuple(blocks))


_REWRITES: dict[Kind, Callable[[Sequence[Message]], Iterable[Message]]] = {
    "no_reasoning": _drop_reasoning,
    "calls_without_text": _drop_text_beside_calls,
    "one_call": _split_calls,
    "reply_after_results": _insert_reply_after_results,
    "short_ids": _shorten_ids,
}


def _constrain(request: Request) -> Request:
    """Return a request with its tools and calls as text, and a schema that the reply must fit."""
    messages = list(map(_message_as_text, request.messages))
    if not (tools := request.prompt.tools):
        return replace(request, messages=messages)
    system = "\n".join([request.prompt.system, "", _INSTRUCTIONS, *map(_describe_tool, tools)])
    forms = [] if request.may_call and request.must_call else [_object_schema(answer=_TEXT)]
    if request.may_call:
        forms += [
            _object_schema(thought=_TEXT, tool={"enum": [t.name]}, arguments=_closed_schema(t))
            for t in tools
        ]
    schema = None if request.in_prose else {"anyOf": forms}
    return replace(request, prompt=Prompt(system, ()), messages=messages, schema=schema)


async def request_constrained_reply(
    client: StreamingClient[Any], request: Request, emit: Callable[[Delta], None], tuning: Tuning
) -> AssistantMessage:
    """Send a constrained request, and turn the JSON of its reply into text and calls."""
    reply = await client.reply(
        request, lambda delta: None if isinstance(delta, TextDelta) else emit(delta), tuning
    )
    reply = _parse_constrained(reply)
    if reply.text:
        emit(TextDelta(reply.text))
    return reply


def _object_schema(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _closed_schema(tool: ToolSpec) -> Schema:
    """Return a tool's schema without the free-form property, which a model fills with noise."""
    properties = {k: s for k, s in tool.parameters["properties"].items() if k != OPTIONS}
    return tool.parameters | {"properties": properties, "additionalProperties": False}


def _describe_tool(tool: ToolSpec) -> str:
    return f"- {tool.name} {_outline(_closed_schema(tool))}: {tool.description}"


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


def _message_as_text(message: Message) -> Message:
    if isinstance(message, ToolMessage):
        images = (block for block in message.content if isinstance(block, Image))
        return UserMessage((Text(f"Result of {message.tool_name}:\n{message.text}"), *images))
    if isinstance(message, AssistantMessage) and message.calls:
        forms = (json.dumps(form, ensure_ascii=False) for form in _calls_as_json(message))
        return AssistantMessage(tuple(map(Text, forms)))
    return message


def _calls_as_json(reply: AssistantMessage) -> Iterator[dict[str, object]]:
    thought = reply.text
    for call in reply.calls:
        yield {"thought": thought, "tool": call.name, "arguments": call.arguments}
        thought = ""


def _parse_constrained(reply: AssistantMessage) -> AssistantMessage:
    """Turn a reply's JSON into text and a call.

    A server that ignores the schema may send native calls, prose, or JSON in a fence.
    """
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
            thought = repair_unicode(str(rest.get("thought") or ""))
            blocks = [*thinking, *([Text(thought)] if thought.strip() else [])]
            call = ToolCall(new_id(9), name, arguments)
            return replace(reply, content=(*blocks, call), stop="toolUse")
        case {"answer": str(answer)}:
            return replace(reply, content=(*thinking, Text(repair_unicode(answer))))
        case dict():
            return reply
        case _:
            stop = "callCut" if reply.stop == "length" else "malformed"
            return replace(reply, content=tuple(thinking), stop=stop)
