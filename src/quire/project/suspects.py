"""Choosing the small source files in which the cause of a failure is likely to be."""

import re
from collections.abc import Callable
from pathlib import Path, PurePath

from quire.core.process import Runner
from quire.project.checks.reading import text_of
from quire.project.languages import grammar_for
from quire.workspace.walk import walk

_MOST_LOOKED_AT = 5_000
_MOST_FILES = 6
_FIXED_FORM = (".f", ".for")


def is_test_file(path: str) -> bool:
    return bool(re.search(r"(?i)(^|[/_.-])tests?([/_.-]|$)", path))


async def suspect_files(
    root: Path, runner: Runner, hidden: Callable[[Path], bool], clues: str, room: int
) -> list[str]:
    """Return files of `room` bytes in all, with the tests first.

    Those that the `clues` name are taken, then those that they refer to, and then the rest if
    the whole project fits.
    """
    sizes = await _sources(root, runner, hidden)
    if sum(sizes.values()) <= room and len(sizes) <= _MOST_FILES:
        return sorted(sizes, key=lambda path: not is_test_file(path))
    chosen: list[str] = []
    for _ in ("named", "referred to"):
        words = set(re.findall(r"[\w-]+", clues.lower()))
        found = (p for p in sizes if p not in chosen and PurePath(p).stem.lower() in words)
        for path in sorted(found, key=lambda p: (PurePath(p).name not in clues, sizes[p])):
            if sizes[path] <= room and len(chosen) < _MOST_FILES:
                chosen.append(path)
                room -= sizes[path]
        clues = "\n".join(text_of(root / path) for path in chosen)
    return sorted(chosen, key=lambda path: not is_test_file(path))


async def _sources(root: Path, runner: Runner, hidden: Callable[[Path], bool]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    async for entry in walk(root, root, runner, None, everything=False):
        path = Path(entry.path)
        is_source = grammar_for(path) or path.suffix.lower() in _FIXED_FORM
        if is_source and entry.is_file(follow_symlinks=False) and not hidden(path):
            sizes[str(path.relative_to(root))] = entry.stat().st_size
        if len(sizes) == _MOST_LOOKED_AT:
            break
    return {path: size for path, size in sizes.items() if size}
