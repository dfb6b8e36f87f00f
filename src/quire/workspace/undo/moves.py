"""Undo and redo, a turn at a time, and the rollback of a worker that was lost."""

import asyncio
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import Record, now
from quire.core.text import format_list
from quire.settings.project_ids import STAMP_NAME
from quire.workspace.sandbox.host_resources import download_prefixes
from quire.workspace.undo.build_files import BuildFolders
from quire.workspace.undo.changes import ChangeEvent, Changes, log_events, net_changes, turn_events
from quire.workspace.undo.git_files import repository_of
from quire.workspace.undo.history import (
    TurnChanges,
    UndoHistory,
    close_killed_turn,
    close_log,
    family_saves,
)
from quire.workspace.undo.log import MoveFinished, TurnLog, descendants
from quire.workspace.undo.open_files import is_being_written
from quire.workspace.undo.restore import Restorer, back_up, homes_of, pending_changes
from quire.workspace.undo.scanned import find_sole_copies
from quire.workspace.undo.sources import source_changes
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import ABSENT

OnConflict = Literal["stop", "keep", "overwrite"]

_KEPT = "kept as it was"
_UNBUILT = "no longer saved; the next build makes it"


class ConflictError(QuireError):
    """A refusal to overwrite `paths`, which may hold changes that are not the turn's own."""

    def __init__(self, paths: list[str], held: str) -> None:
        self.paths = paths
        self.reason = f"these may hold {held}: {format_list(paths, 20)}"
        super().__init__(
            f"Nothing was changed, because {self.reason}. Use --keep-changed to leave them as "
            "they are, or --force to overwrite them."
        )


class RollbackResult(Record, frozen=True):
    """The result of a rollback. What the `restored` files held is copied to the folder `kept`."""

    restored: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    kept: str | None = None


async def undo(store: UndoStore, name: str | None, on_conflict: OnConflict) -> TurnChanges:
    """Restore what a turn changed, and return what was done."""
    history = _idle_history(store)
    turn = await history.find(name)
    log = turn.log
    if not (moves := len(log.moves)):
        return await _reverse(store, history, turn, on_conflict)
    moved = {each.path for each in await log_events(store, log) if -moves <= each.span < 0}
    passed_over = {p: c for p, c in turn.changes.items() if p not in moved}
    if not log.is_undone:
        changes = passed_over | (await _last_move(store, log)).changes
        return await _reverse(store, history, TurnChanges(log, changes, {}), on_conflict)
    if not any(not c.is_folder for c in pending_changes(store, passed_over).values()):
        raise QuireError(f"Turn {log.header.id} is undone already.")
    rest = TurnChanges(log, passed_over, {})
    return await _reverse(store, history, rest, on_conflict, is_new_move=False)


async def redo(store: UndoStore, on_conflict: OnConflict) -> TurnChanges:
    """Reverse the latest undo, and return what was done."""
    history = _idle_history(store)
    if not (undone := [log for log in history.logs if log.is_undone]):
        raise QuireError(f"Nothing has been undone in {store.root}.")
    latest = max(undone, key=lambda log: log.moves[-1].at)
    return await _reverse(store, history, await _last_move(store, latest), on_conflict)


async def roll_back_session(store: UndoStore, session: str) -> RollbackResult:
    """Undo a dead worker's last turn, while other work goes on. What others changed is left."""
    if (log := await close_killed_turn(store, session)) is None:
        return RollbackResult()
    history = UndoHistory(store)
    turn = await history.load(next(each for each in history.every_log if each.path == log.path))
    kept = await asyncio.to_thread(back_up, store, await source_changes(store, turn.changes))
    done = await _reverse(store, history, turn, "keep")
    return RollbackResult(tuple(done.files), tuple(done.lost), str(kept) if kept else None)


def _idle_history(store: UndoStore) -> UndoHistory:
    history = UndoHistory(store)
    if running := next((log for log in history.every_log if log.is_running), None):
        raise QuireError(
            f"Session {running.header.session} has a turn or a job running in {store.root}. "
            "Wait for it or stop it. Nothing was changed."
        )
    return history


async def _last_move(store: UndoStore, log: TurnLog) -> TurnChanges:
    """Return what the latest undo or redo did, in however many attempts."""
    await close_log(store, log)
    events = await _move_events(store, log, len(log.moves))
    return TurnChanges(log, {p: c for p, c in net_changes(events).items() if c.is_restorable}, {})


async def _move_events(store: UndoStore, log: TurnLog, number: int) -> list[ChangeEvent]:
    return [event for event in await log_events(store, log) if event.span == -number]


