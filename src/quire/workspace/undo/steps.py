"""Breaking an operation into what it does to each path, by every name and in every subfolder."""

import os
import stat
from collections.abc import Iterator

from quire.workspace.interception.operations import Action, Operation
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.git_files import is_object
from quire.workspace.undo.hard_links import HardLinks
from quire.workspace.undo.versions import status_of

WRITES = ("write", "update", "append", "stop_appending")
"""The actions that can change a file's content where it is."""

Step = tuple[str, Action]


class StepFinder:
    """Finds the steps of one turn's operations."""

    def __init__(self, root: str) -> None:
        self.scratch: set[str] = set()
        """What the turn has made in temporary folders."""
        self._links = HardLinks(root)

    def steps(self, operation: Operation, coverage: Coverage) -> Iterator[Step]:
        """Yield each path that an operation changes, with what happens to it."""
        action, path, destination, _ = operation
        if not destination:
            is_in_place = action in (*WRITES, "metadata") and not is_object(path)
            if is_in_place and (status := status_of(path)):
                names = self._links.other_names(path, status)
                yield from ((n, action) for n in names if coverage.zone(n).kind != "reserved")
            yield path, action
            return
        status, replaced = status_of(path), status_of(destination)
        if not status or (replaced and action in ("link", "rename_to_new")):
            return
        if action == "link":
            self._links.note(status, path, destination)
            yield destination, "create"
        elif not (replaced and os.path.samestat(status, replaced)):
            if not self._is_scratch(path, coverage):
                self.scratch.discard(destination)
            yield destination, "rename" if action == "exchange" else "unlink"
            moves = [(each, destination + each.removeprefix(path)) for each in _tree(path)]
            if action == "exchange":
                moves += ((e, path + e.removeprefix(destination)) for e in _tree(destination))
            own = {old for old, _ in moves if self._is_scratch(old, coverage)}
            for old, new in moves:
                yield from self._move(old, new, coverage, old in own, is_top=old == path)

    def _move(
        self, old: str, new: str, coverage: Coverage, is_own: bool, *, is_top: bool
    ) -> Iterator[Step]:
        if (status := status_of(old)) and status.st_nlink > 1:
            self._links.note(status, new)
        if not is_own and coverage.zone(new).kind == "exempt":
            yield old, "unlink"  # there it would be out of sight
            return
        # A folder's files are only named. One small file is copied, to be safe from the user.
        yield old, "rename" if is_top else "metadata"
        if not is_own:
            self.scratch.discard(new)
        yield new, "create" if is_own else "metadata"

    def _is_scratch(self, path: str, coverage: Coverage) -> bool:
        return path in self.scratch or coverage.zone(path).kind == "exempt"


def _tree(top: str) -> Iterator[str]:
    """Yield a path and all that is under it."""
    yield top
    is_folder = (status := status_of(top)) and stat.S_ISDIR(status.st_mode)
    for folder, folders, files in os.walk(top) if is_folder else ():
        yield from (f"{folder}/{name}" for name in (*folders, *files))
