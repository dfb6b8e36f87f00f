"""The differences between snapshots, path by path, and the net change of a turn."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise, zip_longest
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.workspace.git import tree_entries
from quire.workspace.snapshots.log import SnapshotMark
from quire.workspace.snapshots.new_paths import path_and_parents
from quire.workspace.snapshots.scanner import usual_mode
from quire.workspace.snapshots.store import Snapshot, SnapshotError, SnapshotNotes, SnapshotStore

_LINK_MODE = "120000"
_MOMENT_SECONDS = 1
_SPANS_AT_ONCE = 200


class FileVersion(Record, frozen=True):
    """The state of a path. `content` is an object's id, or the code for why it is `uncopied`."""

    kind: Literal["absent", "file", "link", "folder", "uncopied"] = "absent"
    content: str = ""
    mode: int = 0

    @property
    def git_mode(self) -> str:
        return _LINK_MODE if self.kind == "link" else "100755" if self.mode & 0o100 else "100644"


class PathChange(Record, frozen=True):
    """A change to one path.

    `shared` says that the user may have had a part in it. `inode` is that of a hard link, before.
    """

    before: FileVersion
    after: FileVersion
    shared: bool = False
    inode: int | None = None

    @property
    def is_folder(self) -> bool:
        return {self.before.kind, self.after.kind} <= {"folder", "absent"}

    @property
    def is_restorable(self) -> bool:
        """Whether it can be undone. A path with no copy is removed only to put something back."""
        kinds = (self.before.kind, self.after.kind)
        return kinds[0] != "uncopied" and kinds != ("absent", "uncopied")


Changes = dict[str, PathChange]
_TreeDiff = tuple[dict[str, str], dict[str, str]]
"""The git mode and object of each path that differs, in the older tree and in the newer."""


async def net_changes(store: SnapshotStore, marks: Iterable[SnapshotMark]) -> Changes:
    """Combine what changed while the turn was at work, leaving out what changed in its pauses."""
    net: Changes = {}
    async for start, end, changes in changes_in_spans(store, marks):
        # What changes in a moment is taken for the turn's, as it is while a command runs.
        is_long = end.time - start.time > _MOMENT_SECONDS
        is_open_to_user = start.then == "shared" or (start.then == "jobs" and is_long)
        for path, change in changes.items():
            if change.before.kind == "uncopied" and change.after.kind != "absent":
                continue  # it was there before, and is only copied from now on
            first = net.get(path, replace(change, after=change.before))
            overlapped = is_open_to_user or path in end.shared
            shared = first.shared or overlapped or first.after != change.before
            net[path] = replace(first, after=change.after, shared=shared)
    return {path: net[path] for path in sorted(net) if net[path].before != net[path].after}


def spans_of(marks: Iterable[SnapshotMark]) -> Iterator[tuple[SnapshotMark, SnapshotMark]]:
    """Yield the start and end of each stretch in which a turn was at work."""
    return ((start, end) for start, end in pairwise(marks) if start.then != "idle")


async def changes_in_spans(
    store: SnapshotStore, marks: Iterable[SnapshotMark]
) -> AsyncIterator[tuple[SnapshotMark, SnapshotMark, Changes]]:
    """Yield each span that changed anything. They are batched, as a long turn has very many."""
    spans = ((start, end) for start, end in spans_of(marks) if start.snapshot != end.snapshot)
    while batch := list(islice(spans, _SPANS_AT_ONCE)):
        found = await _diff_trees(store, [(start.snapshot, end.snapshot) for start, end in batch])
        for (start, end), entries in zip(batch, found, strict=True):
            yield start, end, await _build_changes(store, start.snapshot, end.snapshot, entries)


async def changes_between(store: SnapshotStore, old: Snapshot, new: Snapshot) -> Changes:
    if old == new:
        return {}
    (entries,) = await _diff_trees(store, [(old, new)])
    return await _build_changes(store, old, new, entries)


async def _diff_trees(
    store: SnapshotStore, pairs: Sequence[tuple[Snapshot, Snapshot]]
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
        raise SnapshotError(f"A snapshot in {store.folder} is damaged: a tree is missing.")
    return found


async def _build_changes(
    store: SnapshotStore, old: Snapshot, new: Snapshot, entries: _TreeDiff
) -> Changes:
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
    changes = {
        path: PathChange(
            version_at(path, entries[0], notes[0]),
            version_at(path, entries[1], notes[1]),
            inode=notes[0].inodes.get(path),
        )
        for path in paths
    }
    return {path: change for path, change in changes.items() if change.before != change.after}


def version_at(path: str, entries: Mapping[str, str], notes: SnapshotNotes) -> FileVersion:
    """Return the state of a path in a snapshot, given its tree's entries and its notes."""
    git_mode, _, content = entries.get(path, "000000").partition(" ")
    if git_mode == _LINK_MODE:
        return FileVersion("link", content)
    if git_mode != "000000":
        usual = usual_mode(git_mode.endswith("755"), notes.umask)
        return FileVersion("file", content, notes.modes.get(path, usual))
    if path in notes.folders:
        return FileVersion("folder", mode=notes.folders[path])
    reason = next((notes.uncopied[p] for p in path_and_parents(path) if p in notes.uncopied), None)
    return FileVersion("uncopied", reason) if reason else FileVersion()


def _differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    return (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
