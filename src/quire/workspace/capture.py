"""Keeping a command's output, however long, in bounded memory."""

import re
from collections import deque

from quire.core.text import MB, format_size

KEPT_AT_EACH_END = 4 * MB

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class OutputCapture:
    """A sink that keeps the start and the end of a stream and counts the rest."""

    def __init__(self) -> None:
        self.size = 0
        self.lines_not_kept = 0
        self._start = bytearray()
        self._end: deque[bytes] = deque()
        self._end_size = 0

    def __call__(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if len(self._start) < KEPT_AT_EACH_END:
            self._start += chunk
            return
        self._end.append(chunk)
        self._end_size += len(chunk)
        while self._end_size > KEPT_AT_EACH_END:
            dropped = self._end.popleft()
            self._end_size -= len(dropped)
            self.lines_not_kept += dropped.count(b"\n")

    @property
    def text(self) -> str:
        """The kept output, without colour codes and with LF line ends."""
        dropped = self.size - len(self._start) - self._end_size
        gap = f"[… {format_size(dropped)} not kept …]".encode() if dropped else b""
        return decode_output(b"".join([self._start, gap, *self._end]))


def decode_output(output: bytes | bytearray) -> str:
    """Decode output, removing colour codes and turning CRLF into LF."""
    return _COLOURS.sub("", output.decode(errors="replace")).replace("\r\n", "\n")
