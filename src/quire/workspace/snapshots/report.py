"""A turn's changes in words."""

from collections import defaultdict

from quire.workspace.snapshots.changes import PathChange
from quire.workspace.snapshots.newcomers import IGNORED, OVER_BUDGET, OWN, REPOSITORY
from quire.workspace.snapshots.scanner import SPECIAL, TOO_LARGE, UNREADABLE

_MOST_APART = 3
_MOST = 200
_WHY_UNCOPIED = {
    IGNORED: "ignored by git",
    OVER_BUDGET: "beyond undo.maxFiles or undo.maxBytes",
    OWN: "Quire's own folder",
    REPOSITORY: "git's own data",
    TOO_LARGE: "over undo.maxFileBytes",
    SPECIAL: "not a regular file",
    UNREADABLE: "unreadable",
}


def why_uncopied(code: str) -> str:
    return _WHY_UNCOPIED.get(code, code)


def change_lines(changes: dict[str, PathChange], *, reverse: bool) -> list[str]:
    """Say, a line each, what happened to each path or, with `reverse`, what undoing it did."""
    folders_with_files = {path.rpartition("/")[0] for path in changes}
    lines = [
        f"{_verb(change, reverse):<9} {path}{'/' if change.is_folder else ''}"
        + _mode(change, reverse)
        for path, change in changes.items()
        if not (change.is_folder and path in folders_with_files)
    ]
    return lines[:_MOST] + ([f"and {len(lines) - _MOST:,} more"] if len(lines) > _MOST else [])


def loss_lines(lost: dict[str, str], heading: str) -> list[str]:
    """Many paths that are lost for one reason within one folder take one line."""
    groups = defaultdict[tuple[str, str], list[str]](list)
    for path, reason in lost.items():
        groups[path.partition("/")[0], reason].append(path)
    lines = [
        f"  {name} ({reason})"
        for (top, reason), paths in groups.items()
        for name in (paths if len(paths) <= _MOST_APART else [f"{len(paths)} paths in {top}/"])
    ]
    more = [f"  and {len(lines) - _MOST:,} more"] if len(lines) > _MOST else []
    return [heading, *lines[:_MOST], *more] if lost else []


def _verb(change: PathChange, reverse: bool) -> str:
    if reverse:
        return "removed" if change.before.kind == "absent" else "restored"
    if change.before.kind == "absent":
        return "created"
    return "deleted" if change.after.kind == "absent" else "changed"


def _mode(change: PathChange, reverse: bool) -> str:
    old, new = (change.after, change.before) if reverse else (change.before, change.after)
    differs = old.kind == new.kind and old.mode != new.mode
    return f" (mode {old.mode:o} to {new.mode:o})" if differs else ""
