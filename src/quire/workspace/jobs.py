"""Commands that run in the background while the model goes on."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from quire.core.errors import ToolError, describe_error
from quire.core.events import JobChanged, Listener
from quire.core.process import Launch, Runner
from quire.core.text import format_list, one_line
from quire.core.tool import CheckEvidence
from quire.workspace.capture import OutputCapture

MAX_RUNNING = 16
MAX_KEPT = 32
"""Ended jobs whose output can still be asked for."""


class JobWatcher(Protocol):
    """An observer that must know when files may change through a job."""

    def job(self) -> AbstractAsyncContextManager[Callable[[Sequence[CheckEvidence]], None]]:
        """Return a context to hold while a job runs. It yields a callback for its checks."""


EvidenceReader = Callable[[int, str], Awaitable[Sequence[CheckEvidence]]]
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

    def __init__(self, name: str, command: str) -> None:
        self.id = name
        self.command = command
        self.output = OutputCapture()
        self.state = "running"
        self.status: int | None = None
        self.awaited = False
        """The model is waiting for it, and so needs no message about its end."""
        self.task: asyncio.Task[None]
        self._started = time.monotonic()
        self._ended = 0.0

    @property
    def summary(self) -> str:
        seconds = (self._ended or time.monotonic()) - self._started
        return f"{self.id} ({self.state}, {seconds:.0f} s): {one_line(self.command, 100)}"

    def tail(self, lines: int, redact: Callable[[str], str]) -> str:
        """Return the last lines, redacted first, since a key may start before them."""
        return "\n".join(redact(self.output.text).rstrip("\n").rsplit("\n", lines)[-lines:])

    def end(self, state: str) -> None:
        self.state = state
        self._ended = time.monotonic()


class Jobs:
    """One session's background jobs. `tell` sends the model a message when one ends."""

    def __init__(
        self,
        watcher: JobWatcher,
        tell: Callable[[str], None],
        emit: Listener,
        redact: Callable[[str], str],
    ) -> None:
        self.all: dict[str, Job] = {}
        self._watcher = watcher
        self._notify_model = tell
        self._emit = emit
        self._redact = redact
        self._count = 0

    @property
    def running(self) -> list[Job]:
        return [job for job in self.all.values() if job.state == "running"]

    def get(self, name: str) -> Job:
        if job := self.all.get(name.strip().lower()):
            return job
        known = format_list(list(self.all), MAX_KEPT) or "none, and jobs end with their Quire"
        raise ToolError(f"There is no job `{name}`. The jobs are: {known}.")

    async def start(
        self, command: str, launch: Launch, runner: Runner, judge: EvidenceReader
    ) -> Job:
        """Start a job, and return it once the watcher knows of it."""
        if len(self.running) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} jobs are running. Wait for one, or stop one.")
        for old in [job for job in self.all.values() if job.task.done()][:-MAX_KEPT]:
            del self.all[old.id]
        self._count += 1
        job = self.all[f"j{self._count}"] = Job(f"j{self._count}", command)
        watched = asyncio.Event()
        job.task = asyncio.create_task(self._run(job, launch, runner, judge, watched))
        await watched.wait()
        return job

    async def wait(self, job: Job, seconds: float | None) -> None:
        job.awaited = True
        try:
            await asyncio.wait([job.task], timeout=seconds)
        finally:
            job.awaited = False

    async def stop(self, job: Job) -> None:
        if job.state == "running":
            job.task.cancel()
        await asyncio.wait([job.task])

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.stop, self.all.values()))

    async def _run(
        self,
        job: Job,
        launch: Launch,
        runner: Runner,
        judge: EvidenceReader,
        watched: asyncio.Event,
    ) -> None:
        state = "stopped"
        try:
            async with self._watcher.job() as record_checks:
                watched.set()
                self._emit(JobChanged(job.id, job.command, job.state))
                job.status = await runner.run(launch, job.output)
                state = describe_exit(job.status)
                record_checks(await judge(job.status, job.output.text))
        except TimeoutError:
            state = "timed out"
        except (ToolError, OSError) as error:
            state = f"failed: {describe_error(error)}"
        finally:
            watched.set()
            job.end(state)
            self._emit(JobChanged(job.id, job.command, job.state))
            if not job.awaited:
                tail = job.tail(_REPORTED_LINES, self._redact)[-1_000:]
                output = f"\nIts last output:\n{tail}" if tail else ""
                self._notify_model(f"Job {job.summary}{output}")
