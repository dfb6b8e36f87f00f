"""Dropping old turns, with the files that they saved."""

import copy
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from quire.settings.paths import Paths
from quire.settings.schema import UndoSettings
from quire.storage.owners import is_alive
from quire.workspace.undo.changes import touches_of
from quire.workspace.undo.log import Saved, Touched, TreeTaken, TurnLog, read_logs
from quire.workspace.undo.store import UndoStore, decode_record

_DAY_SECONDS = 24 * 3600
_GRACE_SECONDS = 3600  # what is newer may belong to a diff or an undo that is under way
_DROPPED = ".dropped"
"""The suffix of a log whose saved files are being deleted. It still says where they are."""
_UNSWEPT = "unswept"
"""The file that marks a store whose objects may include some that no turn needs."""

TurnFamily = list[TurnLog]
"""A turn's log, followed by those of its workers. They are kept or dropped together."""


async def prune(store: UndoStore) -> None:
    """At most once a day, drop turns past the limits and the stores of abandoned projects."""
    stamp = store.folder / "pruned"
    if not store.folder.exists() or (stamp.exists() and _age(stamp) < _DAY_SECONDS):
        return
    with suppress(OSError):  # a full disk is no reason to free nothing
        stamp.write_text(str(store.limits.keep_days))
    for other in store_folders(store.paths):
        if other.resolve() != store.folder and _is_abandoned(other):
            delete_store(store.paths, other)
    max_age = store.limits.keep_days * _DAY_SECONDS
    logs = read_logs(store)
    for damaged in set(store.folder.glob("turns/*.jsonl")) - {log.path for log in logs}:
        if _age(damaged) > max_age:
            damaged.rename(damaged.with_suffix(_DROPPED))
    families = turn_families(logs)
    old = [each for each in families if all(_age(log.path) > max_age for log in each)]
    surplus = _surplus(families, store.limits.keep_turns)
    drop_turns(store, {family[0].header.id for family in (*old, *surplus)})
    if (store.folder / _UNSWEPT).exists():
        await drop_objects(store, _GRACE_SECONDS)


def turn_families(logs: list[TurnLog]) -> list[TurnFamily]:
    """Group logs by turn, oldest first. A worker's log whose parent is not here stands alone."""
    by_id = {log.header.id: log for log in logs}
    families: dict[str, TurnFamily] = {}
    for log in logs:
        head = log
        while head.header.parent and head.header.parent.turn in by_id:
            head = by_id[head.header.parent.turn]
        family = families.setdefault(head.header.id, [head])
        if log is not head:
            family.append(log)
    return list(families.values())


def _surplus(families: list[TurnFamily], keep: int) -> list[TurnFamily]:
    """Return the turns beyond `keepTurns`.

    Turns that changed nothing and lone workers' logs are counted apart, so that they displace no
    turn that can be undone. They are kept at all for the trees that their receipts name.
    """
    if len(families) <= keep:
        return []
    undoable: list[TurnFamily] = []
    others: list[TurnFamily] = []
    for family in families:
        is_undoable = not family[0].header.covered and any(map(_has_changes, family))
        (undoable if is_undoable else others).append(family)
    return undoable[:-keep] + others[:-keep]


def _has_changes(log: TurnLog) -> bool:
    log = _uncached(log)
    if len(log.snapshots) > 1 or (log.marks and log.marks[-1].then != "idle"):
        return True
    return not all(settled and settled.is_unchanged for _, settled in touches_of(log))


def _uncached(log: TurnLog) -> TurnLog:
    """Return the same log anew, so that the lines of many are not in memory at once."""
    return TurnLog(log.path, log.header)


def drop_turns(store: UndoStore, turns: Collection[str]) -> None:
    """Delete these turns, with their workers' and all that they saved, unless a part is running.

    It also finishes what an earlier call left when it was killed.
    """
    for family in turn_families(read_logs(store)) if turns else ():
        if family[0].header.id in turns and not any(log.is_running for log in family):
            for log in family:
                with suppress(FileNotFoundError):  # first, so that no turn is left half there
                    log.path.rename(log.path.with_suffix(_DROPPED))
    for path in store.folder.glob(f"turns/*{_DROPPED}"):
        for folder in saved_folders(store.folder, store.root, path):
            _remove_saved(folder)
        path.unlink(missing_ok=True)
        with suppress(OSError):
            (store.folder / _UNSWEPT).touch()


def saved_folders(store_folder: Path, root: Path, log: Path) -> list[Path]:
    """Return the folders that hold a turn's saved files, in the store and on other file systems."""
    named = {UndoStore.folder_in_project}
    with suppress(OSError), log.open("rb") as file:
        for line in file:
            if b'"folder":' in line:
                with suppress(ValueError):
                    named.add(decode_record(line, Saved).folder)
    outside = (root / name for name in sorted(named) if name)
    tops = [store_folder / "saved", *(top for top in outside if os.path.realpath(top) == str(top))]
    turn = log.stem.rpartition("-")[2]
    return [top / turn for top in tops if turn.isalnum() and os.path.isdir(top / turn)]  # noqa: PTH112


