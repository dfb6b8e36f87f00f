"""The history of the turns that changed one project, whichever session they were in."""

import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.storage.owners import HEARTBEAT_SECONDS
from quire.workspace.git import PLAIN_DIFF
from quire.workspace.snapshots.changes import Changes, changes_between, net_changes
from quire.workspace.snapshots.log import LogEnd, SnapshotMark, TurnLog, read_logs
from quire.workspace.snapshots.losses import find_losses
from quire.workspace.snapshots.new_paths import path_and_parents
from quire.workspace.snapshots.restore import fill_index, scratch_folder
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import SnapshotStore

_GRACE_SECONDS = HEARTBEAT_SECONDS + 4  # for which a killed turn's commands may go on


class TurnChanges(Record, frozen=True):
    """The changes of one turn. `lost` has the paths that cannot be restored, with the reason."""

    log: TurnLog
    changes: Changes
    lost: dict[str, str]

    @property
    def files(self) -> list[str]:
        return [path for path, change in self.changes.items() if not change.is_folder]


class UndoHistory:
    """A project's turns that can be shown or undone, read from their logs."""

    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self.logs = [log for log in read_logs(store) if not log.header.covered]

    async def turns(self) -> list[TurnChanges]:
        """Return the turns that changed anything, newest first."""
        every = [await self._load_changes(log) for log in reversed(self.logs)]
        return [turn for turn in every if turn.changes or turn.lost]

    async def find(self, name: str | None) -> TurnChanges:
        """Return the turn whose id starts with `name`, or else the newest that is not undone."""
        wanted = [log for log in self.logs if name and log.header.id.startswith(name.lower())]
        if name is not None and len(wanted) != 1:
            fits = "several turns" if wanted else "no turn"
            raise UsageError(f"`{name}` fits {fits} here. `quire diff --list` lists them.")
        for log in wanted or reversed([log for log in self.logs if not log.is_undone]):
            turn = await self._load_changes(log)
            if wanted or turn.changes or turn.lost:
                return turn
        raise QuireError(f"No turn has changes left in {self._store.root}.")

    async def patch(self, turn: TurnChanges, *, binary: bool = False) -> bytes:
        """Return a turn's changes as git would show them."""
        with scratch_folder(self._store) as folder:
            before = {path: change.before for path, change in turn.changes.items()}
            after = {path: change.after for path, change in turn.changes.items()}
            trees = []
            for name, versions in (("before", before), ("after", after)):
                await fill_index(self._store, folder / name, versions)
                trees.append(await self._store.write_tree(folder / name))
        form = ("--binary",) if binary else ()
        return await self._store.output("diff-tree", "-r", "-M", "-p", *form, *PLAIN_DIFF, *trees)

    async def _load_changes(self, log: TurnLog) -> TurnChanges:
        if not log.has_ended and not log.is_running:
            await _close_log(self._store, log)
        return await load_turn_changes(self._store, log, self.logs)


async def load_turn_changes(
    store: SnapshotStore, log: TurnLog, others: Iterable[TurnLog], own: Collection[str] = ()
) -> TurnChanges:
    """Return a turn's changes. What another session also changed is shared, unless it is `own`."""
    changes = await net_changes(store, log.marks)
    ours = log.marks
    restorable = {path: change for path, change in changes.items() if change.is_restorable}
    for other in others:
        theirs = other.marks if ours and other.header.session != log.header.session else []
        if theirs and theirs[0].time < ours[-1].time and ours[0].time < theirs[-1].time:
            for path in (restorable.keys() - own) & (await net_changes(store, theirs)).keys():
                restorable[path] = replace(restorable[path], shared=True)
    return TurnChanges(log, restorable, find_losses(store, log, changes))


async def close_killed_turn(store: SnapshotStore, session: str) -> TurnLog | None:
    """Return the last turn of a session that is known to be dead, after ending it."""
    logs = [log for log in read_logs(store) if log.header.session == session]
    if logs and not logs[-1].has_ended:
        await _close_log(store, logs[-1])
    return logs[-1] if logs else None


async def _close_log(store: SnapshotStore, log: TurnLog) -> None:
    """End a killed turn's log with a last snapshot. Changes after its death are marked shared."""
    if log.marks and (last := log.marks[-1]).then != "idle":
        died = log.path.stat().st_mtime + _GRACE_SECONDS
        with closing(TreeScanner(store)) as scanner:
            present = await scanner.take()
        changes = await changes_between(store, last.snapshot, present)
        newer = {path for path in changes if changed_at(store.root / path) > died}
        # The files in a folder that was moved here keep their times.
        late = tuple(path for path in changes if newer.intersection(path_and_parents(path)))
        log.append(SnapshotMark(present, "idle", min(died, time.time()), shared=late))
    log.append(LogEnd(killed=True))


def changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_ctime
    return 0
