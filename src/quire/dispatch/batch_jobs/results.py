"""Bringing a batch job's work back from its node, and clearing up after it."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from shlex import quote

from quire.core.errors import QuireError
from quire.core.process import Runner, ignore
from quire.core.records import Record
from quire.dispatch.batch_jobs.records import BatchJobRecord, BatchJobStore, reach, seconds_since
from quire.dispatch.copies import NodeCopy
from quire.settings.schema import Settings
from quire.storage.writer_lock import LockedError, WriterLock
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore

KEEP_DAYS = 30


class JobResults(Record, frozen=True):
    """The handling of what ended jobs have left on their nodes. Each step can be repeated."""

    store: BatchJobStore
    settings: Settings
    runner: Runner

    async def fetch(
        self,
        job: str,
        running_turn: Callable[[], ChangeRecorder | None] = lambda: None,
        protected: Collection[str] = (),
    ) -> BatchJobRecord:
        """Merge a job's changes and outputs into its project, unless some Quire already has.

        They are part of the `running_turn`, whose earlier checks a change to source outdates. If
        there is none, they are a turn of their own in undo's history.
        """
        with self._lock(job):
            record = self.store.read(job)
            if not (record.has_results and record.copy):
                return record
            if not (root := self.store.root_of(record)).is_dir():
                raise QuireError(f"The project is no longer at {root}. Run Quire where it is now.")
            undo = UndoStore(self.store.paths, root, self.runner, self.settings.undo)
            with closing(ChangeRecorder(undo, record.session, ignore)) as own:
                own.begin_turn(f"Job {record.id_in_session}: {record.command}")
                merged = await self._copy_for(record).bring_back(
                    record.copy,
                    outputs=record.outputs,
                    record=lambda paths: _as_a_command(running_turn() or own, paths),
                    is_guarded=partial(_is_guarded, record, root, protected),
                )
            return self.store.update(job, brought_back=merged.text, is_reported=False)

    async def release(self, record: BatchJobRecord) -> BatchJobRecord:
        """Let other work have the job's copy of the project."""
        if not record.copy:
            return record
        with self._lock(record.id):
            if copy := self.store.read(record.id).copy:
                await self._copy_for(record).release(copy)
            return self.store.update(record.id, copy=None)

    async def drop(self, record: BatchJobRecord) -> None:
        """Delete all that is left of an ended job, on its node and then here."""
        await self.release(record)
        if record.folder and Path(record.folder).name == record.id:
            await reach(record.node, self.runner).output_of(f"rm -rf {quote(record.folder)}")
        self.store.delete(record.id)

    async def clear_up(self, records: Sequence[BatchJobRecord]) -> None:
        """Release what finished jobs still hold, and drop old ones. Work that waits is kept."""
        for record in (each for each in records if not each.is_open):
            with suppress(QuireError, OSError):  # it is tried again next time
                await (self.drop(record) if is_expired(record) else self.release(record))

    def _lock(self, job: str) -> "closing[WriterLock]":
        try:
            return closing(WriterLock(self.store.folder_of(job) / "fetching", create=True))
        except LockedError as error:
            remedy = f" If it is not running, delete {error.link}." if error.may_be_stale else ""
            raise QuireError(f"Another Quire ({error.owner}) is fetching them.{remedy}") from None

    def _copy_for(self, record: BatchJobRecord) -> NodeCopy:
        root = self.store.root_of(record)
        return NodeCopy(record.node, root, self.store.paths, self.settings, self.runner)


@asynccontextmanager
async def _as_a_command(recorder: ChangeRecorder, paths: Sequence[Path]) -> AsyncIterator[None]:
    """Record writes as a command's. A tool's would make an ignored output count as source."""
    async with recorder.span() as span, recorder.saving(span, paths):
        yield


def _is_guarded(record: BatchJobRecord, root: Path, protected: Iterable[str], path: Path) -> bool:
    """Tell whether a path was closed to a job, or has been protected since."""
    if any(path.is_relative_to(root / each) for each in (*record.guarded, *protected)):
        return True
    roots = record.write_roots
    return roots is not None and not any(path.is_relative_to(root / each) for each in roots)


def is_expired(record: BatchJobRecord) -> bool:
    end = record.end
    return bool(end and not record.is_open and seconds_since(end.at) > KEEP_DAYS * 24 * 3600)
