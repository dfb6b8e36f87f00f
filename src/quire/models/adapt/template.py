"""Finding what a chat template leaves out, from the prompt that the server renders.

Such a template fails in silence: the request is accepted, and the model never sees its own calls.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path

from quire.core.messages import AssistantMessage, Text, ToolCall, ToolMessage, UserMessage
from quire.core.model import Prompt, Request, ToolSpec
from quire.models.adapt.adaptations import CALLS_AS_TEXT, Adaptation, Adaptations

_SYSTEM = "mark-of-system"
_PARAMETER = "mark_of_parameter"
_CALLS = [ToolCall(f"call0000{n}", "look", {_PARAMETER: f"mark-of-call-{n}"}) for n in range(3)]
_RESULTS = [ToolMessage((Text(f"mark-of-result-{call.id}"),), call.id, "look") for call in _CALLS]
_TOOL = ToolSpec(
    "look",
    "mark-of-tool",
    {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string", "description": "What to look at."}},
        "required": [_PARAMETER],
    },
)
_SAMPLE = Request(
    Prompt(_SYSTEM, (_TOOL,)),
    [
        UserMessage((Text("Look twice."),)),
        AssistantMessage((Text("Looking."), *_CALLS[:2]), "toolUse"),
        *_RESULTS[:2],
        AssistantMessage((Text("Done."),)),
        UserMessage((Text("Look again."),)),
        AssistantMessage((_CALLS[2],), "toolUse"),
        _RESULTS[2],
    ],
    max_tokens=1,
    blobs=Path(),
)
_MARKS = (
    _TOOL.description,
    *(call.arguments[_PARAMETER] for call in _CALLS),
    *(result.text for result in _RESULTS),
)
_ONE_CALL = Adaptation("one_call")
_NO_TEXT = Adaptation("calls_without_text")
_MILDEST_FIRST = ((), (_ONE_CALL,), (_NO_TEXT,), (_ONE_CALL, _NO_TEXT), (CALLS_AS_TEXT,))


async def needs_of_template(
    render: Callable[[Request, Adaptations], Awaitable[str | None]],
) -> Adaptations:
    """Return the mildest changes with which the model sees its tools, calls and results."""
    for changes in map(frozenset, _MILDEST_FIRST):
        if (prompt := await render(_SAMPLE, changes)) is None:
            break
        if _SYSTEM not in prompt:
            moved = changes | {Adaptation("no_system_role")}
            if _SYSTEM in (other := await render(_SAMPLE, moved) or ""):
                changes, prompt = moved, other
        if all(mark in prompt for mark in _MARKS):
            return changes
    return frozenset()
