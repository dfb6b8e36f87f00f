"""Choosing what `quire prune` removes, and removing it without harm to what stays."""

import fcntl
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.admin.disk_usage import (
    FileCensus,
    files_of_turn,
    folder_of_session,
    is_gone,
    other_stores,
)
from quire.admin.stored_data import LocationContents, find_stored_data, remove_stored_data
from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.core.text import one_line
from quire.ledger.store import LEDGER_NAME, WORKERS_FOLDER, SessionStore
from quire.receipts.open_runs import open_runs
from quire.settings.paths import PROJECT_FOLDER, WORKTREES
from quire.storage.owners import is_alive_here, is_elsewhere
from quire.storage.writer_lock import LINK_NAME, LockedError, WriterLock, may_be_writing
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.pruning import (
    TurnFamily,
    delete_store,
    drop_objects,
    drop_turns,
    is_in_use,
    turn_families,
)
from quire.workspace.undo.store import UndoStore

PruneKind = Literal["undo", "builds", "sessions", "caches", "models", "evals", "set-aside"]

LOSSES: dict[PruneKind, str] = {
    "undo": "These turns can no longer be undone, redone or shown, and the files that they deleted "
    "or overwrote are gone for good. Their receipts still verify, but a later `quire commit` "
    "cannot credit their changes or checks.",
    "sessions": "These sessions can no longer be resumed or exported. Their receipts still verify "
    "by signature, but can no longer be compared with the session's ledger.",
    "models": "A model is downloaded again when it is next used, which needs a network.",
    "evals": "These evals can no longer be shown, compared or resumed.",
    "set-aside": "What the files held before these rollbacks is gone for good.",
}
"""What the user gives up with each kind. The other kinds are made again, and need no question."""

_TREE_PARTS = ("objects", "notes", "index", "source-index")
_BLOB_SUFFIX = re.compile(rb"\.(?<=[0-9a-f]{16}\.)")


class PruneChoice(Record, frozen=True):
    """What the user asked to free. `turns` are starts of ids, and `older_than` is in seconds."""

    kinds: frozenset[PruneKind] = frozenset()
    turns: tuple[str, ...] = ()
    older_than: float = 0
    all_projects: bool = False
    gone: bool = False


class Removal(Record, frozen=True):
    """One thing to remove: a turn or the trees of a `store`, or else `paths` in a `location`."""

    kind: PruneKind
    name: str
    what: str
    paths: tuple[Path, ...]
    store: UndoStore | None = None
    location: LocationContents | None = None

    @property
    def key(self) -> tuple[str, Path]:
        return self.name, self.paths[0].parent if self.name == "blobs" else self.paths[0]


