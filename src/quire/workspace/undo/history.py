"""The history of the turns that changed one project, whichever session they were in."""

import time
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.storage.owners import HEARTBEAT_SECONDS
from quire.workspace.files import remove_drafts
from quire.workspace.git import PLAIN_DIFF
from quire.workspace.undo.build_files import is_in_cache
from quire.workspace.undo.changes import (
    Changes,
    is_open,
    log_events,
    net_changes,
    observe,
    touches_of,
    turn_events,
)
from quire.workspace.undo.git_files import repository_of
from quire.workspace.undo.log import (
    LogEnd,
    Saved,
    Settled,
    SnapshotMark,
    Touched,
    TurnLog,
    descendants,
    read_logs,
)
from quire.workspace.undo.new_paths import OWN, path_and_parents
from quire.workspace.undo.report import build_output_line, describe_uncopied
from quire.workspace.undo.scanned import changed_without_a_copy, differences_between
from quire.workspace.undo.scanner import TreeScanner
from quire.workspace.undo.sources import built_changes, source_changes, store_content
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import ABSENT, status_of

_GRACE_SECONDS = HEARTBEAT_SECONDS + 4  # for which a killed turn's commands may go on


class TurnChanges(Record, frozen=True):
    """The changes of one turn. `lost` has the paths that cannot be restored, with the reason."""

    log: TurnLog
    changes: Changes
    lost: dict[str, str]
    build_note: str = ""
    """A line on the build output, if that was taken out of the changes."""

    @property
    def files(self) -> list[str]:
        """The changed files. All that changed in a repository's own folder counts as one."""
        files = (path for path, change in self.changes.items() if not change.is_folder)
        return list(dict.fromkeys(repository_of(path) or path for path in files))

    @property
    def shared(self) -> list[str]:
        """The changed files in which somebody else may have had a part."""
        return [path for path, c in self.changes.items() if c.shared and not c.is_folder]


class UndoHistory:
    """A project's turns that can be shown or undone, read from their logs."""

    def __init__(self, store: UndoStore) -> None:
        self._store = store
        self.every_log = read_logs(store)
        self.logs = [log for log in self.every_log if not log.header.covered]

    async def turns(self) -> list[TurnChanges]:
        """Return the turns that changed anything, newest first."""
        every = [await self.load(log) for log in reversed(self.logs)]
        return [turn for turn in every if turn.changes or turn.lost]

    async def find(self, name: str | None) -> TurnChanges:
        """Return the turn whose id starts with `name`, or else the newest that is not undone."""
        wanted = [log for log in self.logs if name and log.header.id.startswith(name.lower())]
        if name is not None and len(wanted) != 1:
            fits = "several turns" if wanted else "no turn"
            raise UsageError(f"`{name}` fits {fits} here. `quire diff --list` lists them.")
        for log in wanted or (log for log in reversed(self.logs) if not log.is_undone):
            turn = await self.load(log)
            if wanted or turn.changes or turn.lost:
                return turn
        raise QuireError(f"No turn has changes left in {self._store.root}.")

    async def load(self, log: TurnLog) -> TurnChanges:
        """Return a turn's changes, after finishing whatever a kill or a failure left open."""
        store = self._store
        family = [log, *descendants(log, self.every_log)]
        for each in family:
            if not each.is_running:
                await close_log(store, each)
        changes = net_changes(await turn_events(store, log, self.every_log))
        restorable = {path: change for path, change in changes.items() if change.is_restorable}
        if scanned := {path for path, change in restorable.items() if change.scanned}:
            for path in scanned & await self._changed_by_others(family):
                restorable[path] = replace(restorable[path], shared=True)
        return TurnChanges(log, restorable, _losses(store, family, changes))

    async def without_build_output(self, turn: TurnChanges) -> TurnChanges:
        """Return a turn as a diff shows it, with one line in place of what it built."""
        built = await built_changes(self._store, turn.changes)
        holders = {above for path in built for above in path_and_parents(path)}
        rest = {
            path: change
            for path, change in turn.changes.items()
            if not (path in built or (change.is_folder and path in holders))
        }
        return replace(turn, changes=rest, build_note=build_output_line(turn.changes, built))

    async def patch(self, turn: TurnChanges, *, binary: bool = False) -> tuple[bytes, Changes]:
        """Return a turn's changes to source as git would show them, and the changes left out."""
        store = self._store
        saves = family_saves(turn.log, self.every_log)
        moved = {change.after.inode: path for path, change in turn.changes.items()}
        # An undo uses up a saved link, and the redo saves the same file under another name.
        moves = len(turn.log.moves)
        resaved = {t.path: t.before for t, _ in touches_of(turn.log) if t.span == -moves}
        rows: tuple[list[str], list[str]] = [], []
        others = dict(turn.changes)
        for path, change in (await source_changes(store, turn.changes)).items():
            before = change.before
            if moves and (again := resaved.get(path)) and again.matches(before):
                before = again
            versions = enumerate((before, change.after))
            sides = [(side, v) for side, v in versions if v.content or v.mtime]
            found = [
                store_content(store, v, saves, [path, moved.get(v.inode, path)]) for _, v in sides
            ]
            if sides and all(found):
                del others[path]
                for (side, version), content in zip(sides, found, strict=True):
                    rows[side].append(f"{version.git_mode} {content}\t{path}")
        with store.scratch_folder() as folder:
            trees = []
            for side, given in enumerate(rows):
                index = folder / str(side)
                await store.fields("update-index", "-z", "--index-info", index=index, given=given)
                trees.append(await store.write_tree(index))
        form = ("--binary",) if binary else ()
        patch = await store.output("diff-tree", "-r", "-M", "-p", *form, *PLAIN_DIFF, *trees)
        holders = {above for path in turn.changes for above in [*path_and_parents(path)][1:]}
        return patch, {p: c for p, c in others.items() if not (c.is_folder and p in holders)}

    async def _changed_by_others(self, family: list[TurnLog]) -> set[str]:
        """Return what other sessions changed while a turn's snapshots watched the project."""
        times = [mark.time for log in family for mark in log.marks]
        session = family[0].header.session
        changed = set[str]()
        for other in self.every_log:
            if other not in family and other.header.session != session:
                began = _time_of(other)
                if began < max(times) and min(times) < _last_written(other):
                    events = await log_events(self._store, other)
                    changed |= {e.path for e in events if e.span >= 0 and e.time > min(times)}
        return changed


