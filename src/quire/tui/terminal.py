"""The terminal's live area, and printing above it into the terminal's own scrollback.

This module loads quickly, so that the user can type while the rest loads.
"""

import asyncio
import sys
import time
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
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
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import get_bell_environment_variable, get_term_environment_variable

from quire.tui.composer import Composer, InputHistory, WordWrap

Piece = Callable[[int], Iterable[str | None]]
"""A function that renders lines for a width. It yields None while it waits for more text."""

_FRAME_SECONDS = 0.008

# Between these, a terminal with synchronised output draws nothing, and any other hides its cursor.
_BEGIN = "\x1b[?2026h\x1b[?25l"
_END = "\x1b[?25h\x1b[?2026l"

InputMode = Literal["composer", "dialog", "secret"]
"""Where typing goes: to the composer, or to a dialog's entry, in the open or as stars."""
LineRenderer = Callable[[int, int], list[str]]
"""A function that renders lines for a width and a number of rows."""

_COMPOSER_ROWS = 12
_PAUSE_SECONDS = 1.0


class Scrollback:
    """A queue of pieces to print. A little is rendered for each frame, so keys stay quick."""

    def __init__(self, app: Application[None]) -> None:
        self._app = app
        self._pieces: deque[Piece] = deque()
        self._interjections: deque[Piece] = deque()
        self._current: Iterator[str | None] | None = None
        self.is_behind = False
        app.before_render += lambda _: self._print(_FRAME_SECONDS)

    @property
    def width(self) -> int:
        """The usable width. It leaves a column free, as terminals wrap full lines differently."""
        return self._app.output.get_size().columns - 1

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self.is_behind = True
        self._app.invalidate()

    def interject(self, piece: Piece) -> None:
        """Print a piece even though the one before it is still waiting for more."""
        self._interjections.append(piece)
        self._app.invalidate()

    def finish(self) -> None:
        """Print all that is left, once the live part has gone."""
        self._app.output.write_raw(self._render_queued(float("inf")))
        self._app.output.flush()

    def _print(self, seconds: float) -> None:
        if text := self._render_queued(seconds):
            self._app.renderer.erase(leave_alternate_screen=False)
            self._app.output.write_raw(text)
        if self.is_behind:
            self._app.invalidate()

    def _render_queued(self, seconds: float) -> str:
        """Render queued lines for up to `seconds`, and return them as one text."""
        deadline = time.monotonic() + seconds
        lines = list[str]()
        while self._interjections:
            lines += [f"{line}\r\n" for line in self._interjections.popleft()(self.width)]
        while (self._current or self._pieces) and time.monotonic() < deadline:
            self._current = self._current or iter(self._pieces.popleft()(self.width))
            try:
                line = next(self._current)
            except StopIteration:
                self._current = None
                continue
            if line is None:
                self.is_behind = False
                break
            lines.append(f"{line}\r\n")
        else:
            self.is_behind = bool(self._current or self._pieces)
        return "".join(lines)


class FramedOutput(Vt100_Output):
    """Terminal output that sends each frame in one write.

    Sent in parts, a frame flickers, and a paste that arrives between the parts is not announced.
    """

    _open_frames = 0

    @contextmanager
    def frame(self) -> Iterator[None]:
        """Hold back what is written until the outermost frame ends."""
        self._open_frames += 1
        try:
            yield
        finally:
            self._open_frames -= 1
            if self._buffer and not self._open_frames:
                self._buffer = [_BEGIN, *self._buffer, _END]
                self.flush()

    def flush(self) -> None:
        if not self._open_frames:
            super().flush()

    def hide_cursor(self) -> None:
        """Do nothing: the beginning of each frame hides it."""

    def show_cursor(self) -> None:
        """Do nothing: the end of each frame shows it."""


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

    def copy(self, text: str) -> None:
        """Ask the terminal to set the clipboard, by OSC 52, which also works over SSH."""
        self.app.output.write_raw(f"\x1b]52;c;{b64encode(text.encode()).decode()}\x07")
        self.app.output.flush()

    def ring(self) -> None:
        self.app.output.bell()

    @property
    def _free_size(self) -> tuple[int, int]:
        """The width, and the rows for each of `above` and `below`: half of those that are free."""
        line_count = 1 if self.in_dialog() else self.composer.buffer.document.line_count
        typed = min(_COMPOSER_ROWS, line_count)
        return self.scrollback.width, max(3, (self.app.output.get_size().rows - typed - 1) // 2)

    def _text_window(self, draw: Callable[[], list[str]]) -> Window:
        control = FormattedTextControl(lambda: ANSI("\n".join(draw())))
        return Window(control, dont_extend_height=True)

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
