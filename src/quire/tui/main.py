"""The terminal's entry point: it draws the composer, loads the rest, and cleans up at the end."""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.core.errors import QuireError
from quire.core.screen import StyledText
from quire.settings.paths import Paths
from quire.settings.project_root import find_project_root
from quire.tui.composer import editing_keys
from quire.tui.terminal import Terminal

if TYPE_CHECKING:
    from quire.tui.screen import TerminalScreen

_SIGNALS = (signal.SIGHUP, signal.SIGTERM)


class TerminalApp:
    """One run of the terminal. `first_line` is submitted once the session is open.

    If `resume` is None, no session is opened, and the run only sets up a target.
    """

    def __init__(
        self, start: Path, options: Mapping[str, Any], resume: str | bool | None, first_line: str
    ) -> None:
        paths = Paths.from_environment()
        self._start_folder = start
        self._root = find_project_root(paths.state, start)
        self._options = options
        self._resume = resume
        self._early_lines = [first_line] if first_line else []
        self._terminal = Terminal(paths.history_of(self._root))
        self._screen: TerminalScreen | None = None
        self._status = 0

    async def run(self) -> int:
        """Run until the user leaves, and return the exit status. Errors wait for the clean-up."""
        terminal = self._terminal
        loop = asyncio.get_running_loop()
        terminal.bindings = bindings = editing_keys(terminal.composer, self._hold_line)
        # Enter arrives as this key if it was typed before the terminal was in raw mode.
        bindings.add("c-j")(lambda _: self._hold_line())
        for key in ("c-c", "c-d"):
            bindings.add(key)(lambda _: self._exit())
        for number in _SIGNALS:
            loop.add_signal_handler(number, self._exit, 128 + number)
        loop.set_exception_handler(lambda _, about: self._fail(about.get("exception")))
        terminal.leave_top_row()
        try:
            await terminal.app.run_async(pre_run=self._start, set_exception_handler=False)
        except EOFError:  # the terminal has gone
            self._status = 128 + signal.SIGHUP
        finally:
            if self._screen:
                await self._screen.aclose()
            with suppress(OSError):
                terminal.scrollback.finish()
        return self._status

    def _start(self) -> None:
        self._terminal.spawn(self._open())

    async def _open(self) -> None:
        await asyncio.sleep(0.02)  # the first frame goes first
        screen_type = await asyncio.to_thread(_load)
        self._screen = screen = screen_type(self._terminal, self._start_folder, self._options)
        self._terminal.spawn(screen.keep_drawing())
        early_keys = self._terminal.bindings
        self._terminal.bindings = screen.dialogs.bindings(early_keys, screen.controls.cancel_work)
        try:
            if self._resume is None:
                return self._exit(0 if await _configure(screen, self._root) else 1)
            await self._open_chat(screen, self._resume)
        except (QuireError, OSError) as error:
            return self._fail(error)
        for line in self._early_lines:
            screen.controls.submit(line, follow_up=True)
        return self._terminal.composer.refresh()

    async def _open_chat(self, screen: "TerminalScreen", resume: str | bool) -> None:
        from quire.models.route import NoTargetError

        try:
            await screen.chat.open(resume)
        except NoTargetError:
            screen.show(StyledText("Welcome to Quire. It needs a model to work with.", "strong"))
            if not await _run_wizard(screen, self._root):
                raise
            await screen.chat.open(resume)

    def _hold_line(self) -> None:
        """Keep a line that was sent before the session is open."""
        if line := self._terminal.composer.message:
            self._early_lines.append(line)
            self._terminal.composer.clear()

    def _exit(self, status: int = 0) -> None:
        self._status = status
        self._terminal.close()

    def _fail(self, error: BaseException | None) -> None:
        if error:
            self._terminal.close(error)


async def _configure(screen: "TerminalScreen", root: Path) -> bool:
    """Set up a target and offer to check it. Return whether one was set up."""
    from quire.admin.wizard import offer_check
    from quire.models.route import ModelChoice, choose_target
    from quire.settings.layers import load_configuration

    if not (chosen := await _run_wizard(screen, root)):
        return False
    name, model = chosen
    settings = load_configuration(Paths.from_environment(), root).settings
    await offer_check(screen, choose_target(settings, ModelChoice(name)), model)
    return True


async def _run_wizard(screen: "TerminalScreen", root: Path) -> tuple[str, str] | None:
    from quire.admin.wizard import set_up_target
    from quire.settings.layers import load_configuration

    paths = Paths.from_environment()
    return await set_up_target(screen, paths, load_configuration(paths, root).settings.targets)


def _load() -> "type[TerminalScreen]":
    """Import all that a session and its commands need. It runs in a thread, so keys still work."""
    from quire.chat.registry import commands
    from quire.tui.screen import TerminalScreen

    commands()
    return TerminalScreen