def family_saves(log: TurnLog, logs: list[TurnLog]) -> dict[str, Saved]:
    """Return the saved files of a turn and of its workers, by name.

    What one of them only renamed, or appended to, is saved by whichever then threatens it.
    """
    family = [log, *descendants(log, logs)]
    saves = {name: saved for each in family for name, saved in each.saves.items()}
    lines = (line for each in family for line in each.path_lines() if isinstance(line, Touched))
    originals = (line for line in lines if line.span >= 0 and line.before.saved)
    later: dict[int, Saved] = {}
    for line in sorted(originals, key=lambda line: line.time, reverse=True):
        version = line.before
        if version.saved in saves:
            later[version.inode] = saves[version.saved]
        elif (saved := later.get(version.inode)) and saved.size >= version.size:
            saves[version.saved] = saved
    return saves


def _losses(store: UndoStore, family: list[TurnLog], changes: Changes) -> dict[str, str]:
    """Return, for each path that cannot be restored, what happened and why it has no copy."""
    restorable = {path for path, change in changes.items() if change.is_restorable}
    outcomes: dict[str, tuple[str, str]] = {}
    for log in family:
        outcomes |= changed_without_a_copy(store, log.marks, restorable)
    for path, change in changes.items():
        if change.before.kind == "uncopied":
            what = "deleted" if change.after == ABSENT else "changed"
            outcomes[path] = what, change.before.content
        elif not change.is_restorable:
            outcomes[path] = "created", change.after.content
    lost = {path: "outside the project" for mark in family[0].marks for path in mark.outside}
    lost |= {
        p: f"{what}; {describe_uncopied(why)}" for p, (what, why) in outcomes.items() if why != OWN
    }
    return {path: lost[path] for path in sorted(lost) if not is_in_cache(path)}


async def close_killed_turn(store: UndoStore, session: str) -> TurnLog | None:
    """Return the last turn of a session that is known to be dead, after ending it."""
    logs = [log for log in read_logs(store) if log.header.session == session]
    if logs:
        await close_log(store, logs[-1])
    return logs[-1] if logs else None


async def close_log(store: UndoStore, log: TurnLog) -> None:
    """Note how a turn left the paths that it could not note itself, as after a kill.

    What has changed since its last sign of life may be the user's doing.
    """
    died = _last_written(log) + _GRACE_SECONDS
    left_open = [(t, settled) for t, settled in touches_of(log) if is_open(settled)]
    lines: list[Settled | SnapshotMark | LogEnd] = [
        Settled(t.path, observe(store, t.path), shared=changed_at(store.root / t.path) > died)
        for t, settled in left_open
        if not settled or _can_be_seen(store.root / t.path)
    ]
    for touched, settled in left_open:
        if touched.named and not settled:
            remove_drafts(store.root / touched.path)
    if log.marks and (last := log.marks[-1]).then != "idle":
        with closing(TreeScanner(store)) as scanner:
            present = await scanner.take()
        found = await differences_between(store, last.snapshot, present)
        newer = {path for path in found if changed_at(store.root / path) > died}
        # The files in a folder that was moved here keep their times.
        late = tuple(path for path in found if newer.intersection(path_and_parents(path)))
        lines.append(SnapshotMark(present, "idle", min(died, time.time()), shared=late))
    if not log.has_ended:
        lines.append(LogEnd(killed=True))
    if lines:
        log.append(*lines)


def _can_be_seen(path: Path) -> bool:
    """Tell whether a path's state can be learnt, which a closed folder above it prevents."""
    try:
        status_of(path)
    except OSError:
        return False
    return True


def changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_ctime
    return 0


def _last_written(log: TurnLog) -> float:
    with suppress(OSError):
        return log.path.stat().st_mtime
    return 0


def _time_of(log: TurnLog) -> float:
    return datetime.fromisoformat(log.header.at).timestamp()
