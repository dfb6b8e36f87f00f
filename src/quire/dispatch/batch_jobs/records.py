"""The stored records of batch jobs, which several processes may read and change."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.process import Runner
from quire.core.records import Record, to_json
from quire.dispatch.copies import SentTree
from quire.dispatch.transports import JOB_PREFIX, Transport, open_transport
from quire.settings.paths import Paths
from quire.settings.schema import Node
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1

_FILE = "job.json"


class JobEnd(Record, frozen=True):
    """How a job ended. `said` has the last words of a scheduler or a set-up that ended it."""

    state: str
    at: str
    status: int | None = None
    has_started: bool = False
    is_cancelled: bool = False
    said: str = ""


class BatchJobRecord(Record, frozen=True):
    """One batch job. It is first saved before anything is asked of the node."""

    version: int
    id: str
    session: str
    id_in_session: str
    project: str
    """The project's id, by which it is found if it has moved from `root`."""
    root: str
    node: Node
    command: str
    at: str
    owner: str
    """The process that submits it."""
    outputs: tuple[str, ...] = ()
    guarded: tuple[str, ...] = ()
    write_roots: tuple[str, ...] | None = None
    """These two limit what its results may overwrite. They are relative to the root."""
    folder: str | None = None
    copy: SentTree | None = None
    """The node's copy of the project, for as long as the job holds it."""
    root_on_node: str | None = None
    submitted_at: str | None = None
    """From then on the scheduler may have it, even if its `number` never arrived."""
    number: str | None = None
    is_cancelled: bool = False
    end: JobEnd | None = None
    brought_back: str | None = None
    """What came back from its copy, in words."""
    is_reported: bool = False
    """Whether the model has heard how it ended, and what came back."""

    @property
    def name(self) -> str:
        """Its name in the scheduler."""
        return f"{JOB_PREFIX}job-{self.id}"

    @property
    def undo_session(self) -> str:
        """The session that undo's logs of its changes name."""
        return f"{self.session}-{self.id_in_session}"

    @property
    def has_results(self) -> bool:
        """Whether it has ended, and its work is still only on the node."""
        return bool(self.copy and self.end and self.end.has_started and self.brought_back is None)

    @property
    def is_open(self) -> bool:
        return self.end is None or self.has_results


class BatchJobStore(Record, frozen=True):
    """The records of all the user's batch jobs, in a folder each."""

    paths: Paths

    def folder_of(self, job: str) -> Path:
        return self.paths.batch_jobs / job

    def file_of(self, job: str) -> Path:
        return self.folder_of(job) / _FILE

    def root_of(self, record: BatchJobRecord) -> Path:
        return self.paths.project_with_id(record.project) or Path(record.root)

    def create(self, record: BatchJobRecord) -> None:
        self.paths.batch_jobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder_of(record.id).mkdir(mode=0o700)
        save_atomically(self.file_of(record.id), to_json(record))

    def read(self, job: str) -> BatchJobRecord:
        """Return a record as it is now. One that was dropped raises `FileNotFoundError`."""
        remedy = "`quire jobs` still shows the job while it runs. Delete the folder afterwards"
        return read_stored(self.file_of(job), BatchJobRecord, newest=FORMAT_VERSION, remedy=remedy)

    def read_all(self, warn: Callable[[str], object]) -> list[BatchJobRecord]:
        """Return the records, oldest first, and warn of those that cannot be read."""
        records = []
        for path in self.paths.batch_jobs.glob(f"*/{_FILE}"):
            try:
                with suppress(FileNotFoundError):
                    records.append(self.read(path.parent.name))
            except UsageError as error:
                warn(str(error))
        return sorted(records, key=lambda record: record.at)

    def update(self, job: str, /, **changes: Any) -> BatchJobRecord:
        """Change fields of a record, and return it. Of two ends, the first stands."""
        with file_lock(self.folder_of(job)):
            record = self.read(job)
            record = replace(record, **changes | ({"end": record.end} if record.end else {}))
            save_atomically(self.file_of(job), to_json(record))
        return record

    def delete(self, job: str) -> None:
        with file_lock(self.folder_of(job)):
            shutil.rmtree(self.folder_of(job), ignore_errors=True)


def cluster_of(node: Node) -> bytes:
    """Return a key that is the same for nodes whose jobs one query lists, as partitions are."""
    args = " ".join(node.slurm.args) if node.slurm else ""
    others = re.findall(r"(?:^| )(?:-M|--clusters?)[= ]?(\S+)", args)
    return to_json([node.transport_name, node.host, node.user, node.port, node.options, others])


def reach(node: Node, runner: Runner) -> Transport:
    """Return a transport for asking about jobs, which works even if their project is gone."""
    return open_transport(node, Path("/"), runner)


def seconds_since(at: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(at)).total_seconds()
