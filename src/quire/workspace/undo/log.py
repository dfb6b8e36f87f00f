"""The log of one turn's changes: a file of JSON lines that only grows."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

from quire.core.records import Record, new_id, now
from quire.core.work import ParentSpan
from quire.storage.json_lines import append_line, parse_lines, write_line
from quire.storage.owners import is_alive, this_process
from quire.storage.reading import NewerFormatError, Versioned
from quire.storage.saving import sync_folder
from quire.workspace.undo.store import Snapshot, UndoStore, decode_record, encode_record
from quire.workspace.undo.versions import FileVersion

FORMAT_VERSION = 2

LINKS_VARIABLE = "QUIRE_TURN_LINKS"
"""Names a folder beside a node's copy that gets a link to each log, for the merge to read."""

Activity = Literal["idle", "busy", "jobs", "shared"]
"""What may change files besides the user: nothing, a call, a job, or work that is in doubt."""

Author = Literal["agent", "delegate", "other"]
"""Whose work a change is: Quire's, another agent's, or a hook's, git history's or unknown."""


class _LogLine(Record, frozen=True, gc=False, tag_field="kind"):
    pass


class LogHeader(_LogLine, frozen=True, tag="turn"):
    """A log's first line.

    A `covered` turn is a worker's, and is undone with the turn that is its `parent`. In version 1
    it names none, since the orchestrator's own snapshots showed what its workers changed.
    """

    version: int
    id: str
    session: str
    task: str
    owner: str
    at: str
    covered: bool = False
    parent: ParentSpan | None = None


class Touched(_LogLine, frozen=True, tag="touch"):
    """The state of a path that is about to change.

    The path is relative to the project, or absolute. `span` numbers the turn's calls from 0, and
    its undos and redos from -1 downwards. A path is `named` if a tool wrote it, and not a command.
    """

    path: str
    before: FileVersion
    span: int
    time: float
    named: bool = False


class Saved(_LogLine, frozen=True, tag="save"):
    """The place of a version's content, by the `name` that the version gives.

    It is `file` in the store or, on another file system, in `folder`. A copy has its `content`.
    """

    name: str
    file: str
    size: int
    content: str = ""
    folder: str = ""


class Unsaved(_LogLine, frozen=True, tag="unsaved"):
    """Word that the version of this `name` was let go without a copy, as `undo.exclude` allows."""

    name: str


class Settled(_LogLine, frozen=True, tag="settle"):
    """The state in which a touched path was left. If `shared`, it may be the user's doing."""

    path: str
    after: FileVersion
    is_unchanged: bool = False
    shared: bool = False
    is_open: bool = False
    """Whether the path may change again without another touch."""


class Credited(_LogLine, frozen=True, tag="credit"):
    """Word of whose work a span's changes are or, with a `path`, its change to that one path."""

    span: int
    author: Author
    path: str = ""


class SnapshotMark(_LogLine, frozen=True, tag="mark"):
    """A snapshot of the fallback, and what goes on in `span` from it to the next.

    `outside`, in version 1, has written paths that are not in the project. The user may have had
    a part in how the `shared` ones came to be as they are.
    """

    snapshot: Snapshot
    then: Activity
    time: float
    outside: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    span: int = 0


class TreeTaken(_LogLine, frozen=True, tag="tree"):
    """A tree of the source files, which a receipt names and which is kept as long as the turn."""

    tree: str


class LogEnd(_LogLine, frozen=True, tag="end"):
    """The end of a turn and its jobs. If it was `killed`, another process wrote this line."""

    killed: bool = False


class MoveStarted(_LogLine, frozen=True, tag="moving"):
    """In version 1, the start of an undo or a redo, with a snapshot from before it."""

    snapshot: Snapshot


class MoveFinished(_LogLine, frozen=True, tag="moved"):
    """The end of an undo or a redo. They alternate, and each reverses the one before.

    In version 1 it has snapshots. Now the lines of its span say what it did.
    """

    at: str
    before: Snapshot | None = None
    after: Snapshot | None = None


Line = (
    LogHeader
    | Touched
    | Saved
    | Unsaved
    | Settled
    | Credited
    | SnapshotMark
    | TreeTaken
    | LogEnd
    | MoveStarted
    | MoveFinished
)

_PATH_LINE = re.compile(rb'"kind": ?"(?:touch|settle)"')

_unlogged_ends: set[str] = set()
"""The turns of this process that have ended, but whose logs had no room to say so."""


