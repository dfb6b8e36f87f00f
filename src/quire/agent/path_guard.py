"""Enforcing, as a command makes each system call, the path rules that mounts cannot."""

import errno
import os
from collections.abc import Iterator
from pathlib import PurePath

from quire.safety.paths import Operation, PathPolicy
from quire.workspace.interception import operations

_MAX_REFUSALS = 5


class PathGuard:
    """A `CallGuard` that refuses what a policy does."""

    def __init__(self, policy: PathPolicy, *, pauses_reads: bool) -> None:
        self.pauses_reads = pauses_reads
        self.refusals: list[str] = []
        self._policy = policy

    def check(self, operation: operations.Operation) -> None:
        for path, access in _accesses(operation):
            if rule := self._policy.rule_against(path, access):
                reason = f"A command may not {access} {path}: {rule.key} ({rule.origin})."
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
