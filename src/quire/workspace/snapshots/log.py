"""The record of one turn's snapshots: a file of JSON lines that only grows."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

from quire.core.records import Record, new_id, now
from quire.storage.json_lines import append_line, parse_lines
from quire.storage.owners import is_alive, this_process
from quire.storage.reading import NewerFormatError, Versioned
from quire.storage.spilling import SpillingDict
from quire.workspace.snapshots.store import Snapshot, SnapshotStore, decode_record, encode_record

FORMAT_VERSION = 1

Activity = Literal["idle", "busy", "jobs", "shared"]
"""What may change files besides the user: nothing, a call, the turn's own jobs, or older jobs."""


class LogHeader(Record, frozen=True, tag="turn", tag_field="kind"):
    """A log's first line. A `covered` turn is a worker's, and is undone with its orchestrator's."""

    version: int
    id: str
    session: str
    task: str
    owner: str
    at: str
    covered: bool = False


class SnapshotMark(Record, frozen=True, gc=False, tag="mark", tag_field="kind"):
    """A snapshot, and what goes on from it to the next.

    `outside` has written paths that are not in the project. The user may have had a part in
    how the `shared` ones came to be as they are.
    """

    snapshot: Snapshot
    then: Activity
    time: float
    outside: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


class LogEnd(Record, frozen=True, tag="end", tag_field="kind"):
    """The end of a turn and its jobs. If it was `killed`, another process wrote this line."""

    killed: bool = False


class MoveStarted(Record, frozen=True, tag="moving", tag_field="kind"):
    """The start of an undo or a redo, with a snapshot from before it touches anything."""

    snapshot: Snapshot


class MoveFinished(Record, frozen=True, tag="moved", tag_field="kind"):
    """The end of an undo or a redo. They alternate, and each reverses the one before."""

    before: Snapshot
    after: Snapshot
    at: str


Line = LogHeader | SnapshotMark | LogEnd | MoveStarted | MoveFinished


class RunningLog:
    """The log of a turn of this process, while it is written."""

    def __init__(self, store: SnapshotStore, session: str, task: str, *, covered: bool) -> None:
        self.header = LogHeader(
            FORMAT_VERSION, new_id(), session, task, this_process(), now(), covered
        )
        name = f"{self.header.at.replace(':', '')}-{self.header.id}.jsonl"
        self.path = store.folder / "turns" / name
        _append(self.path, self.header)
        self.marks = SpillingDict[int, SnapshotMark]()
        """The marks, by the number of the span that each begins."""

    def mark(self, mark: SnapshotMark) -> None:
        _append(self.path, mark)
        self.marks[len(self.marks)] = mark

    def end(self) -> None:
        _append(self.path, LogEnd())


class TurnLog:
    """A turn's log, as read back from disk."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        assert isinstance(lines[0], LogHeader)
        self.path = path
        self.lines = lines
        self.header = lines[0]

    def append(self, line: Line) -> None:
        _append(self.path, line)
        self.lines.append(line)

    @property
    def marks(self) -> list[SnapshotMark]:
        return [line for line in self.lines if isinstance(line, SnapshotMark)]

    @property
    def moves(self) -> list[MoveFinished]:
        return [line for line in self.lines if isinstance(line, MoveFinished)]

    @property
    def saved_before_move(self) -> Snapshot:
        """The snapshot from the first attempt, since an undo that failed may be repeated."""
        attempts = takewhile(lambda line: isinstance(line, MoveStarted), reversed(self.lines))
        return [line.snapshot for line in attempts if isinstance(line, MoveStarted)][-1]

    @property
    def is_undone(self) -> bool:
        return len(self.moves) % 2 == 1

    @property
    def has_ended(self) -> bool:
        return any(isinstance(line, LogEnd) for line in self.lines)

    @property
    def was_killed(self) -> bool:
        return LogEnd(killed=True) in self.lines

    @property
    def is_running(self) -> bool:
        return not self.has_ended and is_alive(self.header.owner, self.path)

    @property
    def snapshots(self) -> set[Snapshot]:
        moved = (each for move in self.moves for each in (move.before, move.after))
        marked = (line for line in self.lines if isinstance(line, SnapshotMark | MoveStarted))
        return {*moved, *(line.snapshot for line in marked)}


def read_logs(store: SnapshotStore) -> list[TurnLog]:
    """Return the project's turns, oldest first. A line that was torn is passed over."""
    logs = []
    for path in sorted(store.folder.glob("turns/*.jsonl")):
        try:
            texts = path.read_bytes().splitlines()
        except FileNotFoundError:  # another Quire has just pruned it
            continue
        if texts and _is_newer(texts[0]):
            raise NewerFormatError(path)
        lines: list[Line] = list(parse_lines(texts, Line, decode_record))
        if lines and isinstance(lines[0], LogHeader):
            logs.append(TurnLog(path, lines))
    return logs


def _append(path: Path, line: Line) -> None:
    append_line(path, encode_record(line))


def _is_newer(header: bytes) -> bool:
    """Tell whether a log has a newer format. Only the version is read, as all else may differ."""
    with suppress(ValueError):
        return bool(decode_record(header, Versioned).version > FORMAT_VERSION)
    return False
