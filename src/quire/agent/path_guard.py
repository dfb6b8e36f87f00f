"""Enforcing, as a command makes each system call, the path rules that mounts cannot."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import NoReturn

from quire.safety.paths import Operation, PathPolicy, PathRule
from quire.workspace.interception import operations

_MAX_REFUSALS = 5
_MAKING = ("create", "write", "update", "append")
_WRITING_SECONDS = 1


class MadePaths:
    """The repositories, and files with a secret's name, that the sandbox's own commands have made.

    They hold nothing that a command could not read, and under a mask they could not be removed.
    """

    def __init__(self, is_of_interest: Callable[[str], bool]) -> None:
        self._is_of_interest = is_of_interest
        self._written: dict[str, float] = {}

    def note(self, operation: operations.Operation) -> None:
        path = operation.path
        if operation.action in _MAKING and self._is_of_interest(path.rpartition("/")[2]):
            if not os.path.lexists(path) or self.includes(path):
                self._written[path] = time.time()
        elif operation.destination and self._written:  # what arrives there may be anything
            inside = f"{operation.destination}/"
            self._written = {
                p: t for p, t in self._written.items() if not f"{p}/".startswith(inside)
            }

    def includes(self, path: str) -> bool:
        """Tell whether a command made a path, and nobody has put anything in it since."""
        if (written := self._written.get(path)) is None:
            return False
        with suppress(OSError):
            status = os.lstat(path)
            is_as_written = abs(status.st_mtime - written) < _WRITING_SECONDS
            return is_as_written or stat.S_ISDIR(status.st_mode)
        return False


class PathGuard:
    """A `CallGuard` that refuses what a policy does, and notes what commands make."""

    def __init__(
        self,
        policy: PathPolicy,
        made: MadePaths,
        *,
        pauses_reads: bool,
        secrets: PathPolicy,
        is_skipped: Callable[[str], bool],
        unmasked: Callable[[str], PathRule | None] | None = None,
    ) -> None:
        """The search for files that fit `secrets` does not look at a path that `is_skipped`.

        `unmasked` gives the rule that would hide a file, had that search found it.
        """
        self._made = made
        self.pauses_reads = pauses_reads or bool(unmasked)
        self.refusals: list[str] = []
        self._policy = policy
        self._secrets = secrets
        self._is_skipped = is_skipped
        self._unmasked = unmasked

    def check(self, operation: operations.Operation) -> None:
        for path, access in _accesses(operation) if self._policy.rules or self._unmasked else ():
            rule = self._policy.rule_against(path, access)
            if rule := rule or (self._unmasked and self._unmasked(path)):
                self._refuse(f"{access} {path}", rule)
        if operation.destination:
            self._keep_searchable(operation.path, operation.destination)
        if operation.action == "exchange":
            self._keep_searchable(operation.destination, operation.path)
        self._made.note(operation)

    def _keep_searchable(self, folder: str, destination: str) -> None:
        """Refuse to move a secret file, with its folder, to where it would not be hidden."""
        if self._is_skipped(folder) or not self._is_skipped(destination):
            return
        for path in _contents(folder):
            is_exempt = self._is_skipped(path) or self._made.includes(path)
            if rule := not is_exempt and self._secrets.rule_against(path, "read"):
                self._refuse(f"move {path} into {destination}, where it would not be hidden", rule)

    def _refuse(self, what: str, rule: PathRule) -> NoReturn:
        reason = f"A command may not {what}: {rule.key} ({rule.origin})."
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


def _contents(path: str) -> Iterator[str]:
    for folder, inner, files in () if os.path.islink(path) else os.walk(path):  # noqa: PTH114
        yield from (str(PurePath(folder, name)) for name in (*inner, *files))
