"""Making room in a live session, by the moves that `context.compaction_plan` plans."""

from collections.abc import Callable
from pathlib import Path

from quire.agent.budget import SessionBudget
from quire.agent.journal import Journal
from quire.agent.retries import reply_with_retries
from quire.context.compaction_plan import plan_compaction
from quire.context.cuts import SummaryCut, summary_entry
from quire.context.policies import NONE, load_policy
from quire.context.summary_request import INSTRUCTION, summary_input
from quire.context.tokens import WindowLimits
from quire.context.working_set import WorkingSet
from quire.core.errors import ContextOverflowError, ModelError
from quire.core.events import Event, Listener, Notice, ResultsEvicted
from quire.core.messages import AssistantMessage, note
from quire.core.model import Model, Request
from quire.core.text import format_count
from quire.ledger.entries import Evicted, SummaryTrigger
from quire.settings.schema import Retry

_ATTEMPTS = 4


async def _ask_for_summary(
    model: Model,
    view: WorkingSet,
    cut: SummaryCut,
    limits: WindowLimits,
    retry: Retry,
    blobs: Path,
    emit: Listener,
    budget: SessionBudget,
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
        request = Request(view.prompt, messages, max_tokens, blobs, may_call, budget=budget)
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


def summary_fault(reply: AssistantMessage) -> str | None:
    """Say why a reply cannot stand as a summary."""
    if reply.calls:
        return "the model called a tool instead"
    if reply.stop != "stop":
        return "it was cut off"
    return None if reply.text.strip() else "it was empty"


class Compactor:
    """Records evictions, and has the model write summaries."""

    def __init__(
        self,
        model: Model,
        journal: Journal,
        retry: Retry,
        blobs: Path,
        pinned_notes: Callable[[], list[str]],
    ) -> None:
        self._model = model
        self._journal = journal
        self._retry = retry
        self._blobs = blobs
        self._pinned_notes = pinned_notes
        self._no_summary_below = 0

    async def make_room(
        self,
        limits: WindowLimits,
        trigger: SummaryTrigger,
        budget: SessionBudget,
        focus: str,
    ) -> bool:
        """Evict and summarise as far as needed, and tell whether anything changed."""
        view = self._journal.view
        has_changed = False
        policy = load_policy(limits.settings.policy) if limits.settings.enabled else NONE
        for move in plan_compaction(view, limits, policy, trigger):
            if isinstance(move, Evicted):
                self._evict(move)
                has_changed = True
            elif move.required or trigger == "force" or view.tokens >= self._no_summary_below:
                reply, fault = await self._ask(move, limits, budget, focus)
                if fault and not move.required:
                    if reply.usage:
                        budget.discard(reply.usage)
                    self._no_summary_below = view.tokens + limits.window // 20
                    self._notice(f"the summary was not used, because {fault}. The history is kept.")
                else:
                    budget.count(reply.usage)
                    self._cut(move, reply, fault)
                    has_changed = True
        return has_changed

    def _evict(self, event: Evicted) -> None:
        self._journal.record(event)
        self._notice(
            f"working set: {event.extent} evicted by {event.policy_id}; "
            f"~{event.tokens_before} -> ~{event.tokens_after} tokens, "
            'recall by ref with context(scope="recall")'
        )
        self._journal.emit(ResultsEvicted(event.reasons))

    async def _ask(
        self,
        cut: SummaryCut,
        limits: WindowLimits,
        budget: SessionBudget,
        focus: str,
    ) -> tuple[AssistantMessage, str | None]:
        """Return the model's reply, and the reason if it cannot stand as a summary."""
        view, emit = self._journal.view, self._journal.emit
        try:
            reply = await _ask_for_summary(
                self._model, view, cut, limits, self._retry, self._blobs, emit, budget, focus
            )
        except ModelError as error:
            too_large = isinstance(error, ContextOverflowError) and error.evidence == "stated"
            if cut.required and not too_large:
                raise  # the server is in trouble, and that is no reason to cut the history
            return AssistantMessage(()), f"its request failed ({str(error).rstrip('.')})"
        return reply, summary_fault(reply)

    def _cut(self, cut: SummaryCut, reply: AssistantMessage, fault: str | None) -> None:
        journal, view = self._journal, self._journal.view
        text = reply.text.strip()
        if fault:
            text = view.summary.summary if view.summary else ""
            self._notice(f"the history must be cut without a new summary, because {fault}.")
        entry = journal.record(summary_entry(view, cut, text, self._pinned_notes(), reply.usage))
        self._no_summary_below = 0
        messages = format_count(len(cut.before) - len(cut.carried), "message")
        self._notice(
            f"{'cut' if fault else 'summarised'} {messages}; "
            f"~{entry.tokens_before} -> ~{entry.tokens_after} tokens, all can still be recalled"
        )
        if lost := len(cut.dropped_user_messages):
            told = f"{lost} of your earlier messages no longer fit. The model can recall them."
            journal.emit(Notice("warning", told))

    def _notice(self, text: str) -> None:
        self._journal.emit(Notice("info", f"[context engine] {text}"))
