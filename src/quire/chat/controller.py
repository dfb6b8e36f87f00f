"""The chat controller, which routes each line of input to a command, the shell or the agent."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quire.agent.attachments import attachment_blocks
from quire.agent.journal import Journal
from quire.agent.services import SessionServices
from quire.agent.session import Session
from quire.chat.input_syntax import find_mentions, is_shell_line, run_shell_line, unescape
from quire.core.commands import Cancel, Steer
from quire.core.errors import QuireError, UsageError, error_sentence
from quire.core.events import Listener, Outcome
from quire.core.records import Record
from quire.core.screen import PickerRow, Screen, StyledText, Table, Tone, View
from quire.core.text import did_you_mean
from quire.dispatch.lazy import LazyDispatcher
from quire.extensions.skills_plugin import SkillsPlugin
from quire.session.opening import open_session
from quire.settings.paths import Paths
from quire.settings.project_root import find_project_root
from quire.settings.schema import Settings

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher
    from quire.extensions.templates import Template

_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)
_ADDRESSED = re.compile(r"@([\w-]+)(?:\s|\Z)")


class ChatCommand(Record, frozen=True):
    """A command as the controller runs it. Unless it is `anytime`, it waits for the turn's end."""

    name: str
    action: Callable[["ChatController", str], Awaitable[None]]
    anytime: bool
    gives_way: bool
    """A prompt template of the same name runs in its place."""


class QueuedLine(NamedTuple):
    """A line of input that waits to be run, and the work that it stands for."""

    line: str
    work: Callable[[], Awaitable[object]]


