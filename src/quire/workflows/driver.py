"""The rules of a contract's run: which task is due, which check is stale, and when to stop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace

from quire.dispatch.runner import PlanRunner
from quire.workflows.contract import WorkflowTask, ancestors
from quire.workflows.log import BoundaryJudged, BoundaryOpened, Line, TaskEnded
from quire.workflows.progress import WorkflowProgress

MAX_REVALIDATIONS = 3


class TaskExecutor(Protocol):
    """What the driver needs done to the project."""

    async def perform(self, task: WorkflowTask) -> TaskEnded:
        """Run a task. Once the run is cancelled, end soon, as `canceled`."""

    async def tree(self) -> str: ...

    async def open_window(self, name: str, tasks: Sequence[WorkflowTask]) -> BoundaryOpened: ...

    async def judge(self, window: BoundaryOpened) -> BoundaryJudged: ...


class ContractDriver:
    """Decides, for each task that the runner schedules, whether to run it and what to run first.

    A contract with write boundaries is run wave by wave, and each wave's changes are judged.
    """

    def __init__(
        self,
        runner: PlanRunner[WorkflowTask],
        progress: WorkflowProgress,
        executor: TaskExecutor,
        record: Callable[[Line], None],
    ) -> None:
        """`record` must apply each line to `progress`."""
        self._runner = runner
        self._contract = progress.contract
        self._progress = progress
        self._executor = executor
        self._append = record
        self._refreshing = asyncio.Lock()
        self.revalidated = Counter[str]()

    async def run(self) -> None:
        if window := self._progress.window:  # which a killed run left open
            self._record(await self._executor.judge(window))
        if self._contract.has_boundaries:
            await self._runner.run(self._run_or_skip, self._around_wave)
        else:
            await self._runner.run(self._refresh_and_run)

    @asynccontextmanager
    async def _around_wave(self, wave: Sequence[WorkflowTask]) -> AsyncIterator[None]:
        for task in wave:
            await self._rerun_stale_checks(task)
        async with self._window(f"wave-{wave[0].wave}", list(filter(self._is_due, wave))):
            yield

    def _is_due(self, task: WorkflowTask) -> bool:
        is_over = task.id in self._progress.ended or self._runner.cancelled.is_set()
        return not (is_over or self._progress.skip_reason(task))

    async def _refresh_and_run(self, task: WorkflowTask) -> None:
        await self._rerun_stale_checks(task)
        await self._run_or_skip(task)

    async def _run_or_skip(self, task: WorkflowTask) -> None:
        if self._is_due(task):
            self._record(await self._perform(task))
        elif task.id not in self._progress.ended:
            self._record(TaskEnded(task.id, self._progress.skip_reason(task) or "skipped"))

    async def _perform(self, task: WorkflowTask) -> TaskEnded:
        try:
            ended = await self._executor.perform(task)
        except BaseException:
            self._runner.cancel()
            raise
        if (task.part, task.work.kind, ended.state) == ("check", "code", "succeeded"):
            return replace(ended, tree=await self._executor.tree())
        return ended

    async def _rerun_stale_checks(self, task: WorkflowTask) -> None:
        """Run again each check that a task relies on, if the files have changed since it passed.

        A commit relies on every check before it, and another step on those it depends on.
        """
        if not (task.is_first and self._is_due(task)):
            return
        step = task.step
        relied_on = ancestors(self._contract.steps, step) if step.commit_from else step.dependencies
        async with self._refreshing:
            for loop in relied_on:
                passed = next(iter(self._progress.ran(loop)), None)
                if passed and self._is_due(task) and await self._is_stale(passed):
                    await self._revalidate(self._contract.tasks[passed.task])

    async def _is_stale(self, ended: TaskEnded) -> bool:
        may_run = ended.tree is not None and self.revalidated[ended.task] < MAX_REVALIDATIONS
        return may_run and ended.tree != await self._executor.tree()

    async def _revalidate(self, check: WorkflowTask) -> None:
        self.revalidated[check.id] += 1
        async with self._window(f"revalidate-{check.id}-{self.revalidated[check.id]}", [check]):
            ended = await self._perform(check)
            if ended.state == "rejected":
                reason = f"{ended.reason}, after later changes"
                ended = replace(ended, state="failed", reason=reason)
            self._record(ended)

    @asynccontextmanager
    async def _window(self, name: str, tasks: Sequence[WorkflowTask]) -> AsyncIterator[None]:
        if not (tasks and self._contract.has_boundaries):
            yield
            return
        self._record(window := await self._executor.open_window(name, tasks))
        try:
            yield
        finally:
            self._record(await self._executor.judge(window))

    def _record(self, line: Line) -> None:
        self._append(line)
        if self._progress.has_failed and self._contract.header.on_failure == "stop":
            self._runner.cancel()
