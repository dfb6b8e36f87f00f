"""Getting a summary from the model."""

from pathlib import Path

from quire.agent.retries import reply_with_retries
from quire.context.cuts import SummaryCut
from quire.context.limits import WindowLimits
from quire.context.summary_request import INSTRUCTION, summary_input
from quire.context.working_set import WorkingSet
from quire.core.errors import ContextOverflowError, ModelError
from quire.core.events import Event, Listener, Notice
from quire.core.messages import AssistantMessage, note
from quire.core.model import Model, Request
from quire.settings.schema import Retry

_ATTEMPTS = 4


async def ask_for_summary(
    model: Model,
    view: WorkingSet,
    cut: SummaryCut,
    limits: WindowLimits,
    retry: Retry,
    blobs: Path,
    emit: Listener,
    focus: str,
) -> AssistantMessage:
    """Return the model's reply, trimming the request if it overflows, or raise `ModelError`."""

    def notices_only(event: Event) -> None:  # the summary is not part of the answer
        if isinstance(event, Notice):
            emit(event)

    room = int((limits.window - limits.reserve) / view.meter.scale)
    max_tokens = min(model.info.max_output, int(0.8 * limits.reserve))
    attempt, may_call = 0, False
    while True:
        attempt += 1
        messages = [*summary_input(view, cut, room), INSTRUCTION]
        if focus:
            messages.append(note(f"The user asks of this summary: {focus}"))
        request = Request(view.prompt, messages, max_tokens, blobs, may_call)
        try:
            return await reply_with_retries(model, request, retry, notices_only)
        except ModelError as error:
            overflowed = isinstance(error, ContextOverflowError)
            if attempt == _ATTEMPTS or (may_call and not overflowed):
                raise
            if overflowed:
                room = min(room, view.meter.estimate) // 2
            else:  # some servers refuse `tool_choice`; a call in the reply is rejected instead
                may_call = True


def fault_in(reply: AssistantMessage) -> str | None:
    """Say why a reply cannot stand as a summary."""
    if reply.calls:
        return "the model called a tool instead"
    if reply.stop != "stop":
        return "it was cut off"
    return None if reply.text.strip() else "it was empty"
