"""What each key does."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyPressEvent,
    merge_key_bindings,
)

from quire.chat.registry import commands
from quire.chat.shell_escape import is_shell_line
from quire.core.errors import UsageError
from quire.core.screen import PickerRow
from quire.core.text import listed
from quire.tui.completion import Completer
from quire.tui.composer import editing_keys
from quire.tui.keys import Action, Keymap
from quire.tui.unfolding import Expander

if TYPE_CHECKING:
    from quire.tui.front import TerminalScreen

_AGAIN = "Press it again to leave."
_AGAIN_SECONDS = 2


class Controls:
    def __init__(self, front: "TerminalScreen") -> None:
        self._front, self._chat, self._terminal = front, front.chat, front.terminal
        self._composer = front.terminal.composer
        self._unfolder = Expander(
            front.transcript, lambda: self._chat.session.services.journal.ledger
        )
        self.completer = Completer(front.chat, self._composer.refresh)
        self.keymap = Keymap(self._actions(), {})
        self._wishes: Mapping[str, str | list[str]] | None = None
        self._keys_since_leader = 2
        self._terminal.app.key_processor.after_key_press += lambda _: self._count_key()

    def rebind(self) -> None:
        """Bind the keys as the settings now say."""
        if (wishes := self._chat.session.services.settings.keybindings) == self._wishes:
            return
        self._wishes, self.keymap = wishes, Keymap(self._actions(), wishes)
        for warning in self.keymap.warnings:
            self._front.transcript.notice("warning", warning)
        in_dialog = Condition(lambda: self._terminal.dialog is not None)
        usual = [
            editing_keys(self._composer, self._send),
            self.keymap.bindings(Condition(lambda: self._keys_since_leader == 1)),
        ]
        self._composer.suggest = self.completer
        self._terminal.bindings = merge_key_bindings(
            [
                ConditionalKeyBindings(merge_key_bindings(usual), ~in_dialog),
                ConditionalKeyBindings(self._front.dialogs.bindings(), in_dialog),
            ]
        )

    def submit(self, line: str, *, follow_up: bool = False) -> bool:
        try:
            self._chat.submit(line, follow_up=follow_up)
        except UsageError as error:
            self._front.transcript.notice("error", str(error))
            return False
        return True

    def give_back(self, lines: list[str]) -> None:
        """Return waiting messages to the composer. Joined with them, a command would run them."""
        others = [line for line in lines if is_shell_line(line) or line.startswith("/")]
        self._composer.put_before([line for line in lines if line not in others])
        if others:
            self._front.transcript.notice("info", f"Not run: {listed(others, 5)}")

    def _actions(self) -> Iterator[Action]:
        composer, unfolder, front = self._composer, self._unfolder, self._front
        is_empty = Condition(lambda: not composer.buffer.text)
        table: list[tuple[str, str, str, Callable[[], object]]] = [
            (
                "message.followUp",
                "alt+enter",
                "Send once this turn has ended",
                lambda: self._send(True),
            ),
            ("message.interrupt", "alt+i", "Cancel the turn, and send", self._interrupt),
            (
                "message.dequeue",
                "alt+up",
                "Take back what is waiting",
                lambda: self.give_back(self._chat.withdraw()),
            ),
            ("cancel", "esc", "Cancel the turn", self._escape),
            ("clear", "ctrl+c", "Cancel, clear, or leave", self._clear),
            (
                "editor.newline",
                "ctrl+j",
                "New line; so do Shift+Enter and \\ Enter",
                lambda: composer.buffer.insert_text("\n"),
            ),
            ("editor.external", "alt+g", "Write in $EDITOR", self._edit),
            ("history.previous", "ctrl+p", "Earlier message", lambda: composer.browse(True)),
            ("history.next", "ctrl+n", "Later message", lambda: composer.browse(False)),
            (
                "history.search",
                "ctrl+r",
                "Search your messages",
                lambda: front.spawn(self._search()),
            ),
            ("tool.expand", "alt+o", "Unfold the last tool call", unfolder.last_call),
            ("tool.expandAll", "ctrl+alt+o", "Unfold calls from here on", unfolder.every_call),
            (
                "tool.pick",
                "ctrl+o",
                "Pick any call to unfold",
                lambda: front.spawn(unfolder.pick_call(front.dialogs)),
            ),
            ("tool.liveOutput", "alt+p", "Show or hide live output", self._toggle_output),
            ("thinking.expand", "alt+r", "Unfold the last reasoning", unfolder.last_thought),
            (
                "thinking.expandAll",
                "ctrl+alt+r",
                "Unfold reasoning from here on",
                unfolder.every_thought,
            ),
            ("screen.clear", "ctrl+l", "Clear the screen", self._terminal.clear),
            ("leader", "ctrl+g", "Stands in for Alt before the next key", self._lead),
            ("suspend", "ctrl+z", "Suspend Quire", self._terminal.app.suspend_to_background),
        ]
        yield from (Action(name, keys, does, _plain(act)) for name, keys, does, act in table)
        yield Action("exit", "ctrl+d", "Leave, if nothing is typed", _plain(front.leave), is_empty)
        for command in commands().values():
            for key in command.keys:
                line = f"/{command.name} {key.argument}".strip()
                yield Action(key.id, key.default, key.does, _plain(partial(self.submit, line)))

    def _send(self, follow_up: bool = False) -> None:
        if self._composer.is_ready() and self.submit(self._composer.message, follow_up=follow_up):
            self._composer.clear()

    def _interrupt(self) -> None:
        """A command is not something to put in place of the turn's work, so it only waits."""
        message = self._composer.message
        if message and not (message.startswith("/") or is_shell_line(message)):
            self.give_back(self._chat.cancel())
        self._send(follow_up=True)

    def _edit(self) -> None:
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        with suppress(ValueError, IndexError):
            if shutil.which(shlex.split(editor)[0]):
                self._composer.buffer.open_in_editor()
                return
        self._front.transcript.notice("error", f"Cannot run the editor `{editor}`. Set $EDITOR.")

    def _escape(self) -> None:
        if self._composer.suggestions:
            self._composer.suggestions = ()
        elif self._chat.is_busy:
            self.give_back(self._chat.cancel())

    def _clear(self) -> None:
        front = self._front
        if self._chat.is_busy:
            self.give_back(self._chat.cancel())
        elif self._composer.buffer.text:
            self._composer.clear()
        elif front.hint == _AGAIN:
            front.leave()
        else:
            front.hint = _AGAIN
            asyncio.get_running_loop().call_later(_AGAIN_SECONDS, setattr, front, "hint", "")

    async def _search(self) -> None:
        choices = [
            PickerRow(line, line, detail=line) for line in reversed(self._composer.history.lines)
        ]
        if not choices:
            self._front.transcript.notice("info", "You have sent nothing in this project yet.")
        elif line := await self._front.pick(
            "Your messages", choices, self._composer.buffer.text[:80]
        ):
            self._composer.put(line)

    def _toggle_output(self) -> None:
        self._front.activity.shows_output = not self._front.activity.shows_output

    def _lead(self) -> None:
        self._keys_since_leader = 0

    def _count_key(self) -> None:
        self._keys_since_leader += 1


def _plain(act: Callable[[], object]) -> Callable[[KeyPressEvent], None]:
    def handler(_: KeyPressEvent) -> None:
        act()

    return handler
