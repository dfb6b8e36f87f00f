"""Opening a turn and closing it, however it ends."""

import asyncio

from msgspec.structs import replace

from quire.agent.gate import Gate
from quire.agent.prompt import AUTONOMY_NEWS
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.turn import Turn
from quire.agent.turn_config import WorkerLimits
from quire.agent.verification import VerificationState
from quire.agent.window import ContextWindow
from quire.core.errors import QuireError
from quire.core.events import Notice, Outcome, TurnEnded, TurnStarted, TurnStatus
from quire.core.messages import UserMessage, note
from quire.core.model import Model, Prompt
from quire.ledger import mailbox
from quire.ledger.entries import AutonomySet, ModelSet, PromptSet
from quire.project.prose import is_prose
from quire.settings.schema import Settings

_REMINDER = "Your last turn changed files and passed no check afterwards. Check them if you can."


class TurnLifecycle:
    """One turn from its first event to its last."""

    def __init__(
        self,
        model: Model,
        gate: Gate,
        window: ContextWindow,
        settings: Settings,
        fixed: Prompt,
        receipt_writer: ReceiptWriter | None,
        worker_limits: WorkerLimits | None,
    ) -> None:
        """A worker has `worker_limits`, and no `receipt_writer`: its orchestrator signs."""
        self._model, self._gate, self._journal = model.info, gate, gate.journal
        self._settings, self._fixed, self._receipt_writer = settings, fixed, receipt_writer
        self._run = ""
        self._turn = Turn(model, gate, window, settings, worker_limits)
        self._working: asyncio.Task[str | None] | None = None

    def cancel(self) -> None:
        if self._working and not self._working.cancelling():
            self._working.cancel()

    async def run(self, prompt: UserMessage | None, task: str) -> Outcome:
        """Work on a prompt or, without one, summarise with the `task` as the focus."""
        status: TurnStatus = "failed"
        reason: str | None = "an internal error ended the turn"
        self._working = asyncio.create_task(self._work(prompt, task))
        try:
            try:
                self._journal.settle_interrupted()
                self._open()
            finally:  # only now, so that a turn that has been heard of always gets a receipt
                self._journal.emit(TurnStarted())
            self._record_conditions()
            if prompt:
                self._record_news()
                self._journal.say(prompt)
            reason = await self._working
            status = "stopped" if reason else "completed"
        except QuireError as error:
            reason = str(error)
        except asyncio.CancelledError:
            status, reason = "cancelled", None
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
        finally:
            self._working.cancel()
            closing = asyncio.create_task(self._close(status, reason))
            try:
                outcome = await asyncio.shield(closing)
            finally:  # the turn is closed even if its caller is cancelled meanwhile
                await asyncio.wait([closing])
        return outcome

    async def _work(self, prompt: UserMessage | None, task: str) -> str | None:
        self._gate.finish.begin_turn()
        await self._gate.tool_env.begin_turn(task)
        if prompt:
            return await self._turn.run(task)
        await self._turn.compact(task)
        return None

    def _open(self) -> None:
        if self._receipt_writer:
            view = self._journal.view
            opened = self._receipt_writer.open(
                self._journal.ledger, self._model, self._settings, view.last_run
            )
            view.advance(opened)
            self._run = opened.run

    def _record_conditions(self) -> None:
        """Record whatever differs from the last turn on this branch."""
        journal, view, model = self._journal, self._journal.view, self._model
        prompt, autonomy = self._fixed, self._settings.autonomy
        if view.model and (prompt != view.prompt or view.model.name != model.name):
            changed = "The model or its tools changed, so the server must read the session again."
            journal.emit(Notice("info", changed))
        if model != view.model:
            journal.record(ModelSet(model))
        if prompt != view.prompt:
            journal.record(PromptSet(prompt))
        if autonomy != (before := view.autonomy):
            journal.record(AutonomySet(autonomy))
            if before or autonomy != "full-auto":  # a model assumes that its tools work
                journal.say(note(AUTONOMY_NEWS[autonomy]))

    def _record_news(self) -> None:
        last = self._journal.view.last_turn
        news = mailbox.collect(self._journal.ledger.path)
        if (
            last
            and last.verification == "unvalidated_mutation"
            and not all(map(is_prose, last.changed))
        ):
            self._journal.say(note(_REMINDER))
        for text in news:
            self._journal.say(note(text))

    async def _close(self, status: TurnStatus, reason: str | None) -> Outcome:
        journal, review = self._journal, VerificationState()
        try:
            try:
                review = await self._gate.finish.review()
            finally:
                tree = await self._gate.tool_env.end_turn()
                self._turn.keep_partial_reply()
                journal.settle_interrupted()
                journal.record(review.closing(status, reason, tree))
                journal.ledger.sync()
        except QuireError as error:
            status, reason = "failed", str(error)
        outcome = self._turn.outcome(status, reason, review)
        if warning := self._turn.verdict(review):
            journal.emit(Notice("warning", warning, "verdict"))
        if self._receipt_writer and self._run:
            await self._receipt_writer.seal(self._run)
            outcome = replace(outcome, run_id=self._run)
        journal.emit(TurnEnded(outcome))
        return outcome
