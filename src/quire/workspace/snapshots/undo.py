"""Undo and redo, a turn at a time."""

from contextlib import closing
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import now
from quire.core.text import format_list
from quire.workspace.git import tree_entries
from quire.workspace.snapshots.changes import Changes, changes_between, version_at
from quire.workspace.snapshots.history import TurnChanges, UndoHistory
from quire.workspace.snapshots.log import MoveFinished, MoveStarted, TurnLog, read_logs
from quire.workspace.snapshots.losses import find_sole_copies
from quire.workspace.snapshots.report import describe_uncopied
from quire.workspace.snapshots.restore import restore
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import Snapshot, SnapshotStore

OnConflict = Literal["stop", "keep", "overwrite"]


class ConflictError(QuireError):
    """A refusal to overwrite `paths`, which may hold changes that are not the turn's own."""

    def __init__(self, paths: list[str], held: str) -> None:
        self.paths = paths
        self.reason = f"these may hold {held}: {format_list(paths, 20)}"
        super().__init__(
            f"Nothing was changed, because {self.reason}. Use --keep-changed to leave them as "
            "they are, or --force to overwrite them."
        )


async def undo(store: SnapshotStore, name: str | None, on_conflict: OnConflict) -> TurnChanges:
    """Restore what a turn changed, and return what was done."""
    _require_idle(store)
    turn = await UndoHistory(store).find(name)
    if turn.log.is_undone:
        raise QuireError(f"Turn {turn.log.header.id} is undone already.")
    if turn.log.moves:
        return await reverse_turn(store, await _last_move(store, turn.log), [], on_conflict)
    irreplaceable = await find_sole_copies(store, turn.log, turn.changes, turn.lost)
    return await reverse_turn(store, turn, irreplaceable, on_conflict)


async def redo(store: SnapshotStore, on_conflict: OnConflict) -> TurnChanges:
    """Reverse the latest undo, and return what was done."""
    _require_idle(store)
    if not (undone := [log for log in UndoHistory(store).logs if log.is_undone]):
        raise QuireError(f"Nothing has been undone in {store.root}.")
    latest = max(undone, key=lambda log: log.moves[-1].at)
    return await reverse_turn(store, await _last_move(store, latest), [], on_conflict)


def _require_idle(store: SnapshotStore) -> None:
    for root in (store.root, *store.root.parents):
        logs = read_logs(SnapshotStore(store.paths, root, store.runner, store.limits))
        if running := next((log for log in logs if log.is_running), None):
            raise QuireError(
                f"Session {running.header.session} has a turn or a job running in {root}. "
                "Wait for it or stop it. Nothing was changed."
            )


async def _last_move(store: SnapshotStore, log: TurnLog) -> TurnChanges:
    changes = await changes_between(store, log.moves[-1].before, log.moves[-1].after)
    return TurnChanges(log, {p: c for p, c in sorted(changes.items()) if c.is_restorable}, {})


async def reverse_turn(
    store: SnapshotStore, turn: TurnChanges, irreplaceable: list[str], on_conflict: OnConflict
) -> TurnChanges:
    """Restore each path of a turn, and log the move. `irreplaceable` paths count as conflicts."""
    log = turn.log
    with closing(TreeScanner(store, any_size=True)) as scanner:
        present = await scanner.take(turn.changes, whole=False)
        pending = await _pending_changes(store, turn.changes, present)
        uncopied = {p: c.after.content for p, c in pending.items() if c.after.kind == "uncopied"}
        skipped = {path: describe_uncopied(code) for path, code in uncopied.items()}
        files = [p for p, change in pending.items() if not change.is_folder and p not in skipped]
        user_changed = [
            p for p in files if pending[p].shared or pending[p].after != turn.changes[p].after
        ]
        conflicts = sorted({*user_changed, *pending.keys() & irreplaceable})
        if conflicts and on_conflict == "stop":
            held = ["changes of yours"] if user_changed else []
            held += ["data that has no other copy"] if user_changed != conflicts else []
            raise ConflictError(conflicts, ", or ".join(held))
        skipped |= dict.fromkeys(conflicts if on_conflict == "keep" else [], "kept as it was")
        log.append(MoveStarted(present))
        failed = await restore(store, {p: c for p, c in pending.items() if p not in skipped})
        if failed and on_conflict != "keep":
            named = format_list([f"{path} ({reason})" for path, reason in failed.items()], 20)
            raise QuireError(
                f"All was restored but {named}. Mend that and try again, or pass over it with "
                "--keep-changed."
            )
        after = await scanner.take(turn.changes, whole=False)
        log.append(MoveFinished(log.saved_before_move, after, now()))
    undone = pending.keys() - await _pending_changes(store, pending, after)
    done = {path: change for path, change in pending.items() if path in undone}
    return TurnChanges(log, done, turn.lost | skipped | failed)


async def _pending_changes(store: SnapshotStore, changes: Changes, present: Snapshot) -> Changes:
    """Return the changes that are not yet reversed, with what is there now as their `after`."""
    entries = await tree_entries(store, present.tree)
    notes = store.notes(present)
    now_there = {p: replace(c, after=version_at(p, entries, notes)) for p, c in changes.items()}
    return {path: change for path, change in now_there.items() if change.after != change.before}
