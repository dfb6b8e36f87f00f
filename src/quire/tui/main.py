"""Starting the terminal, and leaving it as it was found."""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quire.core.errors import QuireError
from quire.core.screen import StyledText
from quire.settings.paths import Paths
from quire.tui.composer import editing_keys
from quire.tui.terminal import Terminal

if TYPE_CHECKING:
    from quire.tui.front import TerminalScreen

_SIGNALS = (signal.SIGHUP, signal.SIGTERM)


class TerminalApp:
    """One run of the terminal. `first` is a line to act on once the session is open.

    With None for `resume`, no session is opened: the visit is only to set up a target.
    """

    def __init__(
        self, root: Path, options: Mapping[str, Any], resume: str | bool | None, first: str
    ) -> None:
        self._root, self._options, self._resume = root, options, resume
        self._early = [first] if first else []
        self._terminal = Terminal(Paths.from_environment().history_of(root))
        self._front: TerminalScreen | None = None
        self._status = 0

    async def run(self) -> int:
        """Return the exit status. An error is raised only after the terminal is restored."""
        terminal, loop = self._terminal, asyncio.get_running_loop()
        terminal.bindings = bindings = editing_keys(terminal.composer, self._hold)
        bindings.add("c-j")(lambda _: self._hold())  # Enter, typed before the terminal was ours
        for key in ("c-c", "c-d"):
            bindings.add(key)(lambda _: self._leave())
        for number in _SIGNALS:
            loop.add_signal_handler(number, self._leave, 128 + number)
        loop.set_exception_handler(lambda _, about: self._fail(about.get("exception")))
        terminal.leave_top_row()

        def start() -> None:
            terminal.spawn(self._open())

        try:
            await terminal.app.run_async(pre_run=start, set_exception_handler=False)
        except EOFError:  # the terminal has gone
            self._status = 128 + signal.SIGHUP
        finally:
            if self._front:
                await self._front.aclose()
            with suppress(OSError):
                terminal.scrollback.finish()
        return self._status

    async def _open(self) -> None:
        await asyncio.sleep(0.02)  # the first frame goes first
        screen_type = await asyncio.to_thread(_load)
        self._front = front = screen_type(self._terminal, self._root, self._options)
        self._terminal.spawn(front.keep_drawing())
        early_keys = self._terminal.bindings
        self._terminal.bindings = front.dialogs.bindings(early_keys, front.controls.cancel_work)
        try:
            if self._resume is None:
                return self._leave(0 if await _configure(front, self._root) else 1)
            await self._open_chat(front, self._resume)
        except (QuireError, OSError) as error:
            return self._fail(error)
        for line in self._early:
            front.controls.submit(line, follow_up=True)
        return self._terminal.composer.refresh()

    async def _open_chat(self, front: "TerminalScreen", resume: str | bool) -> None:
        from quire.models.route import NoTargetError

        try:
            await front.chat.open(resume)
        except NoTargetError:
            front.show(StyledText("Welcome to Quire. It needs a model to work with.", "strong"))
            if not await _set_up(front, self._root):
                raise
            await front.chat.open(resume)

    def _hold(self) -> None:
        if line := self._terminal.composer.message:
            self._early.append(line)
            self._terminal.composer.clear()

    def _leave(self, status: int = 0) -> None:
        self._status = status
        self._terminal.close()

    def _fail(self, error: BaseException | None) -> None:
        if error:
            self._terminal.close(error)


async def _configure(front: "TerminalScreen", root: Path) -> bool:
    from quire.admin.wizard import offer_check
    from quire.models.route import ModelChoice, choose_target
    from quire.settings.layers import load_configuration

    if not (chosen := await _set_up(front, root)):
        return False
    name, model = chosen
    settings = load_configuration(Paths.from_environment(), root).settings
    await offer_check(front, choose_target(settings, ModelChoice(name)), model)
    return True


async def _set_up(front: "TerminalScreen", root: Path) -> tuple[str, str] | None:
    from quire.admin.wizard import set_up_target
    from quire.settings.layers import load_configuration

    paths = Paths.from_environment()
    return await set_up_target(front, paths, load_configuration(paths, root).settings.targets)


def _load() -> "type[TerminalScreen]":
    """Import all that a session and its commands need, while the keys are already answered."""
    from quire.chat.registry import commands
    from quire.tui.front import TerminalScreen

    commands()
    return TerminalScreen