class PrunePlan:
    """The `removals` that a choice comes to at this moment, and why other things are `kept`."""

    def __init__(self, store: UndoStore, choice: PruneChoice) -> None:
        self.removals: list[Removal] = []
        self.kept: list[str] = []
        self._store = store
        self._choice = choice
        self._paths = paths = store.paths
        self._plan_undo()
        if "sessions" in choice.kinds:
            self._plan_sessions()
            self._plan_blobs()
        for kind, folders in (
            ("caches", (paths.cache / "index", paths.build_cache, paths.cache / "servers")),
            ("models", (paths.models,)),
            ("evals", (paths.evals,)),
            ("set-aside", (paths.set_aside,)),
        ):
            for chosen in choice.kinds & {kind}:
                for folder in folders:
                    self._plan_folder(chosen, folder)

    def _plan_undo(self) -> None:
        choice = self._choice
        if not (choice.turns or choice.kinds & {"undo", "builds"}):
            return
        stores = [self._store]
        if choice.all_projects or choice.gone:
            stores += other_stores(self._store)
        found: list[tuple[UndoStore, list[TurnFamily]]] = []
        for store in (each for each in stores if not choice.gone or is_gone(each.root)):
            try:
                found.append((store, turn_families(read_logs(store))))
            except (QuireError, OSError) as error:
                self.kept.append(f"Undo for {store.root} cannot be read: {error}")
        ids = [family[0].header.id for _, families in found for family in families]
        named = {_find_turn(name, ids) for name in choice.turns}
        for store, families in found:
            dropped = [self._plan_turn(store, family, named) for family in families]
            if all(dropped) and (dropped or "undo" in choice.kinds):
                self._plan_trees(store)

    def _plan_turn(self, store: UndoStore, family: TurnFamily, named: set[str]) -> bool:
        """Plan to remove a turn or its build output, and tell whether the whole turn goes."""
        header = family[0].header
        kinds = self._choice.kinds
        is_whole = header.id in named if named else "undo" in kinds
        if not (is_whole or "builds" in kinds) or not self._is_old(log.path for log in family):
            return False
        if any(log.is_running for log in family):
            self.kept.append(f"Turn {header.id} is running.")
            return False
        what = one_line(header.task, 50) + ("" if store is self._store else f" ({store.root})")
        files = files_of_turn(store, family)
        if is_whole:
            self.removals.append(Removal("undo", header.id, what, tuple(files), store))
        elif built := tuple(filter(Path.is_dir, (each / "rebuildable" for each in files))):
            self.removals.append(Removal("builds", header.id, what, built))
        return is_whole

    def _plan_trees(self, store: UndoStore) -> None:
        files = tuple(store.folder / name for name in _TREE_PARTS)
        if not (is_gone(store.root) or FileCensus(files[:2]).size):
            return
        if is_in_use(store):
            self.kept.append(f"The trees of {store.root} are in use.")
        else:
            self.removals.append(Removal("undo", "trees", str(store.root), files, store))

    def _plan_sessions(self) -> None:
        unsealed = {self._paths.sessions / run.ledger for run in open_runs(self._paths, [])}
        for location, folder in self._items(self._paths.sessions):
            ledger = folder / LEDGER_NAME
            if folder.is_symlink() or not (self._is_in_scope(ledger) and self._is_old([ledger])):
                continue
            if _is_open(ledger):
                self.kept.append(f"Session {folder.name} is open.")
            elif ledger in unsealed:
                self.kept.append(f"Session {folder.name} has a run with no receipt yet.")
            elif not ledger.exists() and self._open_work:  # it may be being made
                continue
            elif folder.parent.name == WORKERS_FOLDER and self._open_work:
                self._keep_for_open_work("Workers' sessions")
            else:
                what = str(folder_of_session(ledger) or "")
                self.removals.append(
                    Removal("sessions", folder.name, what, (folder,), location=location)
                )

    def _is_in_scope(self, ledger: Path) -> bool:
        root = self._store.root
        if self._choice.gone:
            is_own = SessionStore(self._paths.sessions).is_in_project(ledger, root)
            return not is_own and self._has_lost_its_project(ledger)
        if self._choice.all_projects:
            return True
        if ledger.parents[1].name == WORKERS_FOLDER:
            folder = folder_of_session(ledger)
            return folder is not None and root in (folder, *_worktree_owners(folder))
        return SessionStore(self._paths.sessions).is_in_project(ledger, root)

    def _has_lost_its_project(self, ledger: Path) -> bool:
        """Tell whether a session's project is neither where it began nor where it last was."""
        if (folder := folder_of_session(ledger)) is None:
            return False
        places = [folder, *_worktree_owners(folder)]
        places += filter(None, [self._paths.project_with_id(ledger.parents[1].name)])
        return all(map(is_gone, places))

    def _plan_blobs(self) -> None:
        """Plan to remove the images and long results that nothing which stays names."""
        items = [item for item in self._items(self._paths.blobs) if self._is_old([item[1]])]
        if items and self._open_work:
            self._keep_for_open_work("Images and long results")
        elif items:
            going = {each.paths[0] for each in self.removals if each.kind == "sessions"}
            used = _blobs_in_use(self._store, going)
            if unused := tuple(path for _, path in items if path.stem not in used):
                what = "images and long results that no other session uses"
                self.removals.append(
                    Removal("sessions", "blobs", what, unused, location=items[0][0])
                )

    def _plan_folder(self, kind: PruneKind, folder: Path) -> None:
        items = [each for each in self._items(folder) if each[1].name != ".lock"]
        groups: dict[str, list[Path]] = {}
        for _, path in items:  # an eval's folder goes with its result, a database with its journal
            groups.setdefault(path.stem, []).append(path)
        for name, paths in groups.items():
            if not self._is_old(paths):
                continue
            location = items[0][0]
            what = location.location.description
            if kind == "evals" and any(map(_has_live_writer, paths)):
                self.kept.append(f"{name} is running.")
            elif kind != "evals" and self._open_work:
                self._keep_for_open_work(what.capitalize())
            elif kind == "models" and _is_locked(folder / ".lock"):
                self.kept.append(f"{name} stays while a model is being downloaded.")
            else:
                self.removals.append(Removal(kind, name, what, tuple(paths), location=location))

    def _items(self, folder: Path) -> list[tuple[LocationContents, Path]]:
        found = (each for each in self._stored if each.location.path == folder)
        return [(location, item) for location in found for item in location.items]

    def _is_old(self, paths: Iterable[Path]) -> bool:
        age = self._choice.older_than
        return not age or FileCensus(paths).last_written < time.time() - age

    def _keep_for_open_work(self, what: str) -> None:
        if (reason := f"{what} may be in use by {self._open_work}.") not in self.kept:
            self.kept.append(reason)

    @cached_property
    def _stored(self) -> list[LocationContents]:
        return find_stored_data(self._paths, ("state", "data", "cache"))

    @cached_property
    def _open_work(self) -> str | None:
        """The name of a session that is open or of an eval that runs, on any machine."""
        ledgers = filter(_is_open, self._paths.sessions.glob(f"*/*/{LEDGER_NAME}"))
        evals = filter(_has_live_writer, self._paths.evals.glob("*/"))
        names = [*(f"session {each.parent.name}" for each in ledgers), *(e.name for e in evals)]
        return names[0] if names else None


