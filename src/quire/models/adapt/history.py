"""Rewriting a conversation for a server, up to giving tools, calls and results as text.

The ledger keeps the conversation as it was. Each rewrite of a longer conversation begins as that of
the shorter did, so the server's cache holds.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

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
from quire.core.text import well_formed
from quire.core.tool import OPTIONS
from quire.models.adapt.adaptations import CALLS_AS_TEXT, Adaptation, Adaptations, Kind, subjects
from quire.models.adapt.client import ModelClient, Tuning
from quire.models.encoding import short_id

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


def rewritten(request: Request, adaptations: Adaptations) -> Request:
    """Return the request with its messages and prompt as the adaptations want them."""
    request = replace(request, messages=list(_with_notes(request.messages, adaptations)))
    if CALLS_AS_TEXT in adaptations:
        request = constrained(request)
    for kind, rewrite in _REWRITES.items():
        if Adaptation(kind) in adaptations:
            request = replace(request, messages=list(rewrite(request.messages)))
    if Adaptation("no_system_role") in adaptations:
        messages = [UserMessage((Text(request.prompt.system),)), *request.messages]
        request = replace(request, prompt=replace(request.prompt, system=""), messages=messages)
    return request


def digest_of(message: Message) -> str:
    return hashlib.blake2b(to_json(message), digest_size=8).hexdigest()


def last_prompt(messages: Sequence[Message]) -> int:
    """Return the index of the user's latest message, or -1."""
    is_users = (isinstance(m, UserMessage) and m.origin != "quire" for m in messages)
    return max((at for at, holds in enumerate(is_users) if holds), default=-1)


def _with_notes(messages: Sequence[Message], adaptations: Adaptations) -> Iterator[Message]:
    """Put notes in place of what was refused. The user's latest words always go."""
    images = subjects(adaptations, "without_images")
    texts = subjects(adaptations, "without_text")
    if not (images or texts):
        yield from messages
        return
    prompt = last_prompt(messages)
    for at, message in enumerate(messages):
        digest = digest_of(message)
        if digest in texts and at != prompt:
            calls = (_emptied(block) for block in message.content if isinstance(block, ToolCall))
            yield replace(message, content=(_NO_TEXT, *calls))
        elif digest in images:
            yield replace(message, content=(Text(f"{message.text}\n\n{_NO_IMAGE}"),))
        else:
            yield message


def _emptied(call: ToolCall) -> ToolCall:
    """Keep only what pairs a call with its result, under a name that every API takes."""
    return ToolCall(call.id, re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64], {})


def _keeping(wanted: Callable[[Block, AssistantMessage], bool], message: Message) -> Message:
    if not isinstance(message, AssistantMessage):
        return message
    return replace(message, content=tuple(b for b in message.content if wanted(b, message)))


def _no_reasoning(messages: Sequence[Message]) -> Iterable[Message]:
    return (_keeping(lambda block, _: not isinstance(block, Thinking), m) for m in messages)


def _calls_without_text(messages: Sequence[Message]) -> Iterable[Message]:
    def wanted(block: Block, reply: AssistantMessage) -> bool:
        return not (isinstance(block, Text) and reply.calls)

    return (_keeping(wanted, message) for message in messages)


def _one_call(messages: Sequence[Message]) -> Iterator[Message]:
    """Make a step of each call. Results follow their reply in the order of its calls."""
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


def _reply_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A result's images travel as a user turn, so they too come after the reply."""
    runs = [list(run) for _, run in groupby(filter(_says_something, messages), key=type)]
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


def _says_something(message: Message) -> bool:
    is_faulty = isinstance(message, AssistantMessage) and message.fault
    return bool(is_faulty) or any(not isinstance(block, Thinking) for block in message.content)


def _short_ids(messages: Sequence[Message]) -> Iterator[Message]:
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
    "no_reasoning": _no_reasoning,
    "calls_without_text": _calls_without_text,
    "one_call": _one_call,
    "reply_after_results": _reply_after_results,
    "short_ids": _short_ids,
}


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
