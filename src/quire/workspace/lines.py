"""Reading a few lines of a file of any size, in bounded memory."""

import asyncio
import os
from codecs import BOM_UTF8, getincrementaldecoder
from typing import BinaryIO

from quire.core.records import Record
from quire.core.text import KB, MB, byte_length, clip_line

MAX_LINES = 2_000
MAX_LINE_LENGTH = 2_000

_CHUNK = 1 * MB
_OTHER_LINE_ENDS = b"\r\v\f\x1c\x1d\x1e"  # those of `str.splitlines`
_LINE_BYTES = 8 * KB  # enough for MAX_LINE_LENGTH characters of any width


class LinePage(Record, frozen=True):
    """Some lines, each with its line end, and whether the file has others beyond them."""

    lines: list[str]
    more: bool


class LinePart(Record, frozen=True):
    """The `text` of `size` bytes of a line that has `length` bytes, without its line end."""

    text: str
    size: int
    length: int


async def skip_lines(file: BinaryIO, count: int) -> int:
    """Move past up to `count` lines and return how many there were. Can be cancelled."""
    passed = 0
    unfinished = False
    while passed < count and (chunk := file.read(_CHUNK)):
        found = chunk.count(b"\n")
        if passed + found >= count:
            file.seek(-len(chunk.split(b"\n", count - passed)[-1]), os.SEEK_CUR)
            return count
        passed = passed + found
        unfinished = not chunk.endswith(b"\n")
        if len(chunk) == _CHUNK:
            await asyncio.sleep(0)
    return passed + unfinished


async def next_lines(file: BinaryIO, count: int, budget: int) -> LinePage:
    """Read up to `count` lines that fit in `budget` bytes."""
    width = _line_width(budget)
    lines = _plain_lines(file, count, budget, width)
    budget -= sum(map(len, lines))
    while raw := file.readline(_LINE_BYTES):
        if len(raw) == _LINE_BYTES and not raw.endswith(b"\n"):
            raw = await _clip_long_line(file, raw, width)
        line = _decode_line(raw, width)
        budget -= byte_length(line)
        if len(lines) == count or (lines and budget < 0):
            return LinePage(lines, more=True)
        lines.append(line)
    return LinePage(lines, more=False)


def _plain_lines(file: BinaryIO, count: int, budget: int, width: int) -> list[str]:
    """Read at once the whole lines that fit, if all are short, ASCII and end in a lone LF."""
    block = file.read(max(0, min(budget, _CHUNK)))
    is_plain = block.isascii() and not any(map(block.__contains__, _OTHER_LINE_ENDS))
    whole = block[: block.rfind(b"\n") + 1].decode() if is_plain else ""
    lines = whole.splitlines(keepends=True)[:count]
    if max(map(len, lines), default=0) > width:
        lines = []
    file.seek(sum(map(len, lines)) - len(block), os.SEEK_CUR)
    return lines


def last_lines(file: BinaryIO, count: int, budget: int) -> LinePage:
    """Read up to `count` lines from the end that fit in `budget` bytes."""
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - _CHUNK))
    *whole, unfinished = file.read(_CHUNK).split(b"\n")
    raws = [raw + b"\n" for raw in whole[-count - 1 :]] + ([unfinished] if unfinished else [])
    if start and len(whole) <= count + 1:
        raws[0] = "[… start cut …]".encode() + raws[0]
    lines: list[str] = []
    width = _line_width(budget)
    for raw in reversed(raws):
        line = _decode_line(raw, width)
        budget -= byte_length(line)
        if len(lines) == count or (lines and budget < 0):
            return LinePage(lines[::-1], more=True)
        lines.append(line)
    return LinePage(lines[::-1], more=start > 0)


async def line_part(file: BinaryIO, column: int, budget: int) -> LinePart:
    """Read the next line from the byte `column` on, as far as `budget` bytes reach."""
    if file.tell() == 0 and file.read(len(BOM_UTF8)) != BOM_UTF8:
        file.seek(0)
    start = file.tell()
    await skip_lines(file, 1)
    end = file.tell()
    file.seek(max(start, end - 2))
    last = file.read(end - file.tell())
    length = end - start - (2 if last == b"\r\n" else last.endswith(b"\n"))
    left = max(0, length - column + 1)
    file.seek(start + min(length, column - 1))
    data = file.read(min(left, budget))
    while True:
        decoder = getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data, final=len(data) == left)
        if byte_length(text) <= budget:
            return LinePart(text, len(data) - len(decoder.getstate()[0]), length)
        data = data[: len(data) // 3]  # an invalid byte is shown as three


async def _clip_long_line(file: BinaryIO, start: bytes, width: int) -> bytes:
    """Skip the rest of an overlong line and return its two ends."""
    kept = max(1, (width - 40) // 2)
    offset = file.tell() - len(start)
    await skip_lines(file, 1)
    cut = file.tell() - offset - 2 * kept
    file.seek(-kept, os.SEEK_CUR)
    return start[:kept] + f"[… {cut} bytes cut …]".encode() + file.read(kept)


def _line_width(budget: int) -> int:
    return max(80, min(MAX_LINE_LENGTH, budget))


def _decode_line(raw: bytes, width: int) -> str:
    line = raw.decode(errors="replace").removeprefix("\ufeff")
    return clip_line(line[:-2] + "\n" if line.endswith("\r\n") else line, width)
