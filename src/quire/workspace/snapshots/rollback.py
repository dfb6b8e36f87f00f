"""Undoing a dead worker's turn while other work goes on in the project."""

import asyncio
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from quire.core.records import Record
from quire.storage.owners import HEARTBEAT_SECONDS
from quire.workspace.snapshots.history import changed_at, close_killed_turn, load_turn_changes
from quire.workspace.snapshots.log import SnapshotMark, TurnLog, read_logs
from quire.workspace.snapshots.losses import find_sole_copies
from quire.workspace.snapshots.restore import back_up
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import SnapshotStore
from quire.workspace.snapshots.undo import reverse_turn

_project_locks = WeakValueDictionary[Path, asyncio.Lock]()


class RollbackResult(Record, frozen=True):
    """The result of a rollback. What the `restored` files held is copied to the folder `kept`."""

    restored: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    kept: str | None = None


async def roll_back_session(
    store: SnapshotStore, session: str, parent: str, own: Collection[str]
) -> RollbackResult:
    """Undo a dead session's last turn, which is known to have written the `own` paths.

    What has changed since its death, or what a living session may have changed, is left.
    """
    if (log := await close_killed_turn(store, session)) is None or not log.marks:
        return RollbackResult()
    closed_at = log.path.stat().st_mtime
    others = await _concurrent_turns(store, log, parent)
    async with _project_locks.setdefault(store.root, asyncio.Lock()):
        turn = await load_turn_changes(store, log, others, own)
        for path in (path for path in turn.files if changed_at(store.root / path) > closed_at):
            turn.changes[path] = replace(turn.changes[path], shared=True)
        irreplaceable = await find_sole_copies(store, log, turn.changes, turn.lost)
        done = await reverse_turn(store, turn, irreplaceable, "keep")
    kept = await back_up(store, done.changes)
    return RollbackResult(tuple(done.files), tuple(done.lost), str(kept) if kept else None)


async def _concurrent_turns(store: SnapshotStore, log: TurnLog, parent: str) -> list[TurnLog]:
    """Return the other turns as they stand now, without those that have died too.

    The `parent` was watching before the worker began, so only its later calls count.
    """
    unended = {each.path: each.path.stat().st_mtime for each in read_logs(store) if each.is_running}
    if any(each.path in unended and each.header.session != parent for each in read_logs(store)):
        await asyncio.sleep(3 * HEARTBEAT_SECONDS)
    with closing(TreeScanner(store)) as scanner:
        present = SnapshotMark(await scanner.take(), "idle", time.time())
    concurrent = []
    for other in read_logs(store):
        is_parent = other.header.session == parent
        marks = other.marks
        has_heartbeat = other.is_running and other.path.stat().st_mtime != unended.get(other.path)
        has_lived = not other.was_killed if other.has_ended else has_heartbeat
        if is_parent or has_lived:
            marks = [mark for mark in marks if mark.time > log.marks[0].time or not is_parent]
            if not other.has_ended:
                marks.append(present)
            concurrent.append(TurnLog(other.path, [other.header, *marks]))
    return concurrent
