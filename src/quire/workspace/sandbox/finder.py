"""Finding the files to mask in a project, without listing all of it for each command."""

import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_FOLDERS = 10_000

# Installed packages are many, and the keys in them are for their own tests.
_PASSED_OVER = frozenset({".git", "node_modules", "site-packages", "__pycache__", "CMakeFiles"})
_CLOCK_SLACK_NS = 2 * 10**9


class _Listing(NamedTuple):
    changed_ns: int | None
    folders: list[str]
    found: list[str]


class PathFinder:
    """Looks breadth first, and lists a folder again only when it has changed."""

    def __init__(self, root: Path, wanted: Callable[[str], object]) -> None:
        self._root, self._wanted = str(root), wanted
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
                listing = self._listing(pending.popleft())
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

    def _listing(self, folder: str) -> _Listing:
        changed = os.lstat(folder).st_ctime_ns
        if (known := self._listings.get(folder)) and known.changed_ns == changed:
            return known
        # A change within the same tick of the file system's clock would not show.
        settled = time.time_ns() - changed > _CLOCK_SLACK_NS
        listing = _Listing(changed if settled else None, [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                if self._wanted(entry.path):
                    listing.found.append(entry.path)
                if entry.name not in _PASSED_OVER and entry.is_dir(follow_symlinks=False):
                    listing.folders.append(entry.path)
        self._listings[folder] = listing
        return listing
