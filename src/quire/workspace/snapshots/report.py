"""Describing a turn's changes and losses for people."""

from collections import defaultdict

from quire.workspace.snapshots.changes import PathChange
from quire.workspace.snapshots.new_paths import IGNORED, OVER_BUDGET, OWN, REPOSITORY
from quire.workspace.snapshots.scanner import SPECIAL, TOO_LARGE, UNREADABLE

_MAX_UNGROUPED = 3
_MAX_LINES = 200
_WHY_UNCOPIED = {
    IGNORED: "ignored by git",
    OVER_BUDGET: "beyond undo.maxFiles or undo.maxBytes",
    OWN: "Quire's own folder",
    REPOSITORY: "git's own data",
    TOO_LARGE: "over undo.maxFileBytes",
    SPECIAL: "not a regular file",
    UNREADABLE: "unreadable",
}


def describe_uncopied(code: str) -> str:
    return _WHY_UNCOPIED.get(code, code)


def change_lines(changes: dict[str, PathChange], *, reverse: bool) -> list[str]:
    """Describe, a line each, what happened to each path or, with `reverse`, what undo did."""
    folders_with_files = {path.rpartition("/")[0] for path in changes}
    lines = [
        f"{_describe_action(change, reverse):<9} {path}{'/' if change.is_folder else ''}"
        + _describe_mode(change, reverse)
        for path, change in changes.items()
        if not (change.is_folder and path in folders_with_files)
    ]
    return _truncate(lines)


def loss_lines(lost: dict[str, str], heading: str) -> list[str]:
    """Describe what cannot be restored. Many paths with one reason and folder share a line."""
    groups = defaultdict[tuple[str, str], list[str]](list)
    for path, reason in lost.items():
        groups[path.partition("/")[0], reason].append(path)
    lines = [
        f"{name} ({reason})"
        for (top, reason), paths in groups.items()
        for name in (paths if len(paths) <= _MAX_UNGROUPED else [f"{len(paths)} paths in {top}/"])
    ]
    return [heading, *(f"  {line}" for line in _truncate(lines))] if lost else []


def _truncate(lines: list[str]) -> list[str]:
    excess = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"and {excess:,} more"] if excess > 0 else lines


def _describe_action(change: PathChange, reverse: bool) -> str:
    if reverse:
        return "removed" if change.before.kind == "absent" else "restored"
    if change.before.kind == "absent":
        return "created"
    return "deleted" if change.after.kind == "absent" else "changed"


def _describe_mode(change: PathChange, reverse: bool) -> str:
    old, new = (change.after, change.before) if reverse else (change.before, change.after)
    differs = old.kind == new.kind and old.mode != new.mode
    return f" (mode {old.mode:o} to {new.mode:o})" if differs else ""
