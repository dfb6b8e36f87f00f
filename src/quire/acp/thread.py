"""One of an editor's conversations."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from acp import schema

from quire.acp.editor import EditorConnection, Options
from quire.acp.prompts import prompt_in
from quire.acp.updates import UpdateTranslator, plan_of, shown
from quire.agent.prompt import AUTONOMY_NEWS
from quire.chat.controller import ChatController
from quire.chat.ledger_events import events_from_ledger
from quire.chat.registry import commands
from quire.chat.shell_escape import unescaped
from quire.core import events
from quire.core.commands import Answer, Respond
from quire.core.effects import Autonomy
from quire.core.errors import QuireError, UsageError
from quire.core.screen import PickerRow, StyledText
from quire.core.text import did_you_mean, listed
from quire.ledger.entries import AutonomySet, BoardSet

_TERMINALS_OWN = frozenset(
    {"help", "quit", "new", "resume", "tree", "fork", "plan", "background", "settings", "targets"}
)


class AcpSession:
    def __init__(self, root: Path, options: Mapping[str, Any], editor: EditorConnection) -> None:
        self.editor, self.chat = (
            editor,
            ChatController(root, options, commands(), editor, self._hear),
        )
        self._updates, self._board = (
            UpdateTranslator(root, lambda: self.chat.services.callable_tools),
            BoardSet(),
        )
        self._asking: set[asyncio.Task[None]] = set()
        self._working: asyncio.Task[None] | None = None
        self._outcome: events.Outcome | None = None
        self._next_mode: str | None = None

    @property
    def modes(self) -> schema.SessionModeState:
        return schema.SessionModeState(
            current_mode_id=self.chat.session.autonomy,
            available_modes=[
                schema.SessionMode(id=level, name=level, description=news.partition(": ")[2])
                for level, news in AUTONOMY_NEWS.items()
            ],
        )

    def offer_commands(self) -> None:
        own = {c.name: (c.summary, c.usage.partition(" ")[2]) for c in commands().values()}
        every = {t.name: (t.description, t.hint) for t in self.chat.templates.values()} | own
        offered = [
            schema.AvailableCommand.model_validate(
                {"name": name, "description": about, "input": {"hint": hint} if hint else None}
            )
            for name, (about, hint) in every.items()
            if name not in _TERMINALS_OWN
        ]
        self.editor.update(schema.AvailableCommandsUpdate(available_commands=offered))

    def recount(self) -> None:
        stored = events_from_ledger(self.chat.journal.ledger.branch())
        self.editor.update(*(update for event in stored for update in self._updates.stored(event)))
        self._show_plan()

    async def set_mode(self, level: Any) -> None:
        """In a turn, the gate goes by it at once, and the rest of the session afterwards."""
        if level not in get_args(Autonomy):
            raise UsageError(f"There is no mode `{level}`. {did_you_mean(level, AUTONOMY_NEWS)}")
        if not self._working:
            return await self.chat.session.configure({"autonomy": level})
        self._next_mode = level
        self.chat.journal.record(AutonomySet(level))
        return self.chat.session.tell(AUTONOMY_NEWS[level])

    async def prompt(self, blocks: Sequence[Any]) -> schema.StopReason:
        if self._working:
            raise UsageError("A prompt is running. Wait for it, or cancel it.")
        self._outcome, self._working = None, asyncio.create_task(self._work(blocks))
        working = self._working
        try:
            await asyncio.wait([working])
        finally:
            await self.cancel()
            self._working = None
        if level := self._next_mode:
            self._next_mode = None
            await self.set_mode(level)
        await self.editor.caught_up()
        if working.cancelled():
            return "cancelled"
        working.result()
        return self._stop_reason()

    async def cancel(self) -> None:
        if running := [*self._asking, *filter(None, [self._working])]:
            for task in (task for task in running if not task.cancelling()):
                task.cancel()
            await asyncio.wait(running)

    async def aclose(self) -> None:
        await self.cancel()
        await self.chat.aclose()
        self.editor.close()

    async def _work(self, blocks: Sequence[Any]) -> None:
        text, files = prompt_in(blocks, self.chat.root)
        command, argument = self.chat.parsed(text)
        if command and command.name in _TERMINALS_OWN:
            raise UsageError(f"/{command.name} works only in the terminal.")
        if command and command.action is not ChatController.invoke:
            await command.action(self.chat, argument)
            return await self.chat.idle()
        expanded = self.chat.skills.expanded(text) if command else None
        await self.chat.session.run(expanded or unescaped(text), files)
        return None

    def _stop_reason(self) -> schema.StopReason:
        if not (outcome := self._outcome) or outcome.status == "completed":
            return "end_turn"
        if outcome.status == "failed":
            raise QuireError(outcome.reason)
        return "cancelled" if outcome.status == "cancelled" else "max_turn_requests"

    def _hear(self, event: events.Event) -> None:
        self.editor.update(*self._updates.live(event))
        match event:
            case events.ApprovalRequested():
                self._start(self._approve(event))
            case events.QuestionsAsked():
                self._start(self._respond(event))
            case events.ToolEnded():
                self._show_plan()
            case events.WorkerChanged(run=run) if (
                run.settlement and run.commission.origin == "user"
            ):
                from quire.dispatch.reports import run_report

                self.editor.show(StyledText(run_report(run)))
            case events.TurnEnded(outcome=outcome):
                self._outcome = outcome
                used, size = self.chat.journal.view.tokens, self.chat.session.model.window
                self.editor.update(schema.UsageUpdate(used=used, size=size))
                if outcome.status == "stopped":
                    self.editor.show(StyledText(f"Stopped: {outcome.reason}."))

    def _show_plan(self) -> None:
        if (board := self.chat.journal.view.board) != self._board:
            self._board = board
            self.editor.update(plan_of(board))

    def _start(self, asking: Coroutine[None, None, None]) -> None:
        self._asking.add(task := asyncio.create_task(asking))
        task.add_done_callback(self._asking.discard)

    async def _approve(self, request: events.ApprovalRequested) -> None:
        lasting = f"For this session, {listed(list(map(str, request.grants)), 3)}"
        options: Options = {
            "allow-once": ("Allow", "allow_once"),
            **({"allow-session": (lasting, "allow_always")} if request.grants else {}),
            "reject-once": ("Refuse", "reject_once"),
        }
        why = shown(f"Asked by {request.asked_by}: {request.reason}")
        changes = self._updates.changes(request.call, request.diff)
        if request.diff and not changes:  # it is of several files
            changes = [shown(request.diff)]
        content = {"content": [*changes, why]}
        chosen = await self.editor.permission(self._updates.about(request.call) | content, options)
        answer = Answer(request.id, chosen in ("allow-once", "allow-session"))
        if chosen == "allow-session":
            answer = Answer(request.id, True, scope="session")
        self.chat.session.send(answer if chosen else Answer(request.id, False, "Nobody answered."))

    async def _respond(self, asked: events.QuestionsAsked) -> None:
        answers = []
        for each in asked.questions:
            choices = [PickerRow(option.label, option.label) for option in each.options]
            if (answer := await self.editor.answer(each.question, choices)) is None:
                return self.chat.session.send(Respond(asked.id))
            answers.append(answer)
        return self.chat.session.send(Respond(asked.id, tuple(answers)))
