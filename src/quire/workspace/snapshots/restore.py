"""Putting saved versions back into the project."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from quire.core.records import new_id
from quire.workspace.files import real_path, replace_content
from quire.workspace.snapshots.changes import Changes, FileVersion, PathChange
from quire.workspace.snapshots.new_paths import CACHES
from quire.workspace.snapshots.store import SnapshotStore


@contextmanager
def scratch_folder(store: SnapshotStore) -> Iterator[Path]:
    """Yield a temporary folder inside the store."""
    with tempfile.TemporaryDirectory(dir=store.folder / "work") as folder:
        yield Path(folder)


async def fill_index(
    store: SnapshotStore, index: Path, versions: Mapping[str, FileVersion]
) -> None:
    """Add these versions of files and links to a git index."""
    stored = {path: v for path, v in versions.items() if v.kind in ("file", "link")}
    rows = [f"{v.git_mode} {v.content}\t{path}" for path, v in stored.items()]
    await store.fields("update-index", "-z", "--index-info", index=index, given=rows)


async def back_up(store: SnapshotStore, changes: Changes) -> Path | None:
    """Back up what an automatic rollback will replace, and return the backup's folder."""
    versions = {path: c.after for path, c in changes.items() if c.after.kind in ("file", "link")}
    if not versions:
        return None
    (kept := store.paths.set_aside / new_id()).mkdir(mode=0o700, parents=True)
    with scratch_folder(store) as folder:
        await fill_index(store, index := folder / "index", versions)
        await store.fields("checkout-index", "-a", f"--prefix={kept}/", index=index)
    return kept


async def restore(store: SnapshotStore, changes: Changes) -> dict[str, str]:
    """Take each path from `after` back to `before`, and return the reason for each failure.

    All content is fetched first, so that a damaged store changes nothing.
    """
    failures: dict[str, str] = {}

    def for_each(paths: Iterable[str], step: Callable[[Path, PathChange], None]) -> None:
        for path in paths:
            try:
                if path not in failures:
                    step(store.root / path, changes[path])
            except OSError as error:
                failures[path] = error.strerror or str(error)

    with scratch_folder(store) as folder:
        index = folder / "index"
        saved = folder / "files"
        await fill_index(store, index, {path: c.before for path, c in changes.items()})
        await store.fields("checkout-index", "-a", f"--prefix={saved}/", index=index)
        present = sorted(path for path, c in changes.items() if c.after.kind != "absent")
        wanted = sorted(path for path, c in changes.items() if c.before.kind != "absent")
        for_each(present, _make_accessible)
        for_each(reversed(present), _remove_obstacle)  # what is in a folder before the folder
        for_each(wanted, lambda at, c: _write_version(at, c, saved / at.relative_to(store.root)))
        for_each(reversed(wanted), _set_mode)
    return failures


def _make_accessible(target: Path, change: PathChange) -> None:
    if change.after.kind == "folder" and not os.access(target, os.R_OK | os.W_OK | os.X_OK):
        target.chmod(change.after.mode | stat.S_IRWXU)


def _remove_obstacle(target: Path, change: PathChange) -> None:
    """Remove what is in the way."""
    mode = target.lstat().st_mode
    wanted = change.before
    if stat.S_ISDIR(mode) and wanted.kind != "folder":
        for cache in CACHES:
            shutil.rmtree(target / cache, ignore_errors=True)
        # A folder that holds more than the turn put there stays.
        if wanted.kind != "absent" or not any(target.iterdir()):
            target.rmdir()
    elif not stat.S_ISDIR(mode) and not (stat.S_ISREG(mode) and wanted.kind == "file"):
        target.unlink()


def _write_version(target: Path, change: PathChange, saved: Path) -> None:
    wanted = change.before
    inode = change.inode
    if target.parent != real_path(target.parent):
        raise NotADirectoryError("a folder above it is a link")
    target.parent.mkdir(parents=True, exist_ok=True)
    if wanted.kind == "link":
        target.symlink_to(saved.readlink())
    elif wanted.kind == "folder":
        target.mkdir(mode=stat.S_IRWXU, exist_ok=True)
    else:
        now = target.lstat() if os.path.lexists(target) else None
        # Writing through a hard link is right only if it was the same link before.
        if now and (not stat.S_ISREG(now.st_mode) or (now.st_nlink > 1 and now.st_ino != inode)):
            target.unlink()
        target.touch(mode=0o600)
        if not os.access(target, os.W_OK):
            target.chmod(0o600)
        replace_content(target, saved.read_bytes())


def _set_mode(target: Path, change: PathChange) -> None:
    wanted = change.before
    if wanted.kind != "link" and stat.S_IMODE(target.stat().st_mode) != wanted.mode:
        target.chmod(wanted.mode)
