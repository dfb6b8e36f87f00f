"""Finding the other names of a file, all of which change when it is written."""

import os
import stat
from collections import defaultdict, deque
from contextlib import suppress
from functools import cached_property

from quire.workspace.undo.versions import Inode, inode_of

_MAX_LISTED = 200_000


class HardLinks:
    """The names of files that have several: those seen in a turn, and those in the project."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._seen = defaultdict[Inode, set[str]](set)

    def note(self, status: os.stat_result, *paths: str) -> None:
        """Remember names that a file has, or is about to have."""
        self._seen[inode_of(status)].update(paths)

    def other_names(self, path: str, status: os.stat_result) -> list[str]:
        """Return a file's other names, as far as they can be found."""
        if status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
            return []
        seen = self._seen[inode_of(status)]
        seen.add(path)
        names = {each for each in seen if _is_name_of(each, status)}
        if len(names) < status.st_nlink:
            names.update(each for each in self.listed(status.st_ino) if _is_name_of(each, status))
        return sorted(names - {path})

    def listed(self, inode: int) -> list[str]:
        """Return the names that the project had for an inode when it was first looked through."""
        return self._listing.get(inode, [])

    @cached_property
    def _listing(self) -> dict[int, list[str]]:
        """The project's files by inode, which their folders tell without a look at any file."""
        found: dict[int, list[str]] = {}
        folders = deque([self._root])
        while folders and len(found) < _MAX_LISTED:
            with suppress(OSError), os.scandir(folders.popleft()) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        found.setdefault(entry.inode(), []).append(entry.path)
                    elif entry.name != ".git":
                        folders.append(entry.path)
        return found


def _is_name_of(path: str, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.lstat(path), status) and os.path.realpath(path) == path
    return False
