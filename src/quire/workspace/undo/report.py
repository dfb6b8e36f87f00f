"""Describing a turn's changes and losses for people."""

from collections import defaultdict

from quire.core.text import format_count, format_list, format_size
from quire.workspace.undo.changes import Changes, PathChange
from quire.workspace.undo.coverage import EXCLUDED
from quire.workspace.undo.git_files import repository_of
from quire.workspace.undo.new_paths import IGNORED, OVER_BUDGET, OWN, REPOSITORY
from quire.workspace.undo.scanner import SPECIAL, TOO_LARGE, UNREADABLE
from quire.workspace.undo.versions import ABSENT

_MAX_UNGROUPED = 3
_MAX_LISTED = 30
_MAX_LINES = 200
_WHY_UNCOPIED = {
    IGNORED: "ignored by git",
    OVER_BUDGET: "beyond undo.maxFiles or undo.maxBytes",
    OWN: "Quire's own folder",
    REPOSITORY: "git's own data",
    TOO_LARGE: "over undo.maxFileBytes",
    EXCLUDED: "under undo.exclude",
    SPECIAL: "not a regular file",
    UNREADABLE: "unreadable",
}


def describe_uncopied(code: str) -> str:
    return _WHY_UNCOPIED.get(code, code)


def change_lines(changes: Changes, *, reverse: bool, sizes: bool = False) -> list[str]:
    """Describe, a line each, what happened to each path or, with `reverse`, what undo did.

    A repository's own files share a line, and so do many files of one folder that fared alike.
    """
    holders = {path.rpartition("/")[0] for path in changes}
    groups = defaultdict[tuple[str, str], Changes](dict)
    for path, change in changes.items():
        if repository := repository_of(path):
            groups[repository, ""][path] = change
        elif not (change.is_folder and path in holders):
            top = path.rpartition("/")[0] if path[0] == "/" else path.partition("/")[0]
            groups[top, _describe_action(change, reverse)][path] = change
    lines = []
    for (top, action), group in groups.items():
        if not action:
            lines.append((top, _repository_line(top, group, reverse)))
        elif len(group) > _MAX_LISTED:
            size = f", {format_size(sum(map(_size, group.values())))}" if sizes else ""
            lines.append((top, f"{action:<9} {top}/ ({len(group):,} files{size})"))
        else:
            lines += ((p, _line(p, change, reverse, sizes)) for p, change in group.items())
    return _truncate([line for _, line in sorted(lines)])


def build_output_line(changes: Changes, built: dict[str, str]) -> str:
    """Sum up the `built` changes, and name the folders that builds have to themselves."""
    if not built:
        return ""
    files = [changes[path] for path in built if not changes[path].is_folder]
    tops = set(built.values())
    folders = sorted(top for top in tops if top.endswith("/") and "CMakeFiles" not in top)
    places = [f"in {format_list(folders, 5)}"] * bool(folders)
    places += ["beside the sources"] * (len(tops) > len(folders))
    amount = f"{format_count(len(files), 'file')} ({format_size(sum(map(_size, files)))})"
    return f"Build output, not shown: {amount} {' and '.join(places)}."


def _line(path: str, change: PathChange, reverse: bool, sizes: bool) -> str:
    name = f"{path}/" if change.is_folder else path
    known = [
        format_size(v.size) for v in (change.before, change.after) if v.kind == "file" and v.mtime
    ]
    size = f" ({' to '.join(known)})" if sizes and known else ""
    return f"{_describe_action(change, reverse):<9} {name}{_describe_mode(change, reverse)}{size}"


def _repository_line(folder: str, changes: Changes, reverse: bool) -> str:
    head = changes.get(f"{folder}/HEAD")
    if head and ABSENT in (head.before, head.after):
        return f"{_describe_action(head, reverse):<9} {folder}/"
    names = (path.removeprefix(f"{folder}/") for path, c in changes.items() if not c.is_folder)
    known = [name for name in names if name in ("HEAD", "index") or name.startswith("refs/")]
    what = f" ({format_list(known, 5)})" if known else ""
    return f"{'restored' if reverse else 'changed':<9} {folder}/{what}"


def _size(change: PathChange) -> int:
    return change.after.size or change.before.size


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