class ChatController:
    """The open session of a front end, and the queue of lines to run in it, one at a time."""

    def __init__(
        self,
        start: Path,
        session_options: Mapping[str, Any],
        commands: Mapping[str, ChatCommand],
        screen: Screen,
        on_event: Listener,
        *,
        wakes: bool = False,
    ) -> None:
        """Make a controller. With `wakes`, the end of a job starts a turn if nothing else runs."""
        self.start = start
        """The folder that the user started in, to which the paths that they type are relative."""
        self.root = find_project_root(Paths.from_environment().state, start)
        self.screen = screen
        self.session: Session
        self.is_open = False
        self.queued: deque[QueuedLine] = deque()
        self.state: dict[str, Any] = {}
        """Values that commands keep between uses."""
        self.after_turn: Callable[[ChatController, Outcome], Awaitable[None]] | None = None
        self.after_switch: Callable[[ChatController], Awaitable[None]] | None = None
        self._options = dict(session_options)
        self._commands = commands
        self._on_event = on_event
        self._exit_stack = AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._working: asyncio.Task[None] | None = None
        self._in_turn = False
        self._wakes = wakes
        self._is_quiet = False
        """No job starts a turn until the user has started one, as after they cancelled the last."""

    @property
    def is_busy(self) -> bool:
        return self._working is not None

    @property
    def services(self) -> SessionServices:
        return self.session.services

    @property
    def journal(self) -> Journal:
        return self.services.journal

    @property
    def settings(self) -> Settings:
        return self.services.settings

    @property
    def skills(self) -> SkillsPlugin:
        return self.services.plugin(SkillsPlugin)

    @property
    def dispatcher(self) -> "Dispatcher":
        return self.services.plugin(LazyDispatcher)()

    @property
    def templates(self) -> "dict[str, Template]":
        return self.skills.templates if self.is_open else {}

    def notify(self, text: str, tone: Tone = "quiet") -> None:
        self.screen.show(StyledText(text, tone))

    def show_tables(self, *tables: Table, empty: str) -> None:
        """Show the tables that have rows, or the text `empty` if none has."""
        filled: list[View] = [table for table in tables if table.rows]
        self.screen.show(*filled or [StyledText(empty, "quiet")])

    async def confirm(self, question: str) -> bool | None:
        """Ask for a yes or a no. Return None if the user gives neither."""
        return await self.screen.pick(question, [PickerRow(False, "No"), PickerRow(True, "Yes")])

    async def open(self, resume: str | bool = False) -> None:
        """Switch to a new or resumed session, with the same model. If that fails, stay in this."""
        options = self._options | (self._model_options() if self.is_open else {})
        old = self._exit_stack
        new = AsyncExitStack()
        opening = open_session(
            self.start, resume=resume, attended=True, on_event=self._on_event, **options
        )
        self.session = await new.enter_async_context(opening)
        self.root = self.session.project
        self._exit_stack = new
        self.is_open = True
        self._options = options | {"target": self.session.model.target}
        await old.aclose()
        await self.services.tool_env.sandbox.choose_backend()
        await self.announce_switch()
        self._is_quiet = False
        self.services.inbox.on_waking_news = self._start_next
        self._start_next()

    async def announce_switch(self) -> None:
        """Tell the screen and the commands that another session or branch is open."""
        self.screen.redraw_conversation()
        if self.after_switch:
            await self.after_switch(self)

    async def aclose(self) -> None:
        self._is_quiet = True
        self.queued.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._exit_stack.aclose()

    def submit(self, line: str, *, follow_up: bool = False) -> None:
        """Act on a line now, or steer the turn with it, or queue it until the turn has ended."""
        command, argument = self.parse(line)
        if command and command.anytime:
            self._start(partial(command.action, self, argument))
        elif command:
            self.enqueue(line, partial(command.action, self, argument))
        elif is_shell_line(line):
            self.enqueue(line, lambda: run_shell_line(self.session, self.screen, line))
        elif not follow_up and self._can_steer(line):
            self.session.send(Steer(unescape(line)))
        else:
            self.enqueue(line, partial(self.run_turn, unescape(line)))

    async def wait_until_idle(self) -> None:
        """Wait until every line that was sent has been worked on."""
        try:
            while self._working:
                await asyncio.wait([self._working])
        finally:
            self.cancel()

    def enqueue(self, line: str, work: Callable[[], Awaitable[object]]) -> None:
        """Queue work, to be done after all that came before it."""
        self.queued.append(QueuedLine(line, work))
        self._start_next()

    def parse(self, line: str) -> tuple[ChatCommand | None, str]:
        """Return a line's command, if any, and its argument. An unknown command is an error."""
        if (found := _ADDRESSED.match(line)) and self._is_agent(found[1]):
            return self._commands["run"], line[1:]
        if not (found := _COMMAND.fullmatch(line)):
            return None, ""
        command = self._commands.get(found[1].lower())
        if command and not (command.gives_way and command.name in self.templates):
            return command, found[2] or ""
        if found[1].lower() in (templates := self.templates):
            run = ChatController.run_template
            return ChatCommand(found[1], run, anytime=False, gives_way=False), line
        advice = did_you_mean(found[1], [*self._commands, *templates])
        advice = advice.replace("mean `", "mean `/")
        raise UsageError(
            f"There is no command /{found[1]}. {advice} To send it as text, put \\ first."
        )

    def cancel(self) -> list[str]:
        """Stop what is running, and return the lines that were waiting for it."""
        waiting = self.withdraw()
        if self._in_turn:
            self._is_quiet = True
            self.session.send(Cancel())
        elif self._working:
            self._working.cancel()
        return waiting

    def withdraw(self) -> list[str]:
        """Remove and return the lines that the model has not had yet."""
        waiting = [*self.services.inbox.withdraw_steering(), *(each.line for each in self.queued)]
        self.queued.clear()
        return waiting

    async def run_template(self, line: str) -> None:
        """Run a turn with the prompt that a template or a skill makes of a line."""
        await self.run_turn(self.skills.expand(line) or line)

    async def run_turn(self, text: str, *, attaches: bool = True) -> None:
        """Run a turn, and attach the files that the text mentions."""
        named = find_mentions(text, self.start) if attaches else []
        files = [path for path in named if self._can_attach(path)]
        self._is_quiet = False
        await self._see_through(self.session.run(text, files))

    async def _wake(self) -> None:
        if news := self.services.inbox.take_waking_news():
            await self._see_through(self.session.answer_note(news))

    async def _see_through(self, turn: Awaitable[Outcome]) -> None:
        self._in_turn = True
        try:
            outcome = await turn
        finally:
            self._in_turn = False
        # Steering that came too late for this turn is the next one's prompt.
        for late in reversed(self.services.inbox.withdraw_steering()):
            self.queued.appendleft(QueuedLine(late, partial(self.run_turn, late)))
        if self.after_turn and not self.queued:
            await self.after_turn(self, outcome)

    def _is_agent(self, name: str) -> bool:
        """Tell whether `@name` means an agent. A file or folder of that name comes first."""
        if not self.is_open or os.path.lexists(self.start / name):
            return False
        return any(each.id == name.lower() for each in self.dispatcher.recipes().all)

    def _can_steer(self, line: str) -> bool:
        """Tell whether a line may steer the turn. One sent after a queued command waits for it."""
        follows_command = any(each.line.startswith("/") for each in self.queued)
        return self._in_turn and not follows_command and not find_mentions(line, self.start)

    def _model_options(self) -> dict[str, Any]:
        """Return the options that keep the model as the user has chosen it."""
        target, model = self.services.config.route
        thinking = self.settings.orchestrator.thinking_level
        key = {} if target == self._options.get("target", target) else {"api_key": None}
        return {"target": target, "model": model, "thinking": thinking, **key}

    def _can_attach(self, path: Path) -> bool:
        try:
            blobs = self.services.paths.blobs
            attachment_blocks([path], self.root, self.start, blobs, self.session.model)
        except UsageError as error:
            self.notify(str(error), "warning")
            return False
        return True

    def _start_next(self) -> None:
        if not self._working and (self.queued or self._should_wake):
            self._working = self._start(self.queued.popleft().work if self.queued else self._wake)
            self._working.add_done_callback(self._on_work_done)

    @property
    def _should_wake(self) -> bool:
        """Whether a job's end waits for a turn, and no command has a dialog open."""
        is_free = self._wakes and not (self._is_quiet or self._tasks)
        return is_free and self.is_open and self.services.inbox.has_waking_news

    def _on_work_done(self, _: asyncio.Task[None]) -> None:
        self._working = None
        self._start_next()

    def _start(self, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Start work as a task whose expected failures are shown."""

        async def run_and_report() -> None:
            try:
                await work()
            except (QuireError, OSError) as error:
                self.notify(error_sentence(error), "bad")

        task = asyncio.create_task(run_and_report())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.result()  # a bug goes to the loop's handler
        self._start_next()
