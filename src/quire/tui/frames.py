"""Sending the terminal each frame whole."""

from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit.output.vt100 import Vt100_Output

# A terminal with synchronised output shows nothing in between; any other at least no cursor.
_BEGIN = "\x1b[?2026h\x1b[?25l"
_END = "\x1b[?25h\x1b[?2026l"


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
