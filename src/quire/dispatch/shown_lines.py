"""Which lines of which files a run's tools have shown, read from the results that the model got."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quire.core.effects import Reads, Runs
from quire.core.errors import ToolError
from quire.core.messages import ToolCall
from quire.ledger.entries import ToolReturned
from quire.workspace.files import display_path, open_regular, real_path

_Lines = Iterator[tuple[Path, range]]

_AFTER_PATH = {
    "grep": re.compile(r"(?=([:-])(?P<line>\d{1,15})\1 )"),
    "code_nav": re.compile(r"(?=:(?P<line>\d{1,15})(: |(-\d+)? ))"),
    "bash": re.compile(r"(?=([:-])(?P<line>\d{1,15})\1(?P<text>.*))"),
}
"""What follows a file's name in a row that shows one line. A definition shows only its first."""
_LONGEST_PATH = 4_096


class ShownLines:
    """The lines that a run was shown. Results are parsed only once somebody asks."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._unparsed: list[tuple[ToolCall, ToolReturned]] = []
        self._lines = defaultdict[Path, list[range]](list)

    def add(self, call: ToolCall, result: ToolReturned) -> None:
        self._unparsed.append((call, result))

    @property
    def by_file(self) -> dict[Path, list[range]]:
        """The ranges of lines, by resolved path."""
        while self._unparsed:
            for path, lines in _lines_in(self._root, *self._unparsed.pop(0)):
                ranges = self._lines[real_path(path)]
                if ranges and ranges[-1].stop == lines.start:
                    ranges[-1] = range(ranges[-1].start, lines.stop)
                elif lines:
                    ranges.append(lines)
        return self._lines

    def includes(self, path: Path, line: int) -> bool:
        return any(line in lines for lines in self.by_file.get(path, ()))

    def latest(self, most: int) -> list[str]:
        """Return the latest ranges, each as `path:first-last`."""
        spans = ((path, lines) for path, every in self.by_file.items() for lines in every)
        return [f"{display_path(self._root, p)}:{r.start}-{r.stop - 1}" for p, r in spans][-most:]


def _lines_in(root: Path, call: ToolCall, result: ToolReturned) -> _Lines:
    rows = result.message.text.split("\n")
    places = [Path(each.path) for each in result.effects if isinstance(each, Reads | Runs)]
    if call.name == "read" and result.hashes:  # it has none for a file that it only described
        yield places[0], _page(call, result, places[0])
    elif call.name == "git" and places:
        yield from _diff_lines(places[0], rows)
    elif call.name == "code_nav" and (outlined := result.details.get("outlineOf")):
        starts = (re.match(r" *(\d+)(-\d+)? ", row) for row in rows)
        yield from ((root / outlined, _line(int(start[1]))) for start in starts if start)
    elif pattern := _AFTER_PATH.get(call.name):
        folder = places[0] if call.name == "bash" and places else root
        for row in rows:
            yield from islice(_named_lines(folder, row, pattern), 1)


def _page(call: ToolCall, result: ToolReturned, path: Path) -> range:
    seen = result.details.get("observation", {})
    count = seen.get("shownCount", 0)
    offset = str(call.arguments.get("offset") or 1).removesuffix(".0")
    first = int(offset) if offset.isdecimal() else 1
    if "column" in seen:
        return _line(first)
    if str(call.arguments.get("tail") or 0) != "0":
        is_uncounted = seen.get("truncated") and seen.get("totalCount") == count
        total = sum(1 for _ in _file_lines(path)) if is_uncounted else seen.get("totalCount", count)
        first = total - count + 1
    return range(first, first + count)


def _named_lines(folder: Path, row: str, pattern: re.Pattern[str]) -> _Lines:
    """Yield each way to read a row as a file's name and a line, since names hold numbers too.

    A command can print anything, so its row counts only if it has the line's own text.
    """
    for found in pattern.finditer(row, 0, _LONGEST_PATH):
        path = folder / row[: found.start()]
        number = int(found["line"])
        text = found.groupdict().get("text")
        if os.path.isfile(path) and (text is None or _has_line(path, number, text)):  # noqa: PTH113
            yield path, _line(number)


def _diff_lines(folder: Path, rows: list[str]) -> _Lines:
    """Yield the added and unchanged lines of a diff that are still in their files."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    inner = top
    path = None
    number = 0
    for row in rows:
        if submodule := re.fullmatch(r"In the submodule (.+):", row):
            inner = top / submodule[1]
        elif row.startswith("diff --git "):
            number = 0
        elif not number and row.startswith("+++ b/"):
            path = inner / row[6:].removesuffix("\t")
        elif hunk := re.match(r"@@ -\S+ \+(\d+)", row):
            number = int(hunk[1])
        elif path and number and row.startswith(("+", " ")):
            if _has_line(path, number, row[1:]):
                yield path, _line(number)
            number += 1


def _has_line(path: Path, number: int, text: str) -> bool:
    lines = islice(_file_lines(path), max(0, number - 1), number)
    return any(line.decode("utf-8-sig", "replace").strip() == text.strip() for line in lines)


def _file_lines(path: Path) -> Iterator[bytes]:
    with suppress(OSError, ToolError), open_regular(path) as file:
        yield from file


def _line(number: int) -> range:
    return range(number, number + 1)