class TurnLog:
    """The log of one turn. What others append is not seen once it has been read, until `append`.

    Its `path_lines`, two for each change, are read each time. Its `other_lines` stay in memory.
    """

    def __init__(self, path: Path, header: LogHeader) -> None:
        self.path = path
        self.header = header
        self._is_name_synced = False
        self._appending = threading.Lock()

    @classmethod
    def create(
        cls, store: UndoStore, session: str, task: str, parent: ParentSpan | None
    ) -> "TurnLog":
        store.create()
        header = LogHeader(
            FORMAT_VERSION, new_id(), session, task, this_process(), now(), bool(parent), parent
        )
        name = f"{header.at.replace(':', '')}-{header.id}.jsonl"
        log = cls(store.folder / "turns" / name, header)
        try:
            append_line(log.path, encode_record(header))
        except OSError:
            log.path.unlink(missing_ok=True)  # or it might read as a turn that is running
            raise
        if links := os.environ.get(LINKS_VARIABLE):
            with suppress(OSError):  # then its deletions are not merged, and the merge says so
                (store.root.parent / links / name).symlink_to(log.path)
        return log

    def end(self) -> None:
        """End the turn. If that cannot be logged, it reads as a turn that was killed."""
        try:
            self.append(LogEnd())
        except OSError:
            _unlogged_ends.add(self.header.id)

    def append(self, *lines: Line, sync: bool = False) -> None:
        """Add all the lines or none. With `sync`, they and all before survive a loss of power."""
        vars(self).pop("_other_lines_and_length", None)
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND)
        try:
            with self._appending:
                size = os.lseek(descriptor, 0, os.SEEK_END)
                try:
                    write_line(descriptor, b"\n".join(map(encode_record, lines)))
                    if sync:
                        os.fsync(descriptor)
                except OSError:
                    os.ftruncate(descriptor, size)
                    raise
        finally:
            os.close(descriptor)
        if sync and not self._is_name_synced:
            sync_folder(self.path.parent)
            self._is_name_synced = True

    def path_lines(self) -> Iterator[Touched | Settled]:
        """Yield the lines that say how paths were found and left."""
        lines = islice(self._read(), self._other_lines_and_length[1])
        return parse_lines(lines, Touched | Settled, decode_record)

    @property
    def other_lines(self) -> list[Line]:
        """All lines but the `path_lines`."""
        return self._other_lines_and_length[0]

    @cached_property
    def _other_lines_and_length(self) -> tuple[list[Line], int]:
        others, length = [], 0
        for line in self._read():
            length += 1
            if not _PATH_LINE.search(line):
                others.append(line)
        return parse_log(others), length

    def _read(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:  # it may have been pruned
            yield from file

    @property
    def marks(self) -> list[SnapshotMark]:
        return [line for line in self.other_lines if isinstance(line, SnapshotMark)]

    @property
    def saves(self) -> dict[str, Saved]:
        return {line.name: line for line in self.other_lines if isinstance(line, Saved)}

    @property
    def moves(self) -> list[MoveFinished]:
        return [line for line in self.other_lines if isinstance(line, MoveFinished)]

    @property
    def is_undone(self) -> bool:
        return len(self.moves) % 2 == 1

    @property
    def has_ended(self) -> bool:
        return any(isinstance(line, LogEnd) for line in self.other_lines)

    @property
    def is_running(self) -> bool:
        if self.header.id in _unlogged_ends:
            return False
        return is_alive(self.header.owner, self.path) and not self.has_ended

    @property
    def snapshots(self) -> set[Snapshot]:
        moved = (each for move in self.moves for each in (move.before, move.after) if each)
        marked = (line for line in self.other_lines if isinstance(line, SnapshotMark | MoveStarted))
        return {*moved, *(line.snapshot for line in marked)}


def parse_log(lines: Iterable[bytes]) -> list[Line]:
    return list(parse_lines(lines, Line, decode_record))


def read_logs(store: UndoStore) -> list[TurnLog]:
    """Return the project's turns, oldest first."""
    paths = sorted(store.folder.glob("turns/*.jsonl"))
    return [TurnLog(path, header) for path in paths for header in _read_header(path)]


def descendants(log: TurnLog, logs: list[TurnLog]) -> Iterator[TurnLog]:
    """Yield the logs of a turn's workers, and of their commands on other nodes."""
    for child in logs:
        if child.header.parent and child.header.parent.turn == log.header.id:
            yield child
            yield from descendants(child, logs)


def _read_header(path: Path) -> Iterator[LogHeader]:
    """Yield a log's header, unless it is damaged or gone. The version is read before all else."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        first = [file.readline()]
        if any(each.version > FORMAT_VERSION for each in parse_lines(first, Versioned)):
            raise NewerFormatError(path)
        yield from parse_lines(first, LogHeader, decode_record)
