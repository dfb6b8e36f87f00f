"""The live area of the screen. It loads quickly, so that the user can type while the rest loads."""

import asyncio
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Literal

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.key_binding import DynamicKeyBindings, KeyBindings, KeyBindingsBase
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import ConditionalProcessor, PasswordProcessor, TabsProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.utils import get_bell_environment_variable, get_term_environment_variable

from quire.tui.composer import Composer
from quire.tui.frames import FramedOutput
from quire.tui.history import InputHistory
from quire.tui.scrollback import Scrollback
from quire.tui.wrapping import WordWrap

InputMode = Literal["composer", "dialog", "secret"]
"""Where typing goes: to the composer, or to a dialog's entry, in the open or as stars."""
LineRenderer = Callable[[int, int], list[str]]
"""A function that renders lines for a width and a number of rows."""

_COMPOSER_ROWS = 12
_PAUSE_SECONDS = 1.0


class _Application(Application[None]):
    output: FramedOutput

    def _redraw(self, render_as_done: bool = False) -> None:
        with self.output.frame():
            super()._redraw(render_as_done)

    def _on_resize(self) -> None:
        """Redraw from the top of the live area, which a narrower terminal's wrapping moves up."""
        if self._running_in_terminal:  # an external editor has the screen
            return
        screen = self.renderer.last_rendered_screen
        cursor = self.renderer._cursor_pos
        width = max(1, self.output.get_size().columns)
        rows = [screen.data_buffer[y] for y in range(cursor.y)] if screen else []
        ends = (max((x for x, cell in row.items() if cell.char != " "), default=0) for row in rows)
        with self.output.frame():
            self.output.cursor_up(sum(end // width for end in ends) + cursor.x // width)
            super()._on_resize()


class Terminal:
    """The layout, from the top: the lines `above`, the composer or a dialog's entry, `below`."""

    def __init__(self, history: Path) -> None:
        self.composer = Composer(InputHistory(history))
        self.entry = Buffer(multiline=False)
        self._mode: InputMode = "composer"
        self.in_dialog = Condition(lambda: self._mode != "composer")
        self.above: LineRenderer = lambda _width, _rows: [""]
        self.below: LineRenderer = lambda _width, _rows: ["", "  \x1b[2mstarting…\x1b[0m"]
        self.bindings: KeyBindingsBase = KeyBindings()
        self._typed_at = 0.0
        self._composer_window = self._input_window(self.composer.buffer, "❯ ", _COMPOSER_ROWS)
        self._entry_window = self._input_window(self.entry, "  > ", 3)
        windows = [
            self._text_window(lambda: self.above(*self._free_size)),
            ConditionalContainer(self._composer_window, ~self.in_dialog),
            ConditionalContainer(self._entry_window, self.in_dialog),
            self._text_window(lambda: self.below(*self._free_size)),
        ]
        term = get_term_environment_variable()
        has_bell = get_bell_environment_variable()
        output = FramedOutput.from_pty(sys.stdout, term, ColorDepth.from_env(), has_bell)
        output.enable_cpr = False  # else the live part would fill the screen down to its end
        self.app: Application[None] = _Application(
            Layout(HSplit(windows, window_too_small=Window()), self._composer_window),
            key_bindings=DynamicKeyBindings(lambda: self.bindings),
            erase_when_done=True,
            min_redraw_interval=0.012,
            terminal_size_polling_interval=None,
            output=output,
        )
        # Esc also begins the keys that are typed with Alt, so it is waited on, but not for long.
        self.app.ttimeoutlen = self.app.timeoutlen = 0.03
        self.app.key_processor.after_key_press += self._note_typing
        self.scrollback = Scrollback(self.app)

    @property
    def is_typing(self) -> bool:
        pause = _PAUSE_SECONDS if self.composer.buffer.text else _PAUSE_SECONDS / 3
        return time.monotonic() < self._typed_at + pause

    def _note_typing(self, _: object) -> None:
        self._typed_at = time.monotonic()

    def set_mode(self, mode: InputMode) -> None:
        self._mode = mode
        self.app.layout.focus(self._composer_window if mode == "composer" else self._entry_window)
        self.app.invalidate()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled when the terminal closes."""
        return self.app.create_background_task(work)

    def close(self, error: BaseException | None = None) -> None:
        """End the application, if it is running, and have it raise `error`."""
        if self.app.is_running and not self.app.is_done:
            self.app.exit(exception=error) if error else self.app.exit()

    def clear(self) -> None:
        self.app.renderer.clear()
        self.leave_top_row()

    def leave_top_row(self) -> None:
        """Move down a row, since tmux saves the page when it is erased from the top corner."""
        self.app.output.write_raw("\r\n")
        self.app.output.flush()

    def ring(self) -> None:
        self.app.output.bell()

    @property
    def _free_size(self) -> tuple[int, int]:
        """The width, and the rows for each of `above` and `below`: half of those that are free."""
        typed = min(
            _COMPOSER_ROWS, 1 if self.in_dialog() else self.composer.buffer.document.line_count
        )
        return self.scrollback.width, max(3, (self.app.output.get_size().rows - typed - 1) // 2)

    def _text_window(self, draw: Callable[[], list[str]]) -> Window:
        return Window(
            FormattedTextControl(lambda: ANSI("\n".join(draw()))), dont_extend_height=True
        )

    def _input_window(self, buffer: Buffer, prompt: str, rows: int) -> Window:
        def prefix(line: int, wrapped: int) -> StyleAndTextTuples:
            return [("", " " * len(prompt))] if line or wrapped else [("ansicyan", prompt)]

        is_secret = Condition(lambda: self._mode == "secret")
        stars = ConditionalProcessor(PasswordProcessor(), is_secret)
        control = BufferControl(buffer, [stars, TabsProcessor(4, " ", " "), WordWrap(len(prompt))])
        height = Dimension(min=1, max=rows)
        return Window(
            control, height=height, wrap_lines=True, dont_extend_height=True, get_line_prefix=prefix
        )
