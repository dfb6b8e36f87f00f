"""Finding the files to mask in a project, without listing all of it for each command."""

import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_FOLDERS = 10_000

# Installed packages are many, and the keys in them are for their own tests.
_SKIPPED_FOLDERS = frozenset({".git", "node_modules", "site-packages", "__pycache__", "CMakeFiles"})
_CLOCK_SLACK_NS = 2 * 10**9


class _Listing(NamedTuple):
    changed_ns: int | None
    folders: list[str]
    found: list[str]


class PathFinder:
    """A breadth-first search that lists a folder again only when it has changed."""

    def __init__(
        self, root: Path, wanted: Callable[[str], object], may_have: Callable[[str], bool]
    ) -> None:
        """`may_have` is given all of a folder's names at once, and can spare `wanted` from them."""
        self._may_have = may_have
        self._root = str(root)
        self._is_wanted = wanted
        self._listings: dict[str, _Listing] = {}
        self.warning: str | None = None

    def find(self) -> list[Path]:
        """Return the wanted paths."""
        found: list[str] = []
        pending = deque([self._root])
        for _ in range(MAX_FOLDERS):
            if not pending:
                break
            try:
                listing = self._list_folder(pending.popleft())
            except OSError:
                continue
            pending += listing.folders
            found += listing.found
        if pending:
            self.warning = (
                f"Only the {MAX_FOLDERS:,} shallowest folders are searched for secret files. "
                "List deeper ones by their path under zeroAccessPaths."
            )
        return list(map(Path, found))

    def _list_folder(self, folder: str) -> _Listing:
        changed = os.lstat(folder).st_ctime_ns
        if (known := self._listings.get(folder)) and known.changed_ns == changed:
            return known
        # A change within the same tick of the file system's clock would not show.
        settled = time.time_ns() - changed > _CLOCK_SLACK_NS
        with os.scandir(folder) as scanning:
            entries = list(scanning)
        folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        searched = entries if self._may_have("/".join([entry.name for entry in entries])) else []
        listing = _Listing(
            changed if settled else None,
            [entry.path for entry in folders if entry.name not in _SKIPPED_FOLDERS],
            [entry.path for entry in searched if self._is_wanted(entry.path)],
        )
        self._listings[folder] = listing
        return listing
