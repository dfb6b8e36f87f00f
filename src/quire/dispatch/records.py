"""A batch as it is stored, so that it can be collected after a restart."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.records import Record, timestamp, to_json
from quire.core.work import Origin, WorkerRun
from quire.dispatch.board import BoardEntry
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry
from quire.storage.reading import read_stored
from quire.storage.saving import save_atomically

FORMAT_VERSION = 1
_MOST_LISTED = 200


class StoredFile(Record, frozen=True):
    """A file's content, as the name of a blob, and its mode as git gives it."""

    blob: str
    mode: str


class CandidateEdit(Record, frozen=True):
    """A candidate's change to one file. One that `is_uncopied` could not be saved."""

    path: str
    before: StoredFile | None
    after: StoredFile | None
    is_uncopied: bool = False


class StepRecord(Record, frozen=True):
    """A step, with each of its attempts. One that `is_over` with none was skipped."""

    id: str
    step: str
    agent: str
    runs: list[WorkerRun]
    is_over: bool


class BatchRecord(Record, frozen=True):
    """The stored state of a batch.

    `candidates` has each competitor's changes. `owner` names the process that runs the batch.
    """

    version: int
    id: str
    project: str
    topology: str
    owner: str
    assignments: list[StepRecord]
    is_over: bool = False
    board: list[BoardEntry] = []
    candidates: dict[str, list[CandidateEdit]] = {}
    conclusion: str = ""
    failed: bool = False
    origin: Origin = "agent"

    @property
    def runs(self) -> list[WorkerRun]:
        return [run for each in self.assignments for run in each.runs]

    def has(self, name: str) -> bool:
        """Tell whether this is the id of the batch, or of an assignment or a run in it."""
        return name in (self.id, *(a.id for a in self.assignments), *(r.id for r in self.runs))


def batch_path(paths: Paths, batch: str) -> Path:
    return paths.batches / f"{batch}.json"


def save_batch(paths: Paths, record: BatchRecord) -> None:
    paths.batches.mkdir(mode=0o700, parents=True, exist_ok=True)
    save_atomically(batch_path(paths, record.id), to_json(record), sync=record.is_over)


def latest_batches(paths: Paths, root: Path) -> list[BatchRecord]:
    """Return a project's newest batches, oldest first."""
    found: list[BatchRecord] = []
    for path in sorted(paths.batches.glob("*.json"), key=os.path.getmtime, reverse=True):
        with suppress(UsageError):
            found.append(load_batch(paths, root, path.stem))
        if len(found) == _MOST_LISTED:
            break
    return found[::-1]


def load_batch(paths: Paths, root: Path, batch: str) -> BatchRecord:
    path = batch_path(paths, batch.strip().lower())
    if not (batch.strip().isalnum() and path.is_file()):
        raise UsageError(f"There is no batch `{batch}`.")
    remedy = "`quire receipt list` still has its runs"
    record = read_stored(path, BatchRecord, newest=FORMAT_VERSION, remedy=remedy)
    written = timestamp(datetime.fromtimestamp(path.stat().st_mtime, UTC))
    if ProjectRegistry(paths.state).locate(record.project, written) != root:
        raise UsageError(f"Batch {record.id} is of another project.")
    return record
