"""Dialogs, which take the composer's place: a picker, a menu, a question, or a line of text."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyBindings,
    KeyBindingsBase,
    KeyPressEvent,
    merge_key_bindings,
)
from prompt_toolkit.keys import Keys

from quire.core.screen import PickerRow
from quire.tui.composer import is_pasted
from quire.tui.dialog import PAGE_ROWS, Dialog, DialogKind
from quire.tui.terminal import Terminal


class Dialogs:
    """The queue of dialogs. It shows one at a time, in the order in which they were asked for."""

    def __init__(self, terminal: Terminal) -> None:
        self.current: Dialog | None = None
        self._terminal = terminal
        self._lock = asyncio.Lock()

    async def ask(
        self,
        kind: DialogKind,
        title: str,
        choices: Sequence[PickerRow[Any]] = (),
        text: str = "",
        *,
        unprompted: bool = False,
    ) -> Any:
        """Show a dialog and return the answer, or None if it is closed without one.

        An `unprompted` dialog waits for a pause in the typing, since those keys were not meant for
        it.
        """
        terminal = self._terminal
        async with self._lock:
            while terminal.scrollback.is_behind or (unprompted and terminal.is_typing):
                await asyncio.sleep(0.02)
            terminal.entry.reset()
            terminal.entry.insert_text(text)
            self.current = Dialog(kind, title, choices, lambda: terminal.entry.text)
            terminal.set_mode("secret" if kind == "secret" else "dialog")
            try:
                return await self.current.result
            finally:
                terminal.entry.reset()
                self.current = None
                terminal.set_mode("composer")

    def bindings(self, usual: KeyBindingsBase, interrupt: Callable[[], None]) -> KeyBindingsBase:
        """Return key bindings that drive the open dialog, and are the `usual` ones otherwise."""
        bindings = KeyBindings()
        terminal = self._terminal

        def bind(keys: str, act: Callable[[Dialog], None]) -> None:
            for key in keys.split():
                bindings.add(key)(lambda _: act(self.current) if self.current else None)

        bind("up c-p", lambda dialog: dialog.move(-1))
        bind("down c-n", lambda dialog: dialog.move(1))
        bind("pageup", lambda dialog: dialog.move(-PAGE_ROWS))
        bind("pagedown", lambda dialog: dialog.move(PAGE_ROWS))
        bind("tab", Dialog.tab)
        bind("escape", Dialog.close)

        @bindings.add("enter")
        @bindings.add("c-j")
        def _(event: KeyPressEvent) -> None:
            if is_pasted(event):
                terminal.entry.insert_text(" ")
            elif self.current:
                self.current.accept()

        @bindings.add("c-c")
        def _(_: KeyPressEvent) -> None:
            if self.current:
                self.current.close()
            interrupt()

        @bindings.add(Keys.BracketedPaste)
        def _(event: KeyPressEvent) -> None:
            terminal.entry.insert_text(" ".join(event.data.split()))

        return merge_key_bindings(
            [
                ConditionalKeyBindings(usual, ~terminal.in_dialog),
                ConditionalKeyBindings(bindings, terminal.in_dialog),
            ]
        )