async def carry_out(
    store: UndoStore, choice: PruneChoice, agreed: Sequence[Removal]
) -> list[Removal]:
    """Remove what was agreed and has not come into use since, and return what was removed."""
    free = {each.key: each for each in PrunePlan(store, choice).removals}
    removals = [replace(each, store=free[each.key].store) for each in agreed if each.key in free]
    done = [each for each in removals if not each.store and _remove_files(store, each)]
    for each_store in dict.fromkeys(each.store for each in removals if each.store):
        own = [each for each in removals if each.store is each_store]
        drop_turns(each_store, {each.name for each in own})
        if is_gone(each_store.root) and not (read_logs(each_store) or is_in_use(each_store)):
            delete_store(each_store.paths, each_store.folder)
        else:
            await drop_objects(each_store)
        done += (each for each in own if each.name == "trees" or not each.paths[0].exists())
    return done


def count_before(removals: Iterable[Removal]) -> FileCensus:
    """Count all that these removals may free, with the objects that only their turns need."""
    paths: list[Path] = []
    for removal in removals:
        paths += removal.paths
        if removal.store:
            parts = ("",) if is_gone(removal.store.root) else _TREE_PARTS
            paths += (removal.store.folder / name for name in parts)
    return FileCensus(dict.fromkeys(paths))


def _remove_files(store: UndoStore, removal: Removal) -> bool:
    paths = removal.paths
    if removal.location is None:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
        return True
    if removal.name == "blobs":  # a session that was to go may have stayed
        used = _blobs_in_use(store, set())
        paths = tuple(path for path in paths if path.stem not in used)
    elif removal.kind == "sessions":
        ledger = paths[0] / LEDGER_NAME
        try:
            # It is deleted once it is closed, as NFS keeps an open file under another name.
            with suppress(FileNotFoundError), closing(WriterLock(ledger)):
                ledger.rename(ledger.with_name("dropped"))
        except LockedError:
            return False
    if paths:
        remove_stored_data(store.paths, [replace(removal.location, items=paths)])
    return bool(paths)


def _find_turn(name: str, ids: list[str]) -> str:
    found = [each for each in ids if name and each.startswith(name.lower())]
    if len(found) != 1:
        raise UsageError(
            f"`{name}` fits {'several turns' if found else 'no turn'}. Nothing was removed. "
            "`quire prune --undo --dry-run` lists the turns, and `quire prune --help` the options."
        )
    return found[0]


def _blobs_in_use(store: UndoStore, leaving_out: set[Path]) -> set[str]:
    """Return the hashes of the blobs that sessions, batches of workers and fleets name."""
    paths = store.paths
    ledgers = (f for f in paths.sessions.glob("*/*/*") if f.parent not in leaving_out)
    used = set[str]()
    for path in (*ledgers, *paths.batches.glob("*"), *paths.fleet_runs.glob("*/*")):
        if path.is_file():
            with suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    ends = (match.start() for match in _BLOB_SUFFIX.finditer(line))
                    used.update(line[end - 16 : end].decode() for end in ends)
    return used


def _worktree_owners(folder: Path) -> Iterator[Path]:
    """Yield the project in whose worktrees a folder lies, if it does."""
    for above in folder.parents:
        if above.parts[-2:] == (PROJECT_FOLDER, WORKTREES):
            yield above.parents[1]


def _writer_of(folder: Path) -> str | None:
    with suppress(OSError):
        return str((folder / LINK_NAME).readlink())
    return None


def _is_open(ledger: Path) -> bool:
    owner = _writer_of(ledger.parent)
    return owner is not None and may_be_writing(ledger, owner)


def _has_live_writer(folder: Path) -> bool:
    owner = _writer_of(folder)
    return owner is not None and (is_elsewhere(owner) or is_alive_here(owner))


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
