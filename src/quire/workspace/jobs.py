"""Commands that run in the background while the model goes on."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from quire.core.errors import ToolError, describe_error
from quire.core.events import JobChanged, Listener
from quire.core.process import Launch, Runner
from quire.core.text import format_list, one_line
from quire.core.tool import CheckEvidence
from quire.workspace.capture import OutputCapture

STOPPED = "stopped"
MAX_RUNNING = 16
MAX_KEPT = 32
"""Ended jobs whose output can still be asked for."""


class JobWatcher(Protocol):
    """An observer that must know when files may change through a job."""

    def job(self) -> AbstractAsyncContextManager[Callable[[Sequence[CheckEvidence]], None]]:
        """Return a context to hold while a job runs. It yields a callback for its checks."""


EvidenceReader = Callable[[int | None, str], Awaitable[Sequence[CheckEvidence]]]
"""A function that tells, from its status and output, what a command proved."""

_REPORTED_LINES = 10


def describe_exit(status: int) -> str:
    """Describe an exit status. A shell or a sandbox reports a signal as 128 plus its number."""
    number = -status if status < 0 else status - 128
    if not 0 < number < 32:
        return f"exit {status}"
    killed = f"killed by signal {number}: {signal.strsignal(number)}"
    return f"exit {status}, {killed}" if status > 0 else killed


class Job:
    """One background command, with its state and its output so far."""

    outlives_session = False

    def __init__(self, name: str, command: str) -> None:
        self.id = name
        self.command = command
        self.output = OutputCapture()
        self.state = "running"
        self.status: int | None = None
        self.awaited = False
        """The model is waiting for it, and so needs no message about its end."""
        self.task: asyncio.Future[None]
        self._started = time.monotonic()
        self._ended = 0.0

    @property
    def has_ended(self) -> bool:
        return bool(self._ended)

    @property
    def has_failed(self) -> bool:
        return bool(self.status)

    @property
    def remarks(self) -> str:
        """What the model should know besides the state and the output."""
        return ""

    @property
    def summary(self) -> str:
        seconds = (self._ended or time.monotonic()) - self._started
        return f"{self.id} ({self.state}, {seconds:.0f} s): {one_line(self.command, 100)}"

    def tail(self, lines: int, redact: Callable[[str], str]) -> str:
        """Return the last lines, redacted first, since a key may start before them."""
        return "\n".join(redact(self.output.text).rstrip("\n").rsplit("\n", lines)[-lines:])

    async def run(self, launch: Launch, runner: Runner) -> int:
        return await runner.run(launch, self.output)

    async def refresh(self) -> None:
        """Bring `output` up to date, if it is written somewhere else."""

    async def cancel(self) -> None:
        """Ask the job to stop, or raise `ToolError`."""
        self.task.cancel()

    def end(self, state: str) -> None:
        self.state = state
        self._ended = time.monotonic()


class Jobs:
    """One session's background jobs.

    When one ends, `tell` sends the model a message, and is told whether that should wake it.
    `earlier_ids` gives the ids that were used before the session was resumed.
    """

    def __init__(
        self,
        watcher: JobWatcher,
        tell: Callable[[str, bool], None],
        emit: Listener,
        redact: Callable[[str], str],
        earlier_ids: Iterable[str],
    ) -> None:
        self.all: dict[str, Job] = {}
        self._watcher = watcher
        self._notify_model = tell
        self._emit = emit
        self._redact = redact
        self._earlier_ids = iter(earlier_ids)
        self._count = 0

    @property
    def running(self) -> list[Job]:
        return [job for job in self.all.values() if not job.has_ended]

    @property
    def running_here(self) -> list[Job]:
        """The running jobs that would end with the session."""
        return [job for job in self.running if not job.outlives_session]

    def next_id(self) -> str:
        used = (int(name[1:]) for name in (*self.all, *self._earlier_ids))
        self._count = max([self._count, *used]) + 1
        return f"j{self._count}"

    def get(self, name: str) -> Job:
        if job := self.all.get(name.strip().lower()):
            return job
        known = format_list(list(self.all), MAX_KEPT) or "none, and jobs end with their Quire"
        raise ToolError(f"There is no job `{name}`. The jobs are: {known}.")

    async def start(self, job: Job, launch: Launch, runner: Runner, judge: EvidenceReader) -> Job:
        """Start a job, and return it once the watcher knows of it."""
        if len(self.running_here) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} jobs are running. Wait for one, or stop one.")
        for old in [job for job in self._own() if job.task.done()][:-MAX_KEPT]:
            del self.all[old.id]
        self.all[job.id] = job
        watched = asyncio.Event()
        job.task = asyncio.create_task(self._run(job, launch, runner, judge, watched))
        await watched.wait()
        return job

    async def wait(self, job: Job, seconds: float | None, *unless: Awaitable[None]) -> None:
        """Wait until the job has ended, the time is up, or one of `unless` is done."""
        job.awaited = True
        others = [asyncio.ensure_future(each) for each in unless]
        try:
            await asyncio.wait([job.task, *others], timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            for other in others:
                other.cancel()
            job.awaited = False

    def announce(self, job: Job, *, wakes: bool) -> None:
        """Tell the user that a job has ended, and the model too unless it is waiting for that."""
        self._emit(JobChanged(job.id, job.command, job.state))
        if not job.awaited:
            tail = job.tail(_REPORTED_LINES, self._redact)[-1_000:]
            parts = f"Job {job.summary}", job.remarks, tail and f"Its last output:\n{tail}"
            self._notify_model("\n".join(filter(None, parts)), wakes)

    async def aclose(self) -> None:
        for job in self.running_here:
            await job.cancel()
        await asyncio.gather(*(job.task for job in self._own()), return_exceptions=True)

    def _own(self) -> list[Job]:
        return [job for job in self.all.values() if not job.outlives_session]

    async def _run(
        self,
        job: Job,
        launch: Launch,
        runner: Runner,
        judge: EvidenceReader,
        watched: asyncio.Event,
    ) -> None:
        state = STOPPED
        try:
            async with self._watcher.job() as record_checks:
                watched.set()
                self._emit(JobChanged(job.id, job.command, job.state))
                job.status = await job.run(launch, runner)
                state = describe_exit(job.status)
                record_checks(await judge(job.status, job.output.text))
        except TimeoutError:
            state = "timed out"
        except (ToolError, OSError) as error:
            state = f"failed: {describe_error(error)}"
        finally:
            watched.set()
            job.end(state)
            self.announce(job, wakes=state != STOPPED)
