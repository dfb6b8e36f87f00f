"""Dropping old turns, with the files that they saved."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from quire.settings.schema import UndoSettings
from quire.storage.owners import is_alive
from quire.workspace.undo.log import Saved, Settled, TreeTaken, TurnLog, descendants, read_logs
from quire.workspace.undo.saved_files import locate
from quire.workspace.undo.store import UndoStore, decode_record

_DAY_SECONDS = 24 * 3600
_GRACE_SECONDS = 3600  # what is newer may belong to a snapshot that is being taken


async def prune(store: UndoStore) -> None:
    """At most once a day, drop turns past the limits and the stores of abandoned projects."""
    stamp = store.folder / "pruned"
    if not store.folder.exists() or (stamp.exists() and _age(stamp) < _DAY_SECONDS):
        return
    stamp.write_text(str(store.limits.keep_days))
    for other in filter(_is_abandoned, store.folder.parent.iterdir()):
        delete_store(other)
    turns = [log for log in read_logs(store) if not log.header.covered]
    surplus = turns[: -store.limits.keep_turns]
    max_age = store.limits.keep_days * _DAY_SECONDS
    old = [log for log in read_logs(store) if _age(log.path) > max_age and not log.header.parent]
    await drop_turns(store, {log.header.id for log in (*surplus, *old)})


async def drop_turns(store: UndoStore, turns: Collection[str]) -> None:
    """Delete these turns, unless they are running, with their workers' and all that they saved."""
    logs = read_logs(store)
    chosen = [log for log in logs if log.header.id in turns and not log.is_running]
    dropped = {each for log in chosen for each in (log, *descendants(log, logs))}
    for log in dropped:
        folders = saved_folders(store, log)
        log.path.unlink(missing_ok=True)  # first, so that no turn is left half there
        for folder in folders:
            _remove_saved(folder)
    if dropped and not _is_in_use(store):
        await _drop_objects(store, [log for log in logs if log not in dropped])


def saved_folders(store: UndoStore, log: TurnLog) -> set[Path]:
    """Return the folders that may hold a turn's saved files."""
    folders = {"", store.folder_in_project, *(saved.folder for saved in log.saves.values())}
    return {locate(store, folder) / log.header.id for folder in folders}


def delete_store(folder: Path) -> None:
    """Delete a project's store, and the files that it keeps on other file systems."""
    for saved in folders_outside(folder):
        _remove_saved(saved)
    shutil.rmtree(folder, ignore_errors=True)


def folders_outside(store_folder: Path) -> set[Path]:
    """Return the folders on other file systems in which a store has saved files."""
    found = set[Path]()
    with suppress(OSError):
        root = UndoStore.root_of(store_folder)
        for log in store_folder.glob("turns/*.jsonl"):
            for line in log.read_bytes().splitlines():
                with suppress(ValueError):
                    if b'"folder":' in line and (saved := decode_record(line, Saved)).folder:
                        found.add(root / saved.folder / saved.file.partition("/")[0])
    return found


def _remove_saved(folder: Path) -> None:
    """Remove one turn's saved files, and their folder beside the user's files with the last."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        if [each.name for each in folder.parent.iterdir()] == [".gitignore"]:
            shutil.rmtree(folder.parent)


async def _drop_objects(store: UndoStore, kept: list[TurnLog]) -> None:
    """Delete the notes and the git objects that no kept turn needs.

    `git gc` would not do, since a tree of the source files names content that is not stored.
    """
    snapshots = {snapshot for log in kept for snapshot in log.snapshots}
    lines = [line for log in kept for line in log.lines]
    trees = {each.tree for each in snapshots} | {e.tree for e in lines if isinstance(e, TreeTaken)}
    listing = "rev-list", "--objects", "--no-object-names", "--missing=allow-any"
    given = "".join(f"{tree}\n" for tree in trees).encode()
    reachable = await store.output(*listing, "--ignore-missing", "--stdin", stdin=given)
    needed = set(reachable.decode().split())
    needed |= {line.after.content for line in lines if isinstance(line, Settled)}
    needless = [
        f for f in store.folder.glob("objects/??/*") if f.parent.name + f.name not in needed
    ]
    notes = {snapshot.notes for snapshot in snapshots}
    needless += (file for file in store.folder.glob("notes/*") if file.name not in notes)
    for index in store.folder.glob("objects/pack/*.idx"):
        listed = await store.output("show-index", stdin=index.read_bytes())
        if needed.isdisjoint(line.split()[1] for line in listed.decode().splitlines()):
            needless += index.parent.glob(f"{index.stem}.*")
    for file in (file for file in needless if _age(file) > _GRACE_SECONDS):
        file.unlink(missing_ok=True)
    for name in ("index", "packed-refs"):  # they may name what has gone
        (store.folder / name).unlink(missing_ok=True)


def _is_abandoned(folder: Path) -> bool:
    """Tell whether a store has been unused for the `keepDays` that it last noted."""
    days = UndoSettings().keep_days
    with suppress(OSError, ValueError):
        days = int((folder / "pruned").read_text())
    used = (folder, *folder.glob("turns/*"), *folder.glob("work/*"))
    return all(_age(path) > days * _DAY_SECONDS for path in used)


def _is_in_use(store: UndoStore) -> bool:
    """Remove dead Quires' indexes, and tell whether a live one's may need unlogged objects."""
    in_use = False
    silence = store.limits.keep_days * _DAY_SECONDS
    for index in store.folder.glob("work/*_*_*.*"):
        if is_alive(index.name.removesuffix(".lock").rpartition(".")[0], index, silence):
            in_use = True
        else:
            index.unlink(missing_ok=True)
    return in_use


def _age(path: Path) -> float:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return 0
