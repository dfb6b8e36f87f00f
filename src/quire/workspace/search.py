"""Searching given files with ripgrep where it is installed, else with `git grep`."""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.text import KB, MB, clip_line
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path
from quire.workspace.git import git_launch

MAX_LINE_LENGTH = 500
PIECE = 8 * MB
"""The most of one file that is searched at once."""

_OVERLAP = 4 * KB

# Path, line number, and a column only on a line that matches. With counts, path and count.
_RIPGREP_ROW = lazy_pattern(rb"([^\0]+)\0(\d+)(?:(?::(\d+):|-)(.*))?", re.DOTALL)
_GIT_ROW = lazy_pattern(rb"([^\0]+)\0(\d+)(?:\0(?:(\d+)\0)?(.*))?", re.DOTALL)


class Query(Record, frozen=True):
    """A search. With `count`, it gives one hit for each file, whose `number` is its matches."""

    pattern: str
    literal: bool
    ignore_case: bool
    context: int
    count: bool


class Hit(Record, frozen=True):
    """A matching line, or one of the lines around it."""

    path: str
    number: int
    text: str
    matches: bool


async def search(
    query: Query, root: Path, folder: Path, names: Sequence[str], most: int, runner: Runner
) -> list[Hit]:
    """Search the files of these names, in order, for at most `most` matches."""
    hits: list[Hit] = []
    for is_large, group in groupby(names, lambda name: _is_large(folder / name)):
        for batch in ([name] for name in group) if is_large else [list(group)]:
            if (wanted := most - sum(hit.matches for hit in hits)) <= 0:
                return hits
            if is_large:
                hits += await _search_in_pieces(query, root, folder, batch[0], wanted, runner)
            else:
                hits += await _search_whole(query, root, folder, batch, wanted, runner)
    return hits


def _is_large(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_size > PIECE
    return False


async def _search_in_pieces(
    query: Query, root: Path, folder: Path, name: str, most: int, runner: Runner
) -> list[Hit]:
    """Search a file in pieces, since git would load all of it, and ripgrep all of a line."""
    import tempfile

    hits: dict[int, Hit] = {}
    count = lines = 0
    with (folder / name).open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        while count < most or query.count:
            if not (piece := await asyncio.to_thread(_next_piece, file)):
                break
            await asyncio.to_thread(Path(scratch, "piece").write_bytes, piece)
            found = await _search_whole(
                query, root, Path(scratch), ["piece"], max(1, most - count), runner
            )
            if query.count:
                count += sum(hit.number for hit in found)
                continue
            for hit in found:
                if (number := lines + hit.number) not in hits or not hits[number].matches:
                    hits[number] = Hit(name, number, hit.text, hit.matches)
                    count += hit.matches
            lines += piece.count(b"\n")
    return [Hit(name, count, "", True)] if query.count and count else list(hits.values())


def _next_piece(file: BinaryIO) -> bytes:
    """Read whole lines. A line that is longer than a piece is read in parts that overlap."""
    piece = file.read(PIECE)
    if len(piece) < PIECE:
        return piece
    end = piece.rfind(b"\n") + 1
    file.seek(end - PIECE if end else -_OVERLAP, os.SEEK_CUR)
    return piece[:end] if end else piece


async def _search_whole(
    query: Query, root: Path, folder: Path, names: Sequence[str], most: int, runner: Runner
) -> list[Hit]:
    import shutil

    options = (["-F"] if query.literal else []) + (["-i"] if query.ignore_case else [])
    options += ["-c"] if query.count else ["-n", "--column", "-C", str(query.context)]
    options += ["-H", "--color=never"]
    if ripgrep := shutil.which("rg", path=trusted_search_path(root)):
        argv = [ripgrep, "--no-config", "--no-heading", "--null", "--crlf", "-j1", *options]
        launch = Launch([*argv, "-e", query.pattern, "--", *names], folder)
        parser = _HitParser(_RIPGREP_ROW, most, query.count)
    else:
        pattern = ["-e", query.pattern] if query.literal else ["-Pe", f"(*ANYCRLF){query.pattern}"]
        command = ["--literal-pathspecs", "grep", "--no-index", "-z", *options, *pattern]
        launch = git_launch(folder, *command, "--", *names)
        parser = _HitParser(_GIT_ROW, most, query.count)
    errors = OutputCapture()
    status = await runner.run(launch, parser, errors)
    if status not in (0, 1) and not parser.hits:
        raise ToolError(
            f"The search failed: {errors.text.strip()[:KB]}\n"
            "To search for the text as it stands, set literal=true."
        )
    return parser.hits


class _HitParser:
    """A sink that parses output as it comes, so that its size does not matter."""

    def __init__(self, row: re.Pattern[bytes], most: int, count: bool) -> None:
        self.hits: list[Hit] = []
        self._row = row
        self._remaining = most
        self._count = count
        self._partial_line = bytearray()

    def __call__(self, chunk: bytes) -> None:
        if not self._remaining:
            return
        self._partial_line += chunk
        if b"\n" not in chunk:
            return
        *lines, rest = bytes(self._partial_line).split(b"\n")
        self._partial_line = bytearray(rest)
        for line in lines:
            if self._remaining and (row := self._row.fullmatch(line.removesuffix(b"\r"))):
                path, number, column, raw = row.groups(b"")
                text = raw.decode(errors="replace").removeprefix("\ufeff")
                matches = self._count or bool(column)
                text = _clip_around(text, int(column or 0))
                self.hits.append(Hit(os.fsdecode(path), int(number), text, matches))
                self._remaining -= matches


def _clip_around(line: str, column: int) -> str:
    """Shorten a long line so that the match stays in view."""
    if len(line) > MAX_LINE_LENGTH and column > 200:
        line = "[… start cut …]" + line[column - 100 :]
    return clip_line(line, MAX_LINE_LENGTH)
