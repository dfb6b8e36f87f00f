"""The source files, or the parts of them, where the cause of a failure is likely to be."""

import re
from collections.abc import Callable
from pathlib import Path, PurePath

from quire.core.process import Runner
from quire.core.records import Record
from quire.project.checks import read_start
from quire.project.languages import grammar_for
from quire.workspace.code_blocks import defined_name
from quire.workspace.walk import walk

_MAX_SOURCES = 5_000
_MAX_FILES = 6
_FIXED_FORM = (".f", ".for")
_LINES_BEFORE = 25
_EXCERPT_LINES = 60
_TEST_FILE = r"(?i:(^|[/_.-])((conf|run|unit)?test|check|verify|spec[._/]))|Tests?\.\w+$"
_NO_TEST_FILE = r"(?i)(^|[/_.-])check(point|sum|er)"


class LikelyLocation(Record, frozen=True):
    """A file, or with a `limit` that many lines of it from line `offset`."""

    path: str
    offset: int = 1
    limit: int | None = None


def is_test_file(path: str) -> bool:
    return bool(re.search(_TEST_FILE, re.sub(_NO_TEST_FILE, "", path)))


async def likely_locations(
    root: Path, runner: Runner, hidden: Callable[[Path], bool], clues: str, room: int
) -> list[LikelyLocation]:
    """Return about `room` bytes of code: the whole project if that fits.

    Otherwise the files that the `clues` name are taken, and then those that these refer to.
    """
    sizes = await _source_sizes(root, runner, hidden)
    if sum(sizes.values()) <= room and len(sizes) <= _MAX_FILES:
        return list(map(LikelyLocation, sizes))
    chosen: dict[str, LikelyLocation] = {}
    for _ in ("named", "referred to"):
        words = set(re.findall(r"[\w-]+", clues.lower()))
        found = (p for p in sizes if p not in chosen and PurePath(p).stem.lower() in words)
        shown = []
        for path in sorted(found, key=lambda p: (PurePath(p).name not in clues, sizes[p]))[:50]:
            lines = read_start(root / path).splitlines(keepends=True)
            location = LikelyLocation(path) if sizes[path] <= room else _excerpt(path, lines, clues)
            if location is None or len(chosen) == _MAX_FILES:
                continue
            text = "".join(lines[location.offset - 1 :][: location.limit])
            if len(text) <= room:
                chosen[path] = location
                shown.append(text)
                room -= len(text)
        clues = "\n".join([clues, *shown])
    return list(chosen.values())


def _excerpt(path: str, lines: list[str], clues: str) -> LikelyLocation | None:
    """Take the lines round one that the clues cite, or else the first function that they name."""
    name = re.escape(PurePath(path).name)
    if cited := re.search(rf'\b{name}(?::|", line )(\d{{1,7}})', clues):
        return LikelyLocation(path, max(1, int(cited[1]) - _LINES_BEFORE), _EXCERPT_LINES)
    defined = {defined_name(line): at for at, line in enumerate(lines, 1)}
    at = next((defined[word] for word in re.findall(r"\w+", clues) if word in defined), None)
    return None if at is None else LikelyLocation(path, at, _EXCERPT_LINES)


async def _source_sizes(
    root: Path, runner: Runner, hidden: Callable[[Path], bool]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    async for entry in walk(root, root, runner, None, everything=False):
        path = Path(entry.path)
        is_source = grammar_for(path) or path.suffix.lower() in _FIXED_FORM
        if is_source and entry.is_file(follow_symlinks=False) and not hidden(path):
            sizes[str(path.relative_to(root))] = entry.stat().st_size
        if len(sizes) == _MAX_SOURCES:
            break
    return {path: size for path, size in sizes.items() if size}
