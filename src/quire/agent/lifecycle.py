"""The start and the end of a turn, which are recorded however it ends."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from quire.agent.prompt import AUTONOMY_NEWS
from quire.agent.receipt_writer import opening_entry
from quire.agent.services import SessionServices
from quire.agent.turn import Turn
from quire.agent.verification import VerificationState
from quire.core.errors import QuireError
from quire.core.events import Notice, Outcome, TurnEnded, TurnStarted, TurnStatus
from quire.core.messages import UserMessage, note
from quire.ledger import mailbox
from quire.ledger.entries import AutonomySet, Checked, ModelSet, PromptSet
from quire.project.prose import is_prose

_REMINDER = "Your last turn changed files and passed no check afterwards. Check them if you can."


class TurnLifecycle:
    """Runs one turn from its first event to its receipt.

    Without a `prompt`, the turn only summarises the conversation, with the `task` as the focus.
    """

    def __init__(self, services: SessionServices, prompt: UserMessage | None, task: str) -> None:
        self._services = services
        self._journal = services.journal
        self._prompt = prompt
        self._task = task
        self._run_id = ""
        self._turn = Turn(services, task)
        self._working: asyncio.Task[str | None] | None = None

    def cancel(self) -> None:
        if self._working and not self._working.cancelling():
            self._working.cancel()

    async def run(self) -> Outcome:
        status: TurnStatus = "failed"
        reason: str | None = "an internal error ended the turn"
        self._working = asyncio.create_task(self._work())
        try:
            try:
                self._journal.close_interrupted_calls()
                self._open_run()
            finally:  # only now, so that a turn that has been heard of always gets a receipt
                self._journal.emit(TurnStarted())
            self._record_config_changes()
            if self._prompt:
                self._add_pending_notes()
                self._journal.add_message(self._prompt)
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

    async def _work(self) -> str | None:
        self._services.verification.begin_turn()
        await self._services.tool_env.begin_turn(self._task)
        if self._prompt:
            return await self._turn.run()
        await self._turn.compact(self._task)
        return None

    def _open_run(self) -> None:
        services = self._services
        services.verification.on_late_checks = None
        if services.receipt_writer:
            previous = self._journal.view.last_run
            entry = opening_entry(
                services.root, services.config.model.info, services.settings, previous
            )
            services.receipt_writer.open(self._journal.ledger, self._journal.record(entry))
            self._run_id = entry.run

    def _record_config_changes(self) -> None:
        """Record whatever differs from the last turn on this branch."""
        journal = self._journal
        view = journal.view
        model = self._services.config.model.info
        prompt = self._services.prompt
        autonomy = self._services.autonomy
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
                journal.add_message(note(AUTONOMY_NEWS[autonomy]))

    def _add_pending_notes(self) -> None:
        """Tell the model what it should know from between the turns."""
        last = self._journal.view.last_turn
        news = mailbox.collect(self._journal.ledger.path)
        if (
            last
            and last.verification == "unvalidated_mutation"
            and not all(map(is_prose, last.changed))
        ):
            self._journal.add_message(note(_REMINDER))
        for text in news:
            self._journal.add_message(note(text))

    async def _close(self, status: TurnStatus, reason: str | None) -> Outcome:
        services = self._services
        journal = self._journal
        turn = self._turn
        state = VerificationState()
        try:
            try:
                state = await services.verification.state()
            finally:
                tree = await services.tool_env.end_turn(has_changed=bool(state.changed))
                turn.keep_partial_reply()
                journal.close_interrupted_calls()
                journal.record(state.closing_entry(status, reason, tree))
                services.verification.on_late_checks = partial(_seal_late_checks, services)
                journal.ledger.sync()
        except QuireError as error:
            status, reason = "failed", str(error)
        outcome = Outcome(
            status,
            turn.answer,
            turn.budget.usage,
            turn.budget.requests,
            reason,
            state.changed,
            state.verification,
        )
        if warning := turn.finish.verdict(state, turn.answer):
            journal.emit(Notice("warning", warning, "verdict"))
        if services.receipt_writer and self._run_id:
            await services.receipt_writer.seal(self._run_id)
            outcome = replace(outcome, run_id=self._run_id)
        journal.emit(TurnEnded(outcome))
        return outcome


async def _seal_late_checks(services: SessionServices, checks: Sequence[Checked]) -> None:
    from quire.agent.late_checks import seal_late_checks

    await seal_late_checks(services, checks)
