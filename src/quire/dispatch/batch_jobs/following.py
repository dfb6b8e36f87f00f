"""A session's batch jobs: submitting them, polling their clusters, and telling of their ends."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from quire.agent.remote_calls import RemoteCall
from quire.agent.services import SessionServices
from quire.core.errors import QuireError, ToolError, error_sentence
from quire.core.events import JobChanged, Notice
from quire.core.process import Launch, Runner, ignore
from quire.core.records import now
from quire.core.text import format_duration, one_line
from quire.dispatch.batch_jobs import states
from quire.dispatch.batch_jobs.records import (
    BatchJobRecord,
    BatchJobStore,
    JobEnd,
    cluster_of,
    reach,
    seconds_since,
)
from quire.dispatch.batch_jobs.results import JobResults
from quire.dispatch.batch_jobs.submitting import new_record, submit
from quire.dispatch.transports import JobState, NodeUnreachableError
from quire.settings.schema import Node
from quire.workspace.capture import OutputCapture
from quire.workspace.jobs import STOPPED, Job

SHORTEST_PAUSE = 2
LONGEST_PAUSE = 60
LONGEST_RETRY = 300


def pause_after(quiet_seconds: float, failures: int = 0) -> float:
    """Return the seconds between polls, given the time since a job was submitted or stopped.

    Failures in a row lengthen it, since sites ban hosts whose logins keep failing.
    """
    after_failures = min(LONGEST_RETRY, SHORTEST_PAUSE << min(failures, 10))
    return max(min(LONGEST_PAUSE, quiet_seconds / 5), after_failures)


class FollowedJob(Job):
    """A batch job as one of a session's jobs. `fault` is what last kept Quire from its work."""

    outlives_session = True

    def __init__(
        self, record: BatchJobRecord, store: BatchJobStore, runner: Runner, stir: Callable[[], None]
    ) -> None:
        super().__init__(record.id_in_session, record.command)
        self.record = record
        self.state = states.describe_state(record, None)
        self.task = asyncio.get_running_loop().create_future()
        self.fault = ""
        self.awaits_results = False
        """Its end was told before its results came back."""
        self.failures = 0
        self.retry_at = 0.0
        self._store = store
        self.transport = reach(record.node, runner)
        self._stir = stir
        self._log_fault = ""

    @property
    def summary(self) -> str:
        record = self.record
        number = f"{self.transport.scheduler} job {record.number} " if record.number else ""
        age = f"submitted {format_duration(max(1, seconds_since(record.at)))} ago"
        facts = f"{self.state}, {number}on {record.node.id}, {age}"
        return f"{self.id} ({facts}): {one_line(self.command, 100)}"

    @property
    def has_failed(self) -> bool:
        return self.has_ended and self.status != 0 and self.state != STOPPED

    @property
    def remarks(self) -> str:
        record = self.record
        fault = ""
        if self.fault and record.is_open:
            what = "Its results are safe on the node" if record.end else "Its state may be stale"
            fault = f"{what}, and Quire keeps trying: {self.fault}"
        news = record.end.said if record.end else record.copy.note if record.copy else ""
        parts = news, record.brought_back, fault, self._log_fault
        return "\n".join(filter(None, parts))

    @property
    def needs_work(self) -> bool:
        return not self.has_ended or self.awaits_results or self.record.copy is not None

    async def refresh(self) -> None:
        try:
            log = await states.read_log(self.record, self.transport)
        except QuireError as error:
            self._log_fault = f"Its log cannot be read now: {error}"
            return
        self._log_fault = ""
        self.output = OutputCapture()
        self.output(log)

    async def cancel(self) -> None:
        try:
            await states.cancel(self._store, self.record, self.transport)
        except QuireError as error:
            raise ToolError(f"Job {self.id} may still be running. {error}") from None
        self._stir()

    def finish(self, end: JobEnd) -> None:
        self.status = end.status
        self.awaits_results = self.record.has_results
        self.end(end.state)
        if not self.task.done():
            self.task.set_result(None)


class _Cluster:
    """The jobs that one query lists, and the timing of that query."""

    def __init__(self) -> None:
        self.jobs: list[FollowedJob] = []
        self.task: asyncio.Task[None] | None = None
        self.has_polled = asyncio.Event()
        self.stir()

    def stir(self) -> None:
        """Poll often again, since a job is likely to change soon."""
        self._stirred = time.monotonic()
        self.failures = 0

    async def pause(self) -> None:
        """Sleep until the next poll is due, which is soon if the cluster is stirred meanwhile."""
        slept = 0
        while slept < pause_after(time.monotonic() - self._stirred, self.failures):
            await asyncio.sleep(SHORTEST_PAUSE)
            slept += SHORTEST_PAUSE