def store_folders(paths: Paths) -> list[Path]:
    """Return every project's store. Whatever else shares their folder is not Quire's."""
    found = paths.snapshots.glob("*/")
    return sorted(each for each in found if re.fullmatch("[0-9a-f]{16}", each.name))


def delete_store(paths: Paths, folder: Path) -> None:
    """Delete a project's store, and the files that it keeps on other file systems."""
    if not folder.is_symlink():
        for saved in folders_outside(paths, folder):
            _remove_saved(saved)
        shutil.rmtree(folder, ignore_errors=True)


def folders_outside(paths: Paths, store_folder: Path) -> list[Path]:
    """Return the folders on other file systems in which a store has saved files."""
    root = paths.project_with_id(store_folder.name) or store_folder
    logs = store_folder.glob("turns/*")
    found = (each for log in logs for each in saved_folders(store_folder, root, log))
    return [each for each in found if not each.is_relative_to(store_folder)]


def _remove_saved(folder: Path) -> None:
    """Remove one turn's saved files, and their folder beside the user's files with the last."""
    shutil.rmtree(folder, ignore_errors=True)
    ignore_file = folder.with_name(".gitignore")
    with suppress(OSError):
        if list(folder.parent.iterdir()) == [ignore_file]:
            ignore_file.unlink()
            try:
                folder.parent.rmdir()
            except OSError:  # another Quire has just saved something there
                ignore_file.write_text("*\n")


async def drop_objects(store: UndoStore, grace_seconds: float = 0) -> None:
    """Delete the notes and git objects that no turn needs, unless the store is in use.

    `git gc` would not do, since a tree of the source files names content that is not stored.
    """
    if is_in_use(store):
        return
    for leftover in store.folder.glob("work/*"):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)
    needless = await _needless_files(store)
    expired = [file for file in needless if not grace_seconds or _age(file) > grace_seconds]
    for name in ("index", "source-index", "packed-refs") if expired else ():
        (store.folder / name).unlink(missing_ok=True)  # they may name what is about to go
    if is_in_use(store):  # a turn has begun meanwhile
        return
    for file in expired:
        file.unlink(missing_ok=True)
    if len(expired) == len(needless):
        (store.folder / _UNSWEPT).unlink(missing_ok=True)


async def _needless_files(store: UndoStore) -> list[Path]:
    objects = list(store.folder.glob("objects/??/*"))
    note_files = list(store.folder.glob("notes/*"))
    indexes = list(store.folder.glob("objects/pack/*.idx"))
    trees = set[str]()
    notes = set[str]()
    needed = set[str]()
    for log in map(_uncached, read_logs(store)):
        snapshots = log.snapshots
        trees.update(each.tree for each in snapshots)
        trees.update(line.tree for line in log.other_lines if isinstance(line, TreeTaken))
        notes.update(each.notes for each in snapshots)
        needed.update(_contents(log))
    bare = copy.copy(store)
    bare.root = store.folder  # git needs a folder to run in, and the project may be gone
    if trees:
        listing = "rev-list", "--objects", "--no-object-names", "--missing=allow-any"
        given = "".join(f"{tree}\n" for tree in trees).encode()
        reachable = await bare.output(*listing, "--ignore-missing", "--stdin", stdin=given)
        needed.update(reachable.decode().split())
    needless = [file for file in objects if file.parent.name + file.name not in needed]
    needless += (file for file in note_files if file.name not in notes)
    for index in indexes:
        listed = await bare.output("show-index", stdin=index.read_bytes())
        if needed.isdisjoint(line.split()[1] for line in listed.decode().splitlines()):
            needless += index.parent.glob(f"{index.stem}.*")
    return needless


def _contents(log: TurnLog) -> Iterator[str]:
    for line in log.path_lines():
        yield line.before.content if isinstance(line, Touched) else line.after.content


def is_in_use(store: UndoStore) -> bool:
    """Tell whether a live Quire may need objects that no log names yet."""
    silence = store.limits.keep_days * _DAY_SECONDS
    for path in store.folder.glob("work/*"):
        owner = path.name.removesuffix(".lock").rpartition(".")[0]
        if is_alive(owner, path, silence) if owner else _age(path) < _GRACE_SECONDS:
            return True
    return any(_uncached(log).is_running for log in read_logs(store))


def _is_abandoned(folder: Path) -> bool:
    """Tell whether a store has been unused for the `keepDays` that it last noted."""
    days = UndoSettings().keep_days
    with suppress(OSError, ValueError):
        days = int((folder / "pruned").read_text())
    if _age(folder) <= days * _DAY_SECONDS:
        return False
    used = (*folder.glob("turns/*"), *folder.glob("work/*"))
    return all(_age(path) > days * _DAY_SECONDS for path in used)


def _age(path: Path) -> float:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return 0
