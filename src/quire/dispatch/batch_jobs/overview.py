"""All of a user's batch jobs, seen from outside their sessions."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from quire.core.errors import QuireError, UsageError, error_sentence
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import format_list
from quire.dispatch.batch_jobs import states
from quire.dispatch.batch_jobs.records import BatchJobRecord, BatchJobStore, cluster_of, reach
from quire.dispatch.batch_jobs.results import JobResults, is_expired
from quire.dispatch.nodes import has_queue
from quire.dispatch.transports import JOB_PREFIX, JobState
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Node

_UNRECORDED = {
    f"{JOB_PREFIX}serve-": "a served model: see `quire targets`",
    f"{JOB_PREFIX}job-": "a batch job with no record here",
    JOB_PREFIX: "a worker or a check: see `quire fleet status`",
}


class JobRow(Record, frozen=True, omit_defaults=False):
    """A job as `quire jobs` shows it. One with no record has its name as `id`, and a `note`."""

    id: str
    node: str
    number: str | None
    state: str
    has_ended: bool = False
    exit_code: int | None = None
    has_results: bool = False
    submitted_at: str | None = None
    session: str | None = None
    id_in_session: str | None = None
    project: str | None = None
    command: str | None = None
    folder: str | None = None
    note: str | None = None


class JobOverview:
    """Lists batch jobs and acts on them. `root` is the project that the user is in."""

    def __init__(
        self, paths: Paths, root: Path, runner: Runner, warn: Callable[[str], object]
    ) -> None:
        self._paths = paths
        self._root = root
        self._runner = runner
        self._warn = warn
        self._store = BatchJobStore(paths)
        self._records = self._store.read_all(warn)
        self._settings = load_configuration(paths, root).settings

    async def rows(self) -> list[JobRow]:
        """Ask each cluster once, and return every job, oldest first. Old ones are cleared up."""
        due = [r.node for r in self._records if r.is_open or r.copy or is_expired(r)]
        nodes = {cluster_of(node): node for node in (*due, *self._queued_nodes())}
        found = await asyncio.gather(*map(self._survey, nodes.values()))
        rows = [row for each in found for row in each]
        rows += (self._row(r, None) for r in self._records if cluster_of(r.node) not in nodes)
        return sorted(rows, key=lambda row: (row.submitted_at is None, row.submitted_at or ""))

    async def unfinished(self) -> list[JobRow]:
        """Return the recorded jobs that have not ended. Only their clusters are asked."""
        nodes = {cluster_of(each.node): each.node for each in self._records if not each.end}
        found = await asyncio.gather(*map(self._survey, nodes.values()))
        return [row for each in found for row in each if not (row.has_ended or row.note)]

    async def log(self, job: str, most: int) -> bytes:
        record = self._require(job)
        return await states.read_log(record, reach(record.node, self._runner), most)

    async def cancel(self, job: str) -> str:
        if not (record := self._find(job)):
            return await self._cancel_unrecorded(job)
        if end := (record := await self._catch_up(record)).end:
            return f"Job {record.id} has already ended: {end.state}."
        if not record.submitted_at:
            raise QuireError(
                f"Job {record.id} is still being sent. Cancel that turn, or try again."
            )
        await states.cancel(self._store, record, reach(record.node, self._runner))
        more = " Then `quire jobs fetch` gets what it has made, and `drop` discards that."
        return f"Job {record.id} is being cancelled.{more if record.copy else ''}"

    async def fetch(self, job: str) -> str:
        record = await self._catch_up(self._require(job))
        if not record.end:
            raise QuireError(f"Job {record.id} has not ended. Wait for it, or cancel it.")
        if not record.has_results:
            fetched = "it was fetched before. If that was undone, `quire redo` brings it back"
            why = fetched if record.end.has_started else record.end.state
            why = why if record.node.workdir else "it worked in the project itself"
            return f"Job {record.id} has nothing to fetch: {why}."
        settings = load_configuration(self._paths, self._store.root_of(record)).settings
        results = JobResults(self._store, settings, self._runner)
        try:
            record = await results.fetch(record.id)
        except (QuireError, OSError) as error:
            safe = f"The results are still on {record.node.id}, and can be fetched again."
            raise QuireError(f"{error_sentence(error)} {safe}") from None
        await results.clear_up([record])
        return record.brought_back or f"Job {record.id} changed no source file and has no outputs."

    async def drop(self, job: str, *, force: bool) -> str:
        record = self._require(job)
        try:
            if not (record := await self._catch_up(record)).end:
                raise UsageError(f"Job {record.id} has not ended. Cancel it first.")
            await JobResults(self._store, self._settings, self._runner).drop(record)
        except UsageError:
            raise
        except QuireError as error:
            if not force:
                raise QuireError(f"{error} To forget the job all the same, add --force.") from None
            self._warn(f"{error} The job or its files may still be there.")
            self._store.delete(record.id)
        return f"Job {record.id} is forgotten."

    def _queued_nodes(self) -> list[Node]:
        return list(filter(has_queue, reversed(self._settings.fleet.nodes)))

    async def _survey(self, node: Node) -> list[JobRow]:
        records = [each for each in self._records if cluster_of(each.node) == cluster_of(node)]
        transport = reach(node, self._runner)
        try:
            listing = await transport.list_jobs()
        except QuireError as error:
            self._warn(str(error))
            return [self._row(each, None, is_known=False) for each in records]
        for at, record in enumerate(records):
            try:
                listed = listing.get(record.name)
                records[at] = await states.catch_up(self._store, record, listed, transport)
            except (QuireError, OSError) as error:
                self._warn(f"Job {record.id}: {error_sentence(error)}")
        await JobResults(self._store, self._settings, self._runner).clear_up(records)
        kept = (each for each in records if self._store.file_of(each.id).exists())
        known = {each.name for each in self._records if not each.end}
        return [self._row(each, listing.get(each.name)) for each in kept] + [
            JobRow(name, node.id, job.id, job.phase, note=_explain(name))
            for name, job in listing.items()
            if job.phase != "ended" and name not in known
        ]

    def _row(
        self, record: BatchJobRecord, listed: JobState | None, *, is_known: bool = True
    ) -> JobRow:
        return JobRow(
            id=record.id,
            node=record.node.id,
            number=record.number,
            state=states.describe_state(record, listed) if is_known or record.end else "unknown",
            has_ended=record.end is not None,
            exit_code=record.end.status if record.end else None,
            has_results=record.has_results,
            submitted_at=record.at,
            session=record.session,
            id_in_session=record.id_in_session,
            project=str(self._store.root_of(record)),
            command=record.command,
            folder=record.folder,
        )

    async def _catch_up(self, record: BatchJobRecord) -> BatchJobRecord:
        if record.end:
            return record
        transport = reach(record.node, self._runner)
        listed = (await transport.list_jobs()).get(record.name)
        return await states.catch_up(self._store, record, listed, transport)

    async def _cancel_unrecorded(self, job: str) -> str:
        rows = [
            row for row in await self.rows() if row.note and job.strip() in (row.id, row.number)
        ]
        if len(rows) != 1:
            raise _no_single_job(job, [row.id for row in rows])
        nodes = (*self._queued_nodes(), *(record.node for record in self._records))
        node = next(each for each in nodes if each.id == rows[0].node)
        await reach(node, self._runner).cancel_job(rows[0].id)
        return f"Job {rows[0].id} is being cancelled."

    def _find(self, job: str) -> BatchJobRecord | None:
        """Find a record. A name such as `j1` is looked for in this project, open jobs first."""
        word = job.strip().lower()
        fits = [each for each in self._records if word in (each.id, each.number)]
        if not fits:
            project = self._paths.id_of(self._root)
            fits = [r for r in self._records if (r.id_in_session, r.project) == (word, project)]
        fits = [each for each in fits if each.is_open] or fits
        if len(fits) > 1:
            raise _no_single_job(job, [each.id for each in fits])
        return fits[0] if fits else None

    def _require(self, job: str) -> BatchJobRecord:
        if record := self._find(job):
            return record
        raise _no_single_job(job, ())


def _explain(name: str) -> str:
    return next(note for prefix, note in _UNRECORDED.items() if name.startswith(prefix))


def _no_single_job(job: str, fitting: Sequence[str]) -> UsageError:
    if fitting:
        return UsageError(f"`{job}` fits several jobs. Give one of: {format_list(fitting, 10)}.")
    return UsageError(f"There is no record of a job `{job}`. `quire jobs` lists them.")
