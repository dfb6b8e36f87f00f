"""Finding the secret files of the user's other projects."""

import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from quire.workspace.path_finder import PathFinder, Selector

_NEIGHBOUR_FOLDERS = 2_000
_NEIGHBOUR_FILES = 64
_NEIGHBOUR_SECONDS = 0.05
_REST = 500  # times as long as a search took


class NeighbourFinder(PathFinder):
    """A search for the `.env` files and SSH keys of other projects, in the home and next door.

    It is bounded in time, and the longer it takes, as on NFS, the more seldom it is repeated.
    """

    def __init__(self, root: Path, select: Selector) -> None:
        tops = [Path.home().resolve()]
        with suppress(OSError):
            if root.parent.parent != root.parent and root.parent.stat().st_uid == os.getuid():
                tops.insert(0, root.parent)
        self._others = {str(each) for each in (root, *tops)}
        self._found: list[str] = []
        self._next = 0.0

        def select_few(folder: str, names: Collection[str]) -> list[str]:
            return select(folder, [n for n in names if ".env" in n or n.startswith("id_")])

        outer = [top for top in dict.fromkeys(tops) if not top.is_relative_to(root)]
        super().__init__(outer, select_few, _NEIGHBOUR_FOLDERS)

    def find(self, deadline: float = math.inf) -> list[str]:
        if (started := time.monotonic()) >= self._next:
            found = super().find(min(deadline, started + _NEIGHBOUR_SECONDS))
            earlier = filter(os.path.lexists, self._found)  # a slow search may stop short of them
            self._found = list(dict.fromkeys([*found, *earlier]))[:_NEIGHBOUR_FILES]
            self._next = started + _REST * (time.monotonic() - started)
        return self._found

    def _enter(self, folder: str, names: list[str]) -> list[str]:
        if "conda-meta" in names:
            return []
        plain = (name for name in super()._enter(folder, names) if not name.startswith("."))
        return [name for name in plain if f"{folder}/{name}" not in self._others]
