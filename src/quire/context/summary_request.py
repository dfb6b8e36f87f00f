"""The request for a summary, built to extend the prefix that the server has cached."""

from msgspec.structs import replace

from quire.context.cuts import SummaryCut
from quire.context.tokens import BYTES_PER_TOKEN, message_tokens, prompt_tokens
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Message, Text, ToolMessage, UserMessage, note
from quire.core.text import clip_line

INSTRUCTION = note(
    """\
Pause the task and call no tool. The conversation so far is about to be replaced by your summary \
of it, so write what you need in order to go on. Take in any earlier summary and timeline, and \
give only the latest result of each check. The user's messages and your newest steps are kept, so \
do not copy them. Give exact paths, names, values, commands and errors. Be brief, and use these \
headings:

## Goal
## Constraints & Preferences
## Progress
### Done
### In Progress
### Blocked
## Key Decisions
## Next Steps
## Critical Context"""
)

_CLIP_WIDTH = 300


def summary_input(view: WorkingSet, cut: SummaryCut, room: int) -> list[Message]:
    """Return as much of the conversation as fits in `room` estimated tokens.

    The newest step is left out: the server has not read it yet, and it outlives the summary.
    If more must go, the rest of the tail is next, which still keeps the cache. Only then are
    old results clipped, and the oldest steps dropped.
    """
    excess = prompt_tokens(view.prompt) + sum(unit.tokens for unit in view.units) - room
    units = list(view.units)
    orphaned = False  # a result has gone, and its call has not
    while len(units) > len(cut.before) and (excess > 0 or orphaned or units[-1].step == view.step):
        last = units.pop()
        excess = excess - last.tokens
        orphaned = last.call is not None
    messages = [unit.message for unit in units]
    for at, message in enumerate(messages):
        if excess > 0 and isinstance(message, ToolMessage):
            messages[at] = _clipped(message, _CLIP_WIDTH)
            excess -= units[at].tokens - message_tokens(messages[at])
    kept: list[Message] = []
    dropping = False
    for message in messages:
        if not isinstance(message, ToolMessage):  # a result goes or stays with its call
            dropping = excess > 0 and isinstance(message, AssistantMessage)
        if dropping:
            excess -= message_tokens(message)
        else:
            kept.append(message)
    if excess > 0:
        each = max(_CLIP_WIDTH, BYTES_PER_TOKEN * (room - prompt_tokens(view.prompt)) // len(kept))
        return [_clipped(m, each) if isinstance(m, UserMessage) else m for m in kept]
    return kept


def _clipped(message: ToolMessage | UserMessage, width: int) -> Message:
    return replace(message, content=(Text(clip_line(message.text, width)),))
