"""Dialogs, which take the composer's place: a picker, a menu, a question, or a line of text."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal

from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyBindings,
    KeyBindingsBase,
    KeyPressEvent,
    merge_key_bindings,
)
from prompt_toolkit.keys import Keys
from rich.text import Text

from quire.core.screen import PickerRow
from quire.core.text import one_line
from quire.tui.composer import is_pasted
from quire.tui.rendering import INDENT, MARGIN, render_line, render_lines, render_text, styled
from quire.tui.terminal import Terminal

DialogKind = Literal["picker", "menu", "one", "several", "line", "secret"]
"""The kinds of dialog. Typed text filters a `picker`, and is otherwise the user's own answer.

In a `menu` it may be a choice's number. No single key answers, so stray typing cannot either.
"""

_HINTS: dict[DialogKind, str] = {
    "picker": "type to filter · Tab details · Esc",
    "menu": "or type why not · Esc cancels the turn",
    "one": "choose, or type your own · Esc skips",
    "several": "Tab ticks · Enter sends · Esc skips",
    "line": "Enter sends · Esc goes back",
}
PAGE_ROWS = 10
_DETAIL_ROWS = 4
_MAX_WIDTH = 110


class Dialog:
    """The state and drawing of one dialog. `result` is set when it closes."""

    def __init__(
        self,
        kind: DialogKind,
        title: str,
        choices: Sequence[PickerRow[Any]],
        typed: Callable[[], str],
    ) -> None:
        self.kind = kind
        self.title = title
        self.result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._choices = choices
        self._typed = typed
        self._selected = next((index for index, choice in enumerate(choices) if choice.current), 0)
        self._query = typed()
        self._ticked: list[PickerRow[Any]] = []
        self._shows_detail = False

    @property
    def matches(self) -> Sequence[PickerRow[Any]]:
        """The choices to show: in a picker, those that match what is typed."""
        if self.kind != "picker":
            self._selected = self._typed_index if self._typed_index is not None else self._selected
            return self._choices
        if self._query != self._typed():
            self._query = self._typed()
            self._selected = 0
        words = self._query.casefold().split()
        return [
            c for c in self._choices if all(w in f"{c.label} {c.note}".casefold() for w in words)
        ]

    @property
    def _typed_index(self) -> int | None:
        """The index of the menu's choice whose number is typed, if any."""
        numbers = [str(n + 1) for n in range(len(self._choices))] if self.kind == "menu" else []
        return numbers.index(typed) if (typed := self._typed().strip()) in numbers else None

    def move(self, step: int) -> None:
        count = max(1, len(self.matches))
        moved = self._selected + step
        self._selected = moved % count if abs(step) == 1 else max(0, min(count - 1, moved))

    def tab(self) -> None:
        """Tick or untick the selected choice or, where there are no ticks, toggle its detail."""
        if self.kind != "several" or not self._choices:
            self._shows_detail = not self._shows_detail
        elif (choice := self._choices[self._selected]) in self._ticked:
            self._ticked.remove(choice)
        else:
            self._ticked.append(choice)

    def accept(self) -> None:
        matches = self.matches
        typed = self._typed().strip()
        chosen = matches[self._selected :][:1]
        has_own_answer = self.kind == "menu" and typed and self._typed_index is None
        if self.kind in ("line", "secret") or has_own_answer:
            self.close(typed)
        elif self.kind in ("one", "several"):
            answers = [*(choice.value for choice in self._ticked), *filter(None, [typed])]
            self.close(", ".join(answers or [choice.value for choice in chosen]))
        elif chosen:
            self.close(chosen[0].value)

    def close(self, value: object = None) -> None:
        if not self.result.done():
            self.result.set_result(value)

    def heading(self, width: int, rows: int) -> list[str]:
        return list(islice(render_text(self.title, width, "strong"), rows))

    def lines(self, width: int, rows: int) -> list[str]:
        matches = self.matches
        width = min(width, _MAX_WIDTH)
        self._selected = min(self._selected, max(0, len(matches) - 1))
        detail = matches[self._selected].detail[:2_000] if matches and self._shows_detail else ""
        details = list(islice(render_text(detail.strip(), width, "quiet", INDENT), _DETAIL_ROWS))
        room = max(1, min(PAGE_ROWS, rows - 1 - len(details)))
        first = max(0, min(self._selected - room // 2, len(matches) - room))
        shown = matches[first : first + room]
        widest = max((styled(one_line(c.label, width)).cell_len for c in shown), default=0)
        column = min(widest, width * 2 // 3)
        lines = [self._row(index, each, column, width) for index, each in enumerate(shown, first)]
        if not matches and self._choices:
            lines.append(render_line(Text("nothing fits", "quiet"), width, INDENT))
        position = f"{self._selected + 1}/{len(matches)} · " if len(matches) > room else ""
        hint = _HINTS[self.kind if self._choices else "line"]
        return [*lines, *details, *render_lines(Text(position + hint, "quiet"), width)]

    def _row(self, index: int, choice: PickerRow[Any], column: int, width: int) -> str:
        is_free_text = self._typed() and self._typed_index is None
        has_own_answer = self.kind in ("one", "menu") and is_free_text
        is_selected = index == self._selected and not has_own_answer
        box = {"menu": f"{index + 1}. ", "several": "[x] " if choice in self._ticked else "[ ] "}
        head = Text.assemble(("› " if is_selected else "  ", "accent"), box.get(self.kind, ""))
        note = styled(one_line(choice.note + (" ✓" if choice.current else ""), width), "quiet")
        label = styled(one_line(choice.label, width), "strong" if is_selected else "")
        free = width - MARGIN - head.cell_len
        if note:
            label_width = min(column, max(free // 2, free - note.cell_len - 2))
            label.truncate(label_width, overflow="ellipsis", pad=True)
        return render_line(Text.assemble(head, label, "  " if note else "", note), width)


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

        outside = ConditionalKeyBindings(usual, ~terminal.in_dialog)
        return merge_key_bindings([outside, ConditionalKeyBindings(bindings, terminal.in_dialog)])
