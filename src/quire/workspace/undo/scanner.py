"""Snapshots: copies of the project's files, of which only what differs from the last is read.

They serve where writes cannot be intercepted, and wherever a copy of the project is needed.
"""

import asyncio
import os
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from quire.core.records import new_id
from quire.storage.owners import this_process
from quire.workspace.undo.new_paths import (
    REPOSITORY,
    NewPathClassifier,
    is_in_git_folder,
    path_and_parents,
)
from quire.workspace.undo.store import Snapshot, SnapshotNotes, UndoStore, UndoStoreError

# More codes for why a path has no copy.
TOO_LARGE = "tooLarge"
SPECIAL = "special"
UNREADABLE = "unreadable"

_ATTEMPTS = 10
_MIN_FILES_TO_PACK = 500  # files, from which they go into one pack and not into a file each
_SYNCED = ("-c", "core.fsync=loose-object,pack,pack-metadata", "-c", "core.fsyncMethod=batch")
_CLOCK_SLACK_NS = 2 * 10**9

Statuses = dict[str, os.stat_result | None]


class TreeScanner:
    """Takes snapshots with an index of its own, which starts as a copy of the last one saved."""

    def __init__(self, store: UndoStore) -> None:
        self._store = store
        self._classifier = NewPathClassifier(store)
        self._index = store.folder / "work" / f"{this_process()}.{new_id()}"
        self._sizes: dict[str, int] = {}
        self._recent: dict[str, int] = {}
        """The change time of each file that is too new for git to notice another change."""
        self._notes = SnapshotNotes(umask=_umask())
        self._tree = ""

    async def take(self) -> Snapshot:
        """Save the project."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                return await self._take(is_last_try=not attempts_left)
            except (UndoStoreError, OSError):  # a job may remove a file while git reads it
                self._tree = ""
                if not attempts_left:
                    raise
        raise AssertionError

    @property
    def uncopied(self) -> dict[str, str]:
        """What the last snapshot left out, and why."""
        return self._notes.uncopied

    def forget_ignored(self) -> None:
        """Forget what is ignored, which the user may have changed."""
        if self._tree:
            self._classifier.forget()

    def close(self) -> None:
        """Save the index, for the next scanner to start from."""
        with suppress(OSError):
            self._index.replace(self._store.folder / "index")

    async def _take(self, *, is_last_try: bool) -> Snapshot:
        if not (self._tree and self._index.exists()):
            await self._open(checks_objects=is_last_try)
        self._notes.uncopied.clear()
        await self._update(await self._find_changes())
        return Snapshot(self._tree, self._store.save_notes(self._notes))

    async def _open(self, *, checks_objects: bool) -> None:
        self._store.create()
        self._classifier.forget()
        if self._store.drop_damaged_objects(reads=checks_objects):  # then all is read again
            for index in (self._store.folder / "index", self._index):
                index.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # with its time, by which git judges what to trust
            shutil.copy2(self._store.folder / "index", self._index)
        names = await self._store.fields("ls-files", "-z", index=self._index)
        self._notes = SnapshotNotes(umask=self._notes.umask)
        self._sizes = dict.fromkeys(names, 0)
        self._tree = ""
        parents = {name.rpartition("/")[0] for name in names}
        folders = {above for parent in parents for above in path_and_parents(parent)}
        self._notes.folders.update(dict.fromkeys(folders, 0))
        for path, status in self._statuses(names).items():
            if status and not stat.S_ISDIR(status.st_mode):
                self._record_file(path, status)

    async def _find_changes(self) -> Statuses:
        changed, others = await asyncio.gather(
            self._store.fields("diff-files", "--name-only", "-z", index=self._index),
            self._store.fields("ls-files", "--others", "--directory", "-z", index=self._index),
        )
        statuses = self._statuses({*changed, *self._notes.folders})
        for path, status in self._statuses(self._recent).items():
            if status is None or status.st_ctime_ns != self._recent[path]:
                statuses[path] = status
            elif time.time_ns() - status.st_ctime_ns > _CLOCK_SLACK_NS:
                del self._recent[path]
        tops = [name.removesuffix("/") for name in others]
        tops += [p for p in changed if (now := statuses[p]) and stat.S_ISDIR(now.st_mode)]
        if any(path.endswith(".gitignore") for path in (*changed, *tops)):
            self._classifier.forget()
        limits = self._store.limits
        room = limits.max_files - len(self._sizes), limits.max_bytes - sum(self._sizes.values())
        new = await self._classifier.classify(tops, *room)
        repositories = (f"{folder}/.git".lstrip("/") for folder in ("", *self._notes.folders))
        self._notes.uncopied.update(new.uncopied)
        present = (path for path in repositories if os.access(self._absolute(path), os.F_OK))
        self._notes.uncopied.update(dict.fromkeys(present, REPOSITORY))
        return statuses | new.found

    def _statuses(self, paths: Iterable[str]) -> Statuses:
        """Return the status of each path. One that lies beyond a link is not in the project."""
        is_real = {"": True}

        def is_real_folder(folder: str) -> bool:
            if folder not in is_real:
                status = lstat(folder)
                is_real[folder] = status is not None and stat.S_ISDIR(status.st_mode)
            return is_real[folder]

        def lstat(path: str) -> os.stat_result | None:
            try:
                is_inside = is_real_folder(path.rpartition("/")[0])
                return os.lstat(self._absolute(path)) if is_inside else None
            except OSError:
                return None

        return {path: lstat(path) for path in paths}

    async def _update(self, statuses: Statuses) -> None:
        # All are removed first, so that git reads them again whatever their times say.
        removed = [path for path in statuses if path in self._sizes]
        added = [path for path, status in statuses.items() if self._record_path(path, status)]
        packed = ("-c", "core.bigFileThreshold=1") if len(added) >= _MIN_FILES_TO_PACK else ()
        for paths, how in (
            (removed, ["--force-remove"]),
            (added, ["--add", "--remove", "--replace"]),
        ):
            if paths:
                command = (*packed, *_SYNCED, "update-index", *how, "-z", "--stdin")
                await self._store.fields(*command, index=self._index, given=paths)
        if removed or added or not self._tree:
            self._tree = await self._store.write_tree(self._index)

    def _record_path(self, path: str, status: os.stat_result | None) -> bool:
        """Bring the notes on a path up to date, and tell whether it is to be copied."""
        notes = self._notes
        for known in (self._sizes, self._recent, notes.modes, notes.inodes, notes.folders):
            known.pop(path, None)
        if status and stat.S_ISDIR(status.st_mode):
            notes.folders[path] = stat.S_IMODE(status.st_mode)
        elif status and (reason := self._skip_reason(path, status)):
            notes.uncopied[path] = reason
        elif status:
            notes.uncopied.pop(path, None)
            self._record_file(path, status)
        return path in self._sizes

    def _skip_reason(self, path: str, status: os.stat_result) -> str | None:
        """Return the code for why a file cannot be copied, or None if it can."""
        if is_in_git_folder(path):
            return REPOSITORY
        if stat.S_ISLNK(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            return SPECIAL
        if status.st_size > self._store.limits.max_file_bytes:
            return TOO_LARGE
        return None if os.access(self._absolute(path), os.R_OK) else UNREADABLE

    def _record_file(self, path: str, status: os.stat_result) -> None:
        notes = self._notes
        mode = stat.S_IMODE(status.st_mode)
        self._sizes[path] = status.st_size
        if time.time_ns() - status.st_ctime_ns < _CLOCK_SLACK_NS:
            self._recent[path] = status.st_ctime_ns
        if stat.S_ISREG(status.st_mode) and mode != usual_mode(bool(mode & 0o100), notes.umask):
            notes.modes[path] = mode
        if status.st_nlink > 1:
            notes.inodes[path] = status.st_ino

    def _absolute(self, path: str) -> str:
        return f"{self._store.root}/{path}"


def usual_mode(executable: bool, umask: int) -> int:
    return (0o777 if executable else 0o666) & ~umask


def _umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
