"""Measuring the room that Quire's files take on disk."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from quire.admin.stored_data import find_stored_data
from quire.core.errors import QuireError
from quire.core.records import Record
from quire.ledger.reader import parse_header
from quire.ledger.store import LEDGER_NAME
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.pruning import TurnFamily, saved_folders, store_folders, turn_families
from quire.workspace.undo.saved_files import folder_bytes
from quire.workspace.undo.store import UndoStore


class FileCensus:
    """The files at and under some paths, each counted once however many names it has."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files: dict[tuple[int, int], tuple[os.stat_result, set[str]]] = {}
        for path in paths:
            for name, status in _walk(str(path)):
                self._files.setdefault((status.st_dev, status.st_ino), (status, set()))[1].add(name)

    @property
    def size(self) -> int:
        """The bytes that deleting them would free. A file with a name elsewhere frees none."""
        return sum(size for size, _ in self._held_only_here())

    @property
    def shared_size(self) -> int:
        """The bytes of the files that have a name elsewhere."""
        return sum(512 * status.st_blocks for status, _ in self._files.values()) - self.size

    @property
    def last_written(self) -> float:
        return max((status.st_mtime for status, _ in self._files.values()), default=0)

    def freed(self) -> int:
        """Return the bytes of the files whose every name has gone since they were counted."""
        held = self._held_only_here()
        return sum(size for size, names in held if not any(map(os.path.lexists, names)))

    def _held_only_here(self) -> Iterator[tuple[int, set[str]]]:
        for status, names in self._files.values():
            if len(names) >= status.st_nlink:
                yield 512 * status.st_blocks, names


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):  # an open session may remove a file at any time
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
            return
        for name in os.listdir(path):  # noqa: PTH208
            yield from _walk(f"{path}/{name}")


class FolderUsage(Record, frozen=True):
    """The bytes that Quire keeps at a path."""

    what: str
    path: str
    size: int


class TurnUsage(Record, frozen=True):
    """The bytes that dropping one turn would free, apart from its trees."""

    turn: str
    at: str
    task: str
    size: int
    running: bool


class UndoUsage(Record, frozen=True):
    """The bytes that undo keeps for one project.

    `deleted` files have no name but undo's link, and `shared` ones have, so they take no room.
    The folders `elsewhere` are on other file systems, and are included in the other figures.
    """

    project: str | None
    exists: bool | None
    store: str
    size: int
    copies: int
    deleted: int
    shared: int
    builds: int
    trees: int
    elsewhere: list[FolderUsage]
    turns: list[TurnUsage]
    fault: str | None


class StorageUsage(Record, frozen=True):
    """All that Quire keeps: undo for this project and for others, and the `rest`."""

    size: int
    budget: int
    undo: UndoUsage
    other_projects: list[UndoUsage]
    rest: list[FolderUsage]


def measure_storage(store: UndoStore) -> StorageUsage:
    """Measure all that Quire keeps, as seen from the project of `store`."""
    own = measure_undo(store)
    others = sorted(map(measure_undo, other_stores(store)), key=lambda each: -each.size)
    rest = [
        FolderUsage(each.location.description, str(each.location.path), FileCensus(each.items).size)
        for each in find_stored_data(store.paths, ("state", "data", "cache"))
        if each.items and each.location.path != store.paths.snapshots
    ]
    rest.sort(key=lambda each: -each.size)
    total = sum(each.size for each in (own, *others)) + sum(each.size for each in rest)
    return StorageUsage(total, store.limits.max_bytes, own, others, rest)


def measure_undo(store: UndoStore) -> UndoUsage:
    logs = store.folder.glob("turns/*")
    folders = {log: saved_folders(store.folder, store.root, log) for log in logs}
    saved = [folder for each in folders.values() for folder in each]
    outside = [folder for folder in saved if not folder.is_relative_to(store.folder)]
    elsewhere = [
        FolderUsage("saved files", str(top), FileCensus(f for f in outside if f.parent == top).size)
        for top in sorted({folder.parent for folder in outside})
    ]
    turns = []
    fault = None
    try:
        for family in turn_families(read_logs(store)):
            header = family[0].header
            files = (each for log in family for each in (log.path, *folders.get(log.path, ())))
            running = any(log.is_running for log in family)
            turns.append(
                TurnUsage(header.id, header.at, header.task, FileCensus(files).size, running)
            )
    except (QuireError, OSError) as error:
        fault = str(error)
    links = FileCensus(folder / "links" for folder in saved)
    is_known = store.root != store.folder
    return UndoUsage(
        project=str(store.root) if is_known else None,
        exists=not is_gone(store.root) if is_known else None,
        store=str(store.folder),
        size=FileCensus([store.folder, *outside]).size,
        copies=sum(folder_bytes(folder / "copies") for folder in saved),
        deleted=links.size,
        shared=links.shared_size,
        builds=FileCensus(folder / "rebuildable" for folder in saved).size,
        trees=FileCensus(each for each in store.folder.glob("*") if each.name != "saved").size,
        elsewhere=elsewhere,
        turns=turns,
        fault=fault,
    )


def files_of_turn(store: UndoStore, family: TurnFamily) -> list[Path]:
    """Return a turn's logs and the folders of its saved files."""
    logs = [log.path for log in family]
    return logs + [each for log in logs for each in saved_folders(store.folder, store.root, log)]


def other_stores(store: UndoStore) -> list[UndoStore]:
    """Open the stores of all other projects. One whose project is unknown is its own root."""
    stores = []
    for folder in store_folders(store.paths):
        if folder.resolve() != store.folder and not folder.is_symlink():
            other = UndoStore(store.paths, store.root, store.runner, store.limits)
            other.folder = folder.resolve()
            other.root = _project_of(other) or other.folder
            stores.append(other)
    return stores


def is_gone(project: Path) -> bool:
    """Tell whether it is certain that nothing is at a project's path."""
    try:
        project.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _project_of(store: UndoStore) -> Path | None:
    """Return where a store's project last was. If it is not recorded, its sessions may say."""
    if root := store.paths.project_with_id(store.folder.name):
        return root
    ledgers = store.paths.sessions.glob(f"{store.folder.name}/*/{LEDGER_NAME}")
    return next(filter(None, map(folder_of_session, ledgers)), None)


def folder_of_session(ledger: Path) -> Path | None:
    """Return the folder in which a session was started, if its ledger can be read."""
    with suppress(QuireError, OSError), ledger.open("rb") as file:
        return Path(parse_header(file.readline(), ledger).cwd)
    return None
