"""The fallback's view of a turn: what differs between its snapshots, and what they lack."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, pairwise, zip_longest
from pathlib import Path

from quire.workspace.git import git_folder, tree_entries
from quire.workspace.undo.build_files import CACHES, is_in_cache
from quire.workspace.undo.log import SnapshotMark
from quire.workspace.undo.new_paths import OWN, REPOSITORY, is_in_git_folder, path_and_parents
from quire.workspace.undo.scanner import usual_mode
from quire.workspace.undo.store import Snapshot, SnapshotNotes, UndoStore, UndoStoreError
from quire.workspace.undo.versions import ABSENT, FileVersion

_LINK_MODE = "120000"
_SLICES_AT_ONCE = 200
_MAX_EXAMINED = 100_000
"""The most entries to examine in each folder that has no copy."""
_CLOCK_TICK_SECONDS = 0.01
_GIT_STATE = ("HEAD", "logs/HEAD", "index", "refs/stash")

Differences = dict[str, tuple[FileVersion, FileVersion]]
"""Each path that differs between two snapshots, as it is in the older and in the newer."""
_TreeDiff = tuple[dict[str, str], dict[str, str]]
"""The git mode and object of each path that differs, in the older tree and in the newer."""


def busy_slices(marks: Iterable[SnapshotMark]) -> list[tuple[SnapshotMark, SnapshotMark]]:
    """Return the start and the end of each stretch in which a turn was at work."""
    return [(start, end) for start, end in pairwise(marks) if start.then != "idle"]


async def differences_in_slices(
    store: UndoStore, marks: Iterable[SnapshotMark]
) -> AsyncIterator[tuple[SnapshotMark, SnapshotMark, Differences]]:
    """Yield each slice that changed anything. They are batched, as a long turn has very many."""
    slices = (each for each in busy_slices(marks) if each[0].snapshot != each[1].snapshot)
    while batch := list(islice(slices, _SLICES_AT_ONCE)):
        found = await _diff_trees(store, [(start.snapshot, end.snapshot) for start, end in batch])
        for (start, end), entries in zip(batch, found, strict=True):
            yield start, end, await _differences(store, start.snapshot, end.snapshot, entries)


async def differences_between(store: UndoStore, old: Snapshot, new: Snapshot) -> Differences:
    if old == new:
        return {}
    (entries,) = await _diff_trees(store, [(old, new)])
    return await _differences(store, old, new, entries)


async def _diff_trees(
    store: UndoStore, pairs: Sequence[tuple[Snapshot, Snapshot]]
) -> list[_TreeDiff]:
    """Diff pairs of trees in one call. Git echoes each input line before that pair's fields."""
    lines = "".join(f"{old.tree} {new.tree}\n" for old, new in pairs).encode()
    output = await store.output("diff-tree", "--stdin", "-r", "-z", "--no-renames", stdin=lines)
    raw = os.fsdecode(output).split("\0")
    found = list[_TreeDiff]()
    for field, path in zip_longest(raw[::2], raw[1::2]):
        *repeated, summary = field.split("\n")
        found += (({}, {}) for _ in repeated)
        if summary:
            old_mode, new_mode, old_id, new_id, _ = summary[1:].split()
            found[-1][0][path] = f"{old_mode} {old_id}"
            found[-1][1][path] = f"{new_mode} {new_id}"
    if len(found) < len(pairs):  # it passes over what it cannot read, and still succeeds
        raise UndoStoreError(f"A snapshot in {store.folder} is damaged: a tree is missing.")
    return found


async def _differences(
    store: UndoStore, old: Snapshot, new: Snapshot, entries: _TreeDiff
) -> Differences:
    before = store.notes(old)
    notes = before, before if new.notes == old.notes else store.notes(new)
    if chmodded := set(_differing_keys(notes[0].modes, notes[1].modes)) - entries[0].keys():
        same = await tree_entries(store, new.tree)
        for side in entries:
            side |= {path: same[path] for path in chmodded & same.keys()}
    paths = {
        *entries[0],
        *_differing_keys(notes[0].folders, notes[1].folders),
        *_differing_keys(*({p: r for p, r in each.uncopied.items() if r} for each in notes)),
    }
    both = {
        p: (_version(p, entries[0], notes[0]), _version(p, entries[1], notes[1])) for p in paths
    }
    return {path: pair for path, pair in both.items() if not pair[0].matches(pair[1])}


