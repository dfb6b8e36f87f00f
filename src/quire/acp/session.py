"""A session that an editor has open."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from acp import schema

from quire.acp.editor import EditorConnection, PermissionOptions
from quire.acp.translation import UpdateTranslator, call_content, parse_prompt, plan_update
from quire.agent.prompt import AUTONOMY_NEWS
from quire.chat.controller import ChatController
from quire.chat.input_syntax import unescape
from quire.chat.ledger_events import events_from_ledger
from quire.chat.registry import commands
from quire.core import events
from quire.core.commands import Answer, Respond
from quire.core.effects import Autonomy
from quire.core.errors import QuireError, UsageError
from quire.core.screen import PickerRow, StyledText
from quire.core.text import did_you_mean, format_list
from quire.ledger.entries import BoardSet

_TERMINAL_ONLY = frozenset(
    {"help", "quit", "new", "resume", "tree", "fork", "plan", "background", "settings", "targets"}
    | {"clear", "copy"}
)


class AcpSession:
    """One conversation: it runs the editor's prompts, and sends updates and questions back."""

    def __init__(self, start: Path, options: Mapping[str, Any], editor: EditorConnection) -> None:
        self.editor = editor
        self.chat = ChatController(start, options, commands(), editor, self._on_event)
        self._translator = UpdateTranslator(
            self.chat.root, lambda: self.chat.services.callable_tools
        )
        self._board = BoardSet()
        self._requests: set[asyncio.Task[None]] = set()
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
            if name not in _TERMINAL_ONLY
        ]
        self.editor.update(schema.AvailableCommandsUpdate(available_commands=offered))

    def replay(self) -> None:
        """Send the stored conversation to the editor."""
        stored = events_from_ledger(self.chat.journal.ledger.branch())
        for event in stored:
            self.editor.update(*self._translator.translate_stored(event))
        self._show_plan()

    async def set_mode(self, level: Any) -> None:
        """Set the autonomy. During a turn the gate follows at once, and the rest at its end."""
        if level not in get_args(Autonomy):
            raise UsageError(f"There is no mode `{level}`. {did_you_mean(level, AUTONOMY_NEWS)}")
        if not self._working:
            return await self.chat.session.configure({"autonomy": level})
        self._next_mode = level
        return self.chat.session.services.impose_autonomy(level)

    async def prompt(self, blocks: Sequence[Any]) -> schema.StopReason:
        if self._working:
            raise UsageError("A prompt is running. Wait for it, or cancel it.")
        self._outcome = None
        self._working = asyncio.create_task(self._run_prompt(blocks))
        working = self._working
        try:
            await asyncio.wait([working])
        finally:
            await self.cancel()
            self._working = None
        if level := self._next_mode:
            self._next_mode = None
            await self.set_mode(level)
        await self.editor.flush()
        if working.cancelled():
            return "cancelled"
        working.result()
        return self._stop_reason()

    async def cancel(self) -> None:
        if running := [*self._requests, *filter(None, [self._working])]:
            for task in (task for task in running if not task.cancelling()):
                task.cancel()
            await asyncio.wait(running)

    async def aclose(self) -> None:
        await self.cancel()
        await self.chat.aclose()
        self.editor.close()

    async def _run_prompt(self, blocks: Sequence[Any]) -> None:
        text, files = parse_prompt(blocks, self.chat.root)
        command, argument = self.chat.parse(text)
        if command and command.name in _TERMINAL_ONLY:
            raise UsageError(f"/{command.name} works only in the terminal.")
        if command and command.action is not ChatController.run_template:
            await command.action(self.chat, argument)
            return await self.chat.wait_until_idle()
        expanded = self.chat.skills.expand(text) if command else None
        await self.chat.session.run(expanded or unescape(text), files)
        return None

    def _stop_reason(self) -> schema.StopReason:
        if not (outcome := self._outcome) or outcome.status == "completed":
            return "end_turn"
        if outcome.status == "failed":
            raise QuireError(outcome.reason)
        return "cancelled" if outcome.status == "cancelled" else "max_turn_requests"

    def _on_event(self, event: events.Event) -> None:
        self.editor.update(*self._translator.translate(event))
        match event:
            case events.ApprovalRequested():
                self._start_request(self._approve(event))
            case events.QuestionsAsked():
                self._start_request(self._respond(event))
            case events.ToolEnded():
                self._show_plan()
            case events.WorkerChanged(run=run) if (
                run.settlement and run.commission.started_by == "user"
            ):
                from quire.dispatch.reports import run_report

                self.editor.show(StyledText(run_report(run)))
            case events.TurnEnded(outcome=outcome):
                self._outcome = outcome
                used = self.chat.journal.view.tokens
                size = self.chat.session.model.window
                self.editor.update(schema.UsageUpdate(used=used, size=size))
                if outcome.status == "stopped":
                    self.editor.show(StyledText(f"Stopped: {outcome.reason}."))

    def _show_plan(self) -> None:
        if (board := self.chat.journal.view.board) != self._board:
            self._board = board
            self.editor.update(plan_update(board))

    def _start_request(self, request: Coroutine[None, None, None]) -> None:
        self._requests.add(task := asyncio.create_task(request))
        task.add_done_callback(self._requests.discard)

    async def _approve(self, request: events.ApprovalRequested) -> None:
        lasting = f"For this session, {format_list(list(map(str, request.grants)), 3)}"
        options: PermissionOptions = {
            "allow-once": ("Allow", "allow_once"),
            **({"allow-session": (lasting, "allow_always")} if request.grants else {}),
            "reject-once": ("Refuse", "reject_once"),
        }
        why = call_content(f"Asked by {request.asked_by}: {request.reason}")
        changes = self._translator.diff_contents(request.call, request.diff)
        if request.diff and not changes:  # the diff covers several files
            changes = [call_content(request.diff)]
        content = {"content": [*changes, why]}
        call = self._translator.describe_call(request.call) | content
        chosen = await self.editor.ask_permission(call, options)
        answer = Answer(request.id, chosen in ("allow-once", "allow-session"))
        if chosen == "allow-session":
            answer = Answer(request.id, True, scope="session")
        self.chat.session.send(answer if chosen else Answer(request.id, False, "Nobody answered."))

    async def _respond(self, asked: events.QuestionsAsked) -> None:
        answers = []
        for each in asked.questions:
            choices = [PickerRow(option.label, option.label) for option in each.options]
            if (answer := await self.editor.ask_choice(each.question, choices)) is None:
                return self.chat.session.send(Respond(asked.id))
            answers.append(answer)
        return self.chat.session.send(Respond(asked.id, tuple(answers)))