async def _reverse(
    store: UndoStore,
    history: UndoHistory,
    turn: TurnChanges,
    on_conflict: OnConflict,
    *,
    is_new_move: bool = True,
) -> TurnChanges:
    """Restore each path of a turn or of its last move, and log that as a move or a part of one."""
    log = turn.log
    span = -len(log.moves) - is_new_move
    turn = await _with_restored_contents(store, history, turn)
    pending = await asyncio.to_thread(pending_changes, store, turn.changes)
    skipped = dict.fromkeys(await _paths_to_keep(store, history, turn, pending, on_conflict), _KEPT)
    pending = {path: change for path, change in pending.items() if path not in skipped}
    restorer = Restorer(store, log, span, family_saves(log, history.every_log))
    with store.scratch_folder() as scratch:
        await restorer.fetch(turn.changes, pending, scratch)
        if restorer.failures and on_conflict != "keep":
            raise QuireError(
                "Nothing was changed, because these cannot be restored: "
                f"{_listed(restorer.failures)}. "
                "Pass over them with --keep-changed."
            )
        await restorer.restore()
    if restorer.failures and on_conflict != "keep":
        raise QuireError(
            f"All was restored but {_listed(restorer.failures)}. Mend that and try again, or pass "
            "over it with --keep-changed."
        )
    if is_new_move:
        log.append(MoveFinished(now()), sync=True)
    restorer.drop_restored_links()
    left = skipped | dict.fromkeys(restorer.unbuilt, _UNBUILT) | restorer.failures
    made = (p for p, change in pending.items() if change.is_folder and change.before == ABSENT)
    stayed = {path for path in made if (store.root / path).exists()}
    done = {p: change for p, change in pending.items() if p not in left and p not in stayed}
    return TurnChanges(
        log, done, turn.lost | {repository_of(p) or p: why for p, why in left.items()}
    )


async def _with_restored_contents(
    store: UndoStore, history: UndoHistory, turn: TurnChanges
) -> TurnChanges:
    """Bring up to date the files that are known only by their time, where other turns renewed it.

    A turn may touch a file without changing it, and an undo gives source files a new time.
    """
    changes = dict(turn.changes)
    unread = {p for p, c in changes.items() if c.after.kind == "file" and not c.after.content}
    for other in (log for log in history.logs if unread and log is not turn.log):
        events = list(await turn_events(store, other, history.every_log))
        made = net_changes(events)
        restored = (await _last_move(store, other)).changes if other.is_undone else {}
        renewals = [(e.path, e.change.before, e.change.after) for e in events if e.is_unchanged]
        renewals += ((p, made[p].before, restored[p].after) for p in made.keys() & restored.keys())
        for path, old, new in renewals:
            if path in unread and old.matches(after := changes[path].after):
                after = replace(after, content=new.content, mtime=new.mtime)
                changes[path] = replace(changes[path], after=after)
    return replace(turn, changes=changes)


async def _paths_to_keep(
    store: UndoStore,
    history: UndoHistory,
    turn: TurnChanges,
    pending: Changes,
    on_conflict: OnConflict,
) -> set[str]:
    """Return the paths that hold somebody else's work and stay, or raise `ConflictError`."""
    if on_conflict == "overwrite":
        return set()
    log = turn.log
    # An earlier attempt that failed may have left a path halfway.
    attempts = await _move_events(store, log, len(log.moves) + 1)
    halfway = {each.path: each.change for each in attempts}

    def is_foreign(path: str) -> bool:
        left = halfway.get(path, turn.changes[path])
        is_shared = left.shared or turn.changes[path].shared
        return not pending[path].is_folder and (
            is_shared or not pending[path].after.matches(left.after)
        )

    # Quire itself renews a project's stamp when a command has deleted it.
    foreign = {p for p in pending if is_foreign(p) and not p.endswith(f".git/{STAMP_NAME}")}
    # A program that has a file open would go on writing to the one that is replaced.
    in_use = {path for path in pending if is_being_written(str(store.root / path))}
    irreplaceable = set[str]()
    for each in () if log.moves or not turn.lost else (log, *descendants(log, history.every_log)):
        irreplaceable |= await find_sole_copies(store, each.marks) & pending.keys()
    # A build that the user has run since is no reason to stop.
    builds = BuildFolders(str(store.root))
    sources = await source_changes(store, {path: turn.changes[path] for path in foreign})
    rebuilt = {
        path
        for path in foreign - sources.keys()
        if builds.contains(path) or turn.changes[path].after.product
    }
    downloads = download_prefixes()
    rebuilt |= {path for path in foreign | in_use if path.startswith(downloads)}
    if on_conflict == "stop" and (conflicts := ((foreign | in_use) - rebuilt) | irreplaceable):
        held = ["changes of yours"] if foreign - rebuilt else []
        held += ["data that has no other copy"] if irreplaceable - foreign else []
        held += ["data that a running program has open"] if in_use - foreign else []
        raise ConflictError(sorted(conflicts), ", or ".join(held))
    kept = foreign | irreplaceable | in_use
    # A repository's files make sense only together, and so do a renamed file's two names.
    repositories = set(filter(None, map(repository_of, kept)))
    kept |= {path for path in pending if repository_of(path) in repositories}
    moved = homes_of(turn.changes).items()
    return kept | {path for path, home in moved if home in kept and path in pending}


def _listed(failures: dict[str, str]) -> str:
    return format_list([f"{path} ({reason})" for path, reason in failures.items()], 20)