def _version(path: str, entries: Mapping[str, str], notes: SnapshotNotes) -> FileVersion:
    """Return the state of a path in a snapshot, given its tree's entries and its notes."""
    git_mode, _, content = entries.get(path, "000000").partition(" ")
    if git_mode == _LINK_MODE:
        return FileVersion("link", content)
    if git_mode != "000000":
        mode = notes.modes.get(path, usual_mode(git_mode.endswith("755"), notes.umask))
        inode = notes.inodes.get(path, 0)
        return FileVersion("file", content, mode, inode=inode, names=2 if inode else 1)
    if path in notes.folders:
        return FileVersion("folder", mode=notes.folders[path])
    reason = next((notes.uncopied[p] for p in path_and_parents(path) if p in notes.uncopied), None)
    return FileVersion("uncopied", reason) if reason else ABSENT


def _differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    return (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))


def changed_without_a_copy(
    store: UndoStore, marks: Sequence[SnapshotMark], restorable: set[str]
) -> dict[str, tuple[str, str]]:
    """Return what may have happened to each path that the snapshots lack, and why they do.

    It is told by file times, which a later change hides.
    """
    if not (slices := busy_slices(marks)):
        return {}
    uncopied: dict[str, str] = {}
    for snapshot in {start.snapshot for start, _ in slices}:
        uncopied |= store.notes(snapshot).uncopied
    if git_folder(store.root):
        uncopied[".git"] = REPOSITORY  # which may be above the project
    outcomes = {}
    for path, reason in uncopied.items():
        if not reason or reason == OWN or is_in_cache(path):
            continue
        times = list(_change_times(store.root, path, reason, restorable))
        if any(a.time - _CLOCK_TICK_SECONDS <= t <= b.time for t in times for a, b in slices):
            outcomes[path] = "changed", reason
        elif restorable and reason != REPOSITORY and max(times, default=0) > slices[-1][1].time:
            outcomes[path] = "changed since, and perhaps then", reason
    return outcomes


async def find_sole_copies(store: UndoStore, marks: Sequence[SnapshotMark]) -> set[str]:
    """Return the new files that may be all that is left of uncopied data, as after gzip."""
    suspects: dict[str, FileVersion] = {}
    known = set[str]()
    async for start, _, found in differences_in_slices(store, marks):
        known.update(before.content for before, _ in found.values())
        has_deleted = any(
            (old.kind, new) == ("uncopied", ABSENT) and not (is_in_cache(p) or is_in_git_folder(p))
            for p, (old, new) in found.items()
        )
        for path, (old, new) in found.items():
            with suppress(OSError):  # a file that was moved is older than the command
                age = start.time - (store.root / path).lstat().st_mtime
                if (
                    old == ABSENT
                    and new.kind != "folder"
                    and (has_deleted or age > _CLOCK_TICK_SECONDS)
                ):
                    suspects[path] = new
    return {path for path, version in suspects.items() if version.content not in known}


def _change_times(root: Path, path: str, reason: str, restorable: set[str]) -> Iterator[float]:
    """Yield the change times under a path, skipping files that were saved some other way."""
    if reason == REPOSITORY:
        folder = git_folder((root / path).parent)
        inside = iter([folder / name for name in _GIT_STATE] if folder else ())
    else:
        inside = _walk(root / path)
    copied = {root / name for name in restorable}
    for each in islice(inside, _MAX_EXAMINED):
        with suppress(OSError):
            if each not in copied:
                yield each.lstat().st_ctime


def _walk(path: Path) -> Iterator[Path]:
    yield path
    for folder, inner, names in () if path.is_symlink() else os.walk(path):
        inner[:] = set(inner) - CACHES
        yield from (Path(folder, name) for name in (*inner, *names))
