"""The log of a contract's run, from which the run can be resumed."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from quire.core.errors import UsageError
from quire.core.records import Record, timestamp, to_json
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry
from quire.storage.json_lines import read_records, write_line
from quire.storage.reading import NewerFormatError
from quire.storage.writer_lock import LockedError, WriterLock
from quire.workspace.undo.store import Snapshot

FORMAT_VERSION = 1

State = Literal["succeeded", "rejected", "failed", "canceled", "skipped", "unneeded"]
"""How a task ended. Only `rejected`, a check that finished and did not pass, is repaired."""


class _Line(Record, frozen=True, tag_field="kind"):
    """One line of the log."""


class RunBegun(_Line, frozen=True, tag="run"):
    """The first line: what is run, and the snapshot that it starts from."""

    version: int
    fleet: str
    project: str
    plan: str
    variables: dict[str, str]
    start: Snapshot


class TaskAttempted(_Line, frozen=True, tag="attempt"):
    """The start of a task's run. Its receipt has the cost, and its `session` the changes."""

    task: str
    run: str
    session: str


class TaskEnded(_Line, frozen=True, tag="step"):
    """The end of a task. `output` goes to later steps, and a passed check has its `tree`."""

    task: str
    state: State
    output: str = ""
    reason: str = ""
    run: str | None = None
    digest: str | None = None
    tree: str | None = None
    is_violation: bool = False


class BoundaryOpened(_Line, frozen=True, tag="window"):
    """The start of tasks with write boundaries. `turn` names the run's snapshot log."""

    window: str
    tasks: tuple[str, ...]
    before: Snapshot
    at: str
    head: str | None
    turn: str


class BoundaryJudged(_Line, frozen=True, tag="verdict", omit_defaults=False):
    """The verdict on whether a window's tasks kept within their boundaries."""

    window: str
    violated: bool
    failed_step_ids: tuple[str, ...]
    detail: str | None


class RunClosed(_Line, frozen=True, tag="end"):
    """The end of a run that was not interrupted."""

    succeeded: bool


class RunResumed(_Line, frozen=True, tag="resume"):
    """The point from which another process goes on with the run."""


Line = (
    RunBegun | TaskAttempted | TaskEnded | BoundaryOpened | BoundaryJudged | RunClosed | RunResumed
)


class WorkflowLog:
    """The append-only log of a workflow's run, which is read to resume it.

    It has one writer at a time.
    """

    def __init__(self, paths: Paths, root_id: str) -> None:
        path = _path(paths, root_id)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock = WriterLock(path, create=True)
        except LockedError as error:
            raise UsageError(f"{root_id} is still running. If not, delete {error.link}.") from None
        self.earlier: list[Line] = list(read_records(path, Line))

    def append(self, line: Line) -> None:
        write_line(self._lock.descriptor, to_json(line))

    def close(self) -> None:
        self._lock.close()


def find_resumable_run(paths: Paths, root: Path, fleet: str) -> tuple[str, dict[str, str]]:
    """Return the id and the variables of a fleet's last run here, unless that succeeded."""
    projects = ProjectRegistry(paths.state)
    for path in sorted(paths.fleet_runs.glob("*/*.jsonl"), key=os.path.getmtime, reverse=True):
        begun = next(lines := read_records(path, Line), None)
        if not (isinstance(begun, RunBegun) and begun.fleet == fleet):
            continue
        last_written = timestamp(datetime.fromtimestamp(path.stat().st_mtime, UTC))
        if projects.locate(begun.project, last_written) == root:
            if begun.version > FORMAT_VERSION:
                raise NewerFormatError(path)
            if RunClosed(succeeded=True) in lines:
                break
            return path.parent.name, begun.variables
    raise UsageError(f"No run of `{fleet}` is left to resume here.")


def _path(paths: Paths, root_id: str) -> Path:
    return paths.fleet_runs / root_id / "journal.jsonl"
