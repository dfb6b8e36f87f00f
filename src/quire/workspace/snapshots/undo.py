"""Undo and redo, a turn at a time."""

from contextlib import closing
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import now
from quire.core.text import listed
from quire.workspace.git import tree_entries
from quire.workspace.snapshots.changes import Changes, changes_between, version_at
from quire.workspace.snapshots.history import TurnChanges, UndoHistory
from quire.workspace.snapshots.log import MoveFinished, MoveStarted, TurnLog, read_logs
from quire.workspace.snapshots.losses import sole_copies
from quire.workspace.snapshots.report import why_uncopied
from quire.workspace.snapshots.restore import restore
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import Snapshot, SnapshotStore

OnConflict = Literal["stop", "keep", "overwrite"]


class ConflictError(QuireError):
    """Some `paths` may hold what is not the turn's own."""

    def __init__(self, paths: list[str], held: str) -> None:
        self.paths, self.doubt = paths, f"these may hold {held}: {listed(paths, 20)}"
        super().__init__(
            f"Nothing was changed, because {self.doubt}. Use --keep-changed to leave them as "
            "they are, or --force to overwrite them."
        )


async def undo(store: SnapshotStore, name: str | None, on_conflict: OnConflict) -> TurnChanges:
    """Restore what a turn changed, and return what was done."""
    _require_quiet(store)
    turn = await UndoHistory(store).find(name)
    if turn.log.is_undone:
        raise QuireError(f"Turn {turn.log.begun.id} is undone already.")
    if turn.log.moves:
        return await reverse(store, await _last_move(store, turn.log), [], on_conflict)
    precious = await sole_copies(store, turn.log, turn.changes, turn.lost)
    return await reverse(store, turn, precious, on_conflict)


async def redo(store: SnapshotStore, on_conflict: OnConflict) -> TurnChanges:
    """Take back the latest undo, and return what was done."""
    _require_quiet(store)
    if not (undone := [log for log in UndoHistory(store).logs if log.is_undone]):
        raise QuireError(f"Nothing has been undone in {store.root}.")
    latest = max(undone, key=lambda log: log.moves[-1].at)
    return await reverse(store, await _last_move(store, latest), [], on_conflict)


def _require_quiet(store: SnapshotStore) -> None:
    for root in (store.root, *store.root.parents):
        logs = read_logs(SnapshotStore(store.paths, root, store.runner, store.limits))
        if running := next((log for log in logs if log.is_running), None):
            raise QuireError(
                f"Session {running.begun.session} has a turn or a job running in {root}. "
                "Wait for it or stop it. Nothing was changed."
            )


async def _last_move(store: SnapshotStore, log: TurnLog) -> TurnChanges:
    changes = await changes_between(store, log.moves[-1].before, log.moves[-1].after)
    return TurnChanges(log, {p: c for p, c in sorted(changes.items()) if c.is_restorable}, {})


async def reverse(
    store: SnapshotStore, turn: TurnChanges, precious: list[str], on_conflict: OnConflict
) -> TurnChanges:
    log = turn.log
    with closing(TreeScanner(store, any_size=True)) as scanner:
        present = await scanner.take(turn.changes, whole=False)
        due = await _still_due(store, turn.changes, present)
        left = {
            p: why_uncopied(c.after.content) for p, c in due.items() if c.after.kind == "uncopied"
        }
        files = [p for p, change in due.items() if not change.is_folder and p not in left]
        mine = [p for p in files if due[p].shared or due[p].after != turn.changes[p].after]
        conflicts = sorted({*mine, *due.keys() & precious})
        if conflicts and on_conflict == "stop":
            held = (["changes of yours"] if mine else []) + (
                ["data that has no other copy"] if mine != conflicts else []
            )
            raise ConflictError(conflicts, ", or ".join(held))
        left |= dict.fromkeys(conflicts if on_conflict == "keep" else [], "kept as it was")
        log.append(MoveStarted(present))
        failed = await restore(store, {p: change for p, change in due.items() if p not in left})
        if failed and on_conflict != "keep":
            named = listed([f"{path} ({reason})" for path, reason in failed.items()], 20)
            raise QuireError(
                f"All was restored but {named}. Mend that and try again, or pass over it with "
                "--keep-changed."
            )
        after = await scanner.take(turn.changes, whole=False)
        log.append(MoveFinished(log.saved_before_move, after, now()))
    undone = due.keys() - await _still_due(store, due, after)
    return TurnChanges(log, {p: due[p] for p in due if p in undone}, turn.lost | left | failed)


async def _still_due(store: SnapshotStore, changes: Changes, present: Snapshot) -> Changes:
    """Return the changes that are not yet reversed, with what is there now as their `after`."""
    entries, notes = await tree_entries(store, present.tree), store.notes(present)
    now_there = {p: replace(c, after=version_at(p, entries, notes)) for p, c in changes.items()}
    return {path: change for path, change in now_there.items() if change.after != change.before}
