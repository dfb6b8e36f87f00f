"""Enforcing, as a command makes each system call, the path rules that mounts cannot."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NoReturn

from quire.safety.paths import Operation, PathPolicy, PathRule
from quire.workspace.interception import operations
from quire.workspace.undo.versions import Inode, inode_of

_MAX_REFUSALS = 5
_MAKING = ("create", "write", "update", "append")
_WRITING_SECONDS = 1


class MadePaths:
    """The repositories, and files with a secret's name, that the sandbox's own commands have made.

    They hold nothing that a command could not read, and under a mask they could not be removed.
    """

    def __init__(self, is_of_interest: Callable[[str], bool]) -> None:
        self.is_of_interest = is_of_interest
        self._written: dict[str, float] = {}
        self._admitted: dict[Inode, int] = {}

    def admit(self, path: str) -> None:
        """Count a file that commands can read as made, wherever it goes, until it changes."""
        with suppress(OSError):
            status = os.lstat(path)
            self._admitted[inode_of(status)] = status.st_ctime_ns

    def note(self, operation: operations.Operation) -> None:
        path = operation.path
        if operation.action in _MAKING and self.is_of_interest(path.rpartition("/")[2]):
            if not os.path.lexists(path) or self.includes(path):
                self._written[path] = time.time()
        elif operation.destination and self._written:  # what arrives there may be anything
            inside = f"{operation.destination}/"
            self._written = {
                p: t for p, t in self._written.items() if not f"{p}/".startswith(inside)
            }

    def includes(self, path: str) -> bool:
        """Tell whether a command made a path, and nobody has put anything in it since."""
        if (written := self._written.get(path)) is None and not self._admitted:
            return False
        with suppress(OSError):
            status = os.lstat(path)
            if self._admitted.get(inode_of(status)) == status.st_ctime_ns:
                return True
            return written is not None and (
                abs(status.st_mtime - written) < _WRITING_SECONDS or stat.S_ISDIR(status.st_mode)
            )
        return False


class PathGuard:
    """A `CallGuard` that refuses what a policy does, and notes what commands make."""

    def __init__(
        self,
        policy: PathPolicy,
        made: MadePaths,
        *,
        pauses_reads: bool,
        hidden: Iterable[Path],
        is_sought: Callable[[str], bool],
        unmasked: Callable[[str], PathRule | None] | None = None,
    ) -> None:
        """The `hidden` files have mounts, and would get them again at a path that `is_sought`.

        `unmasked` gives the rule that would hide a file, had the search for secrets found it.
        """
        self._made = made
        self.pauses_reads = pauses_reads or bool(unmasked)
        self.refusals: list[str] = []
        self._policy = policy
        self._hidden = set(filter(None, map(_inode, hidden)))
        self._is_sought = is_sought
        self._unmasked = unmasked

    def check(self, operation: operations.Operation) -> None:
        for path, access in _accesses(operation) if self._policy.rules or self._unmasked else ():
            rule = self._policy.rule_against(path, access)
            if rule := rule or (self._unmasked and self._unmasked(path)):
                self._refuse(f"A command may not {access} {path}: {rule.key} ({rule.origin}).")
        if operation.destination:
            self._follow_move(operation.path, operation.destination)
        if operation.action == "exchange":
            self._follow_move(operation.destination, operation.path)
        self._made.note(operation)

    def _follow_move(self, folder: str, destination: str) -> None:
        """Keep hidden what is hidden in a folder that moves, and readable what is not sought."""
        for path in _contents(folder) if os.path.isdir(folder) else ():  # noqa: PTH112
            if not self._made.is_of_interest(path.rpartition("/")[2]):
                continue
            if _inode(path) in self._hidden:
                if not self._is_sought(destination + path.removeprefix(folder)):
                    self._refuse(
                        f"A command may not move {path} to {destination}, where it would not be "
                        "hidden. Move the other files singly, or ask the user to move it."
                    )
            elif not self._is_sought(path):
                self._made.admit(path)

    def _refuse(self, reason: str) -> NoReturn:
        if reason not in self.refusals and len(self.refusals) < _MAX_REFUSALS:
            self.refusals.append(reason)
        raise PermissionError(errno.EACCES, reason)


def _accesses(operation: operations.Operation) -> Iterator[tuple[str, Operation]]:
    """Yield what a call does to each path. To move a folder is to delete what is in it."""
    action, path, destination, _ = operation
    if action == "read":
        yield path, "read"
    elif action in ("unlink", "rename", "rename_to_new", "exchange"):
        if os.path.lexists(path):
            yield path, "delete"
        if destination:
            yield destination, "write"
            for folder in (path, destination) if action == "exchange" else (path,):
                yield from ((inside, "delete") for inside in _contents(folder))
    elif action != "create" or not os.path.lexists(path):  # as `mkdir -p` needs its own error
        yield from ((each, "write") for each in (path, destination) if each)


def _inode(path: str | Path) -> Inode | None:
    with suppress(OSError):
        return inode_of(os.lstat(path))
    return None


def _contents(path: str) -> Iterator[str]:
    for folder, inner, files in () if os.path.islink(path) else os.walk(path):  # noqa: PTH114
        yield from (str(PurePath(folder, name)) for name in (*inner, *files))
