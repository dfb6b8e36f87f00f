"""Finding files by their names, without listing every folder for each search."""

import math
import os
import time
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from quire.workspace.folder_watch import FolderWatch

MAX_FOLDERS = 10_000

Selector = Callable[[str, Collection[str]], list[str]]
"""Chooses among the names in a folder."""

# Installed packages are many, and the keys in them are for their own tests.
_SKIPPED_FOLDERS = frozenset({".git", "node_modules", "site-packages", "__pycache__", "CMakeFiles"})
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.1, 2
_UNHURRIED_FOLDERS = 50
_UNWATCHED_FOLDERS = 150  # so few are quicker to look at than to watch


def is_skipped(path: str) -> bool:
    """Tell whether a path, from the top of a search, is or lies in a folder that is not entered."""
    return not _SKIPPED_FOLDERS.isdisjoint(path.split("/"))


class _Listing(NamedTuple):
    changed_ns: int
    since: float
    """When that time of change was first seen."""
    is_settled: bool
    folders: list[str]
    found: list[str]


class PathFinder:
    """A breadth-first search that lists a folder again only when it has changed."""

    def __init__(self, tops: Sequence[Path], select: Selector, most: int = MAX_FOLDERS) -> None:
        self._missed: set[str] = set()
        self._tops = list(map(str, tops))
        self._select = select
        self._most = most
        self._listings: dict[str, _Listing] = {}

    def find(self, deadline: float = math.inf) -> list[str]:
        """Return the chosen paths."""
        found: list[str] = []
        pending = list(self._tops)
        unchanged = self._unchanged()
        for count, folder in enumerate(pending):  # which grows
            if count == self._most or (count > _UNHURRIED_FOLDERS and time.monotonic() > deadline):
                self._missed = set(pending[count:])
                return found
            known = self._listings.get(folder) if folder in unchanged else None
            if listing := known or self._look(folder):
                pending += listing.folders
                found += listing.found
        self._missed = set()
        return found

    @property
    def is_complete(self) -> bool:
        return not self._missed

    def has_missed(self, path: str) -> bool:
        """Tell whether the last search stopped short of a path that it would otherwise reach."""
        while path := path.rpartition("/")[0]:
            if path in self._missed:
                return True
            if path.rpartition("/")[2] in _SKIPPED_FOLDERS:
                break
        return False

    def _unchanged(self) -> Container[str]:
        """Return the folders that need no look."""
        return ()

    def _look(self, folder: str) -> _Listing | None:
        listing = self._listings.pop(folder, None)
        try:
            changed = os.lstat(folder).st_ctime_ns
            if listing is None or listing.changed_ns != changed:
                listing = self._list_folder(folder, changed, time.monotonic())
            elif not listing.is_settled:
                listing = self._list_folder(folder, changed, listing.since)
        except OSError:
            return None
        self._listings[folder] = listing
        return listing

    def _list_folder(self, folder: str, changed: int, since: float) -> _Listing:
        # A change within the same tick of the file system's clock would not show.
        tick = _FINE_TICK_SECONDS if changed % 10**9 else _COARSE_TICK_SECONDS
        is_old = time.time() - changed / 1e9 > _COARSE_TICK_SECONDS
        is_settled = is_old or time.monotonic() - since > tick
        with os.scandir(folder) as scanning:
            entries = list(scanning)
        start = folder.rstrip("/")
        folders = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
        inner = self._enter(start, folders)
        return _Listing(
            changed,
            since,
            is_settled,
            [f"{start}/{name}" for name in inner],
            [f"{start}/{name}" for name in self._select(start, [e.name for e in entries])],
        )

    def _enter(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name not in _SKIPPED_FOLDERS]


class WatchingFinder(PathFinder):
    """A search of one tree that, where the system can tell, looks only at what has changed."""

    def __init__(self, top: Path, select: Selector) -> None:
        super().__init__([top], select)
        self._watch: FolderWatch | None = None

    def _unchanged(self) -> Container[str]:
        if len(self._listings) > _UNWATCHED_FOLDERS:
            from quire.workspace.folder_watch import FolderWatch

            with suppress(OSError):
                self._watch = self._watch or FolderWatch(self._tops[0])
                return self._watch.unchanged()
        return ()

    def _look(self, folder: str) -> _Listing | None:
        if self._watch:
            with suppress(OSError):
                self._watch.add(folder)  # before the look, so that no change is missed
        return super()._look(folder)