class BatchJobFollower:
    """Follows a session's batch jobs, with one task and one query a poll for each cluster."""

    def __init__(self, services: SessionServices, is_in_turn: Callable[[], bool]) -> None:
        self._services = services
        self._is_in_turn = is_in_turn
        self._store = BatchJobStore(services.paths)
        self._runner = services.tool_env.runner
        self._clusters: dict[bytes, _Cluster] = {}

    @property
    def jobs(self) -> list[FollowedJob]:
        return [job for cluster in self._clusters.values() for job in cluster.jobs]

    async def submit(
        self, node: Node, call: RemoteCall, launch: Launch, outputs: tuple[str, ...]
    ) -> FollowedJob:
        """Submit a job and follow it. If that fails, raise `ToolError`, and say where it stands."""
        name = self._services.jobs.next_id()
        self._store.create(record := new_record(node, call, name, launch.argv[-1], outputs))
        try:
            await submit(self._store, record, node, call, launch)
        except (QuireError, OSError) as error:
            record = self._store.read(record.id)
            if record.end or not record.submitted_at:
                with suppress(QuireError, OSError):  # then it is cleared up later
                    await self._results.drop(record)
                raise ToolError(f"No job was submitted. {error_sentence(error)}") from None
            self.follow(record)
            raise ToolError(
                f"{error_sentence(error)} The job may have been submitted all the same, so do not "
                f"submit it again. It is job {name}, and you will be told how it ends."
            ) from None
        except asyncio.CancelledError:
            self.follow(self._store.read(record.id))
            raise
        job = self.follow(self._store.read(record.id))
        self._services.events(JobChanged(job.id, job.command, "queued"))
        return job

    def follow(self, record: BatchJobRecord, *, at_once: bool = False) -> FollowedJob:
        """Make a record one of the session's jobs."""
        cluster = self._clusters.setdefault(cluster_of(record.node), _Cluster())
        job = FollowedJob(record, self._store, self._runner, cluster.stir)
        if record.end and record.is_reported:
            job.finish(record.end)
        self._services.jobs.all[job.id] = job
        cluster.jobs.append(job)
        cluster.stir()
        if job.needs_work and (not cluster.task or cluster.task.done()):
            cluster.task = asyncio.create_task(self._keep_polling(cluster, at_once))
            cluster.task.add_done_callback(lambda task: task.cancelled() or task.result())
        return job

    async def wait_for_first_poll(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for cluster in (each for each in list(self._clusters.values()) if each.task):
                    await cluster.has_polled.wait()

    def mark_reported(self) -> None:
        """Store that the model has heard of all that has ended, so that it does so only once."""
        for job in self.jobs:
            if job.has_ended and not job.record.is_reported:
                with suppress(QuireError, OSError):
                    self._store.update(job.record.id, is_reported=True)
                    job.record = replace(job.record, is_reported=True)

    async def aclose(self) -> None:
        tasks = [cluster.task for cluster in self._clusters.values() if cluster.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _results(self) -> JobResults:
        return JobResults(self._store, self._services.settings, self._runner)

    async def _keep_polling(self, cluster: _Cluster, at_once: bool) -> None:
        while any(job.needs_work for job in cluster.jobs):
            if cluster.has_polled.is_set() or not at_once:
                await cluster.pause()
            jobs = [job for job in cluster.jobs if job.needs_work]
            try:
                await self._poll(jobs)
                cluster.failures = 0
            except (QuireError, OSError) as error:
                for job in jobs:
                    job.fault = error_sentence(error)
                if not cluster.failures:
                    warning = f"{error_sentence(error)} Batch jobs go on, and Quire keeps trying."
                    self._services.events(Notice("warning", warning))
                cluster.failures += 1
            is_first = not cluster.has_polled.is_set()
            cluster.has_polled.set()
            if is_first and not cluster.failures:
                key = cluster_of(jobs[0].record.node)
                records = self._store.read_all(ignore)
                await self._results.clear_up([r for r in records if cluster_of(r.node) == key])

    async def _poll(self, jobs: list[FollowedJob]) -> None:
        for job in jobs:
            try:
                job.record = self._store.read(job.record.id)
            except FileNotFoundError:  # the user has dropped it
                end = job.record.end or JobEnd(STOPPED, now(), is_cancelled=True)
                job.record = replace(job.record, end=end, copy=None, is_reported=True)
        listing: dict[str, JobState] = {}
        if not all(job.record.end for job in jobs):
            listing = await jobs[0].transport.list_jobs()
        for job in (each for each in jobs if each.retry_at <= time.monotonic()):
            try:
                await self._advance(job, listing.get(job.record.name))
                job.fault = ""
            except (QuireError, OSError) as error:
                if isinstance(error, NodeUnreachableError) and not job.record.end:
                    raise
                job.fault = error_sentence(error)
                job.failures += 1
                job.retry_at = time.monotonic() + pause_after(0, job.failures)
            await self._report(job)

    async def _advance(self, job: FollowedJob, listed: JobState | None) -> None:
        """Take a job as far as it can go: to its end, its results, and the release of its copy."""
        services = self._services
        job.record = await states.catch_up(self._store, job.record, listed, job.transport)
        if not job.record.end:
            before, job.state = job.state, states.describe_state(job.record, listed)
            if job.state == "running" != before:
                services.events(JobChanged(job.id, job.command, job.state))
            return
        if job.record.has_results:
            if services.settings.autonomy == "read-only":
                raise QuireError("Autonomy is read-only. The user can run `quire jobs fetch`.")
            job.record = await self._results.fetch(
                job.record.id,
                lambda: services.tool_env.recorder if self._is_in_turn() else None,
                services.tool_env.protected_from(()),
            )
        job.record = await self._results.release(job.record)

    async def _report(self, job: FollowedJob) -> None:
        """Tell of a job's end or, if that is known, of results that have come back since."""
        if not (end := job.record.end):
            return
        if job.has_ended and not (job.awaits_results and not job.record.has_results):
            return
        await job.refresh()
        job.finish(end)
        self._services.jobs.announce(job, wakes=not end.is_cancelled)
