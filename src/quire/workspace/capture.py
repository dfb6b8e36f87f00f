"""Keeping a command's output, however long, in bounded memory."""

import re
from collections import deque

from quire.core.patterns import lazy_pattern
from quire.core.text import KB, MB, format_size

KEPT_AT_EACH_END = 4 * MB

_LATEST = 4 * KB
_CUT_LINE = lazy_pattern(rb"\A(?:[^\r\n]*+[\r\n](?=.)|\S{1,200})", re.DOTALL)

# Titles, links, character sets, and all control sequences but those that move the cursor or erase.
_STYLES = lazy_pattern(r"\x1b(?:\[[0-?]*[ -/]*[@H-JL-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_MOVES = lazy_pattern(r"(\r|\x08|\x1b\[\d{0,3}[A-GK])")


class OutputCapture:
    """A sink that keeps the start and the end of a stream and counts the rest."""

    def __init__(self) -> None:
        self.size = 0
        self.lines_not_kept = 0
        self._start = bytearray()
        self._end: deque[bytes] = deque()
        self._end_size = 0
        self._latest = b""

    def __call__(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._latest = (self._latest + chunk[-_LATEST:])[-_LATEST:]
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
    def latest(self) -> str:
        """The last lines. One without its start is left out: it could be the end of a secret."""
        is_cut = self.size > _LATEST
        return decode_output(_CUT_LINE.sub(b"", self._latest) if is_cut else self._latest)

    @property
    def text(self) -> str:
        """The kept output, as a terminal would leave it."""
        dropped = self.size - len(self._start) - self._end_size
        gap = f"[… {format_size(dropped)} not kept …]".encode() if dropped else b""
        return decode_output(b"".join([self._start, gap, *self._end]))


def decode_output(output: bytes | bytearray) -> str:
    """Decode output as a terminal would leave it, so that a progress bar is its last frame."""
    text = _STYLES.sub("", output.decode(errors="replace")).replace("\r\n", "\n")
    first, *rest = _MOVES.split(text)
    if not rest:
        return first
    screen = _Screen()
    screen.write(first)
    for move, written in zip(rest[::2], rest[1::2], strict=True):
        screen.move(move)
        screen.write(written)
    return "\n".join(screen.lines)


class _Screen:
    """Lines of any length, with a cursor."""

    def __init__(self) -> None:
        self.lines = [""]
        self._row = 0
        self._column = 0

    def write(self, text: str) -> None:
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._row += 1
                self._column = 0
                self.lines += [""] * (self._row == len(self.lines))
            if piece:
                line, end = self.lines[self._row], self._column + len(piece)
                self.lines[self._row] = (
                    line[: self._column].ljust(self._column) + piece + line[end:]
                )
                self._column = end

    def move(self, code: str) -> None:
        kind = {"\r": "G", "\x08": "D"}.get(code, code[-1])
        given = int(code[2:-1] or 0)
        count = max(1, given)
        if kind == "K":
            line = self.lines[self._row]
            after = " " * self._column + line[self._column :] if given == 1 else ""
            self.lines[self._row] = after if given else line[: self._column]
            return
        rows = {"A": -count, "F": -count, "B": count, "E": count}.get(kind, 0)
        self._row = min(max(0, self._row + rows), len(self.lines) - 1)
        columns = {"C": self._column + count, "D": self._column - count, "G": count - 1}
        self._column = max(0, columns.get(kind, self._column if kind in "AB" else 0))
