"""Finding what a turn changed that undo cannot restore, because no snapshot holds it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quire.workspace.git import git_folder
from quire.workspace.snapshots.changes import Changes, changes_in_spans, spans_of
from quire.workspace.snapshots.log import TurnLog
from quire.workspace.snapshots.new_paths import CACHES, OWN, REPOSITORY, is_in_git_folder
from quire.workspace.snapshots.report import describe_uncopied
from quire.workspace.snapshots.store import SnapshotStore

_MAX_EXAMINED = 100_000
"""The most entries to examine in each folder that has no copy."""

_CLOCK_TICK_SECONDS = 0.01
_GIT_STATE = ("HEAD", "logs/HEAD", "index", "refs/stash")


def find_losses(store: SnapshotStore, log: TurnLog, changes: Changes) -> dict[str, str]:
    """Return, for each path that cannot be restored, what happened and why it has no copy.

    What came or went is certain. What changed is told by file times, which a later change hides.
    """
    outcomes: dict[str, tuple[str, str]] = {}
    spans = list(spans_of(log.marks))
    uncopied: dict[str, str] = {}
    for snapshot in {start.snapshot for start, _ in spans}:
        uncopied |= store.notes(snapshot).uncopied
    if git_folder(store.root):
        uncopied[".git"] = REPOSITORY  # which may be above the project
    for path, reason in uncopied.items():
        times = list(_change_times(store.root, path, reason, changes)) if reason else []
        if any(a.time - _CLOCK_TICK_SECONDS <= t <= b.time for t in times for a, b in spans):
            outcomes[path] = "changed", reason
        elif changes and reason != REPOSITORY and max(times, default=0) > spans[-1][1].time:
            outcomes[path] = "changed since, and perhaps then", reason
    for path, change in changes.items():
        if change.before.kind == "uncopied" and change.after.kind == "absent":
            outcomes[path] = "deleted", change.before.content
        elif change.after.kind == "uncopied" and change.before.kind == "absent":
            outcomes[path] = "created", change.after.content
    lost = {path: "outside the project" for mark in log.marks for path in mark.outside}
    lost |= {
        p: f"{what}; {describe_uncopied(why)}" for p, (what, why) in outcomes.items() if why != OWN
    }
    return {p: lost[p] for p in sorted(lost) if _is_worth_reporting(p)}


async def find_sole_copies(
    store: SnapshotStore, log: TurnLog, changes: Changes, lost: dict[str, str]
) -> list[str]:
    """Return the new files that may be the only copy of something that was moved or packed."""
    if all(map(is_in_git_folder, lost)):
        return []
    created = {p for p, c in changes.items() if c.before.kind == "absent" and not c.is_folder}
    suspects: set[str] = set()
    async for start, _, during in changes_in_spans(store, log.marks):
        absent = {p: c.before for p, c in during.items() if c.after.kind == "absent"}
        gone = (path for path, before in absent.items() if before.kind == "uncopied")
        has_deleted = any(map(_is_worth_reporting, gone))
        for path in created & during.keys():
            with suppress(OSError):  # a file that was moved is older than the command
                if (
                    has_deleted
                    or (store.root / path).lstat().st_mtime < start.time - _CLOCK_TICK_SECONDS
                ):
                    suspects.add(path)
    known = {change.before.content for change in changes.values()}
    return [path for path in suspects if changes[path].after.content not in known]


def _is_worth_reporting(path: str) -> bool:
    return CACHES.isdisjoint(path.split("/"))


def _change_times(root: Path, path: str, reason: str, changes: Changes) -> Iterator[float]:
    """Yield the change times under a path, skipping files that `write` and `edit` copied."""
    if reason == REPOSITORY:
        folder = git_folder((root / path).parent)
        inside = iter([folder / name for name in _GIT_STATE] if folder else ())
    else:
        copied = {root / name for name, change in changes.items() if change.is_restorable}
        inside = (each for each in _walk(root / path) if each not in copied)
    for each in islice(inside, _MAX_EXAMINED):
        with suppress(OSError):
            yield each.lstat().st_ctime


def _walk(path: Path) -> Iterator[Path]:
    yield path
    for folder, inner, names in () if path.is_symlink() else os.walk(path):
        inner[:] = set(inner) - CACHES
        yield from (Path(folder, name) for name in (*inner, *names))
