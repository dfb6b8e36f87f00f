"""Printing above the live area of the screen, into the terminal's own scrollback."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit.application import Application

Piece = Callable[[int], Iterable[str | None]]
"""A function that renders lines for a width. It yields None while it waits for more text."""

_FRAME_SECONDS = 0.008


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
        """The usable width. It leaves a column free, since terminals wrap full lines differently."""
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
