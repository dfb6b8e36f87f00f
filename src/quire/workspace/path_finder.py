"""Finding files by their names, without listing every folder for each search."""

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

MAX_FOLDERS = 10_000

Selector = Callable[[str, Collection[str]], list[str]]
"""Chooses among the names in a folder."""

# Installed packages are many, and the keys in them are for their own tests.
_SKIPPED_FOLDERS = frozenset({".git", "node_modules", "site-packages", "__pycache__", "CMakeFiles"})
_SECOND_NS = 10**9
_UNHURRIED_FOLDERS = 50


class _Listing(NamedTuple):
    changed_ns: int | None
    folders: list[str]
    found: list[str]


class PathFinder:
    """A breadth-first search that lists a folder again only when it has changed."""

    def __init__(self, tops: Sequence[Path], select: Selector, most: int = MAX_FOLDERS) -> None:
        self.is_complete = True
        self._tops = list(map(str, tops))
        self._select = select
        self._most = most
        self._listings: dict[str, _Listing] = {}

    def find(self, deadline: float = math.inf) -> list[str]:
        """Return the chosen paths."""
        found: list[str] = []
        pending = list(self._tops)
        self.is_complete = False
        for count, folder in enumerate(pending):  # which grows
            if count == self._most or (count > _UNHURRIED_FOLDERS and time.monotonic() > deadline):
                return found
            try:
                changed = os.lstat(folder).st_ctime_ns
                listing = self._listings.get(folder)
                if listing is None or listing.changed_ns != changed:
                    listing = self._listings[folder] = self._list_folder(folder, changed)
            except OSError:
                continue
            pending += listing.folders
            found += listing.found
        self.is_complete = True
        return found

    def _list_folder(self, folder: str, changed: int) -> _Listing:
        # A change within the same tick of the file system's clock would not show.
        longest_tick = _SECOND_NS // 10 if changed % _SECOND_NS else 2 * _SECOND_NS
        settled = time.time_ns() - changed > longest_tick
        with os.scandir(folder) as scanning:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scanning}
        start = folder.rstrip("/")
        inner = self._enter(start, [name for name, answer in is_folder.items() if answer])
        return _Listing(
            changed if settled else None,
            [f"{start}/{name}" for name in inner],
            [f"{start}/{name}" for name in self._select(start, is_folder)],
        )

    def _enter(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name not in _SKIPPED_FOLDERS]
