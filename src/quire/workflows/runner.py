"""Taking a contract's tasks in order: what is due, what is stale, and when to stop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace

from quire.dispatch.scheduler import run_steps
from quire.workflows.graph import WorkflowGraph, WorkflowTask
from quire.workflows.log import Line, TaskEnded, WindowJudged, WindowOpened
from quire.workflows.progress import WorkflowProgress

MAX_REVALIDATIONS = 3


class Stage(Protocol):
    """The world that tasks act on."""

    async def perform(self, task: WorkflowTask) -> TaskEnded:
        """End soon, as `canceled`, once the run is `stopping`."""

    async def tree(self) -> str: ...

    async def open_window(self, name: str, tasks: Sequence[WorkflowTask]) -> WindowOpened: ...

    async def judge(self, window: WindowOpened) -> WindowJudged: ...


class WorkflowRunner:
    """With boundaries it goes wave by wave. Without, a task starts as soon as it can."""

    def __init__(
        self,
        graph: WorkflowGraph,
        progress: WorkflowProgress,
        stage: Stage,
        record: Callable[[Line], None],
        stopping: asyncio.Event,
    ) -> None:
        """What is given to `record` must reach the `progress`."""
        self._graph, self._progress, self._stage = graph, progress, stage
        self._keep, self._stopping = record, stopping
        self._refreshing = asyncio.Lock()
        self.revalidated = Counter[str]()

    async def run(self, width: int) -> None:
        if window := self._progress.window:
            self._record(await self._stage.judge(window))
        if not self._graph.contract.has_boundaries:
            return await run_steps(list(self._graph.tasks.values()), width, self._take_fresh)
        for number, wave in self._graph.waves.items():
            for task in wave:
                await self._refresh(task)
            async with self._window(f"wave-{number}", list(filter(self._is_due, wave))):
                await run_steps(wave, width, self._take)
        return None

    def _is_due(self, task: WorkflowTask) -> bool:
        is_over = task.id in self._progress.ended or self._stopping.is_set()
        return not (is_over or self._progress.why_not(task))

    async def _take_fresh(self, task: WorkflowTask) -> None:
        await self._refresh(task)
        await self._take(task)

    async def _take(self, task: WorkflowTask) -> None:
        if self._is_due(task):
            self._record(await self._performed(task))
        elif task.id not in self._progress.ended:
            self._record(TaskEnded(task.id, self._progress.why_not(task) or "skipped"))

    async def _performed(self, task: WorkflowTask) -> TaskEnded:
        try:
            ended = await self._stage.perform(task)
        except BaseException:
            self._stopping.set()
            raise
        if (task.duty, task.work.kind, ended.state) == ("check", "code", "succeeded"):
            return replace(ended, tree=await self._stage.tree())
        return ended

    async def _refresh(self, task: WorkflowTask) -> None:
        """Run again each check that a task relies on, if the files have changed since it passed.

        A commit relies on every check before it, and another step on those it depends on.
        """
        if not (task.is_first and self._is_due(task)):
            return
        step = task.step
        relied_on = self._graph.ancestors(step) if step.commit_from else step.dependencies
        async with self._refreshing:
            for loop in relied_on:
                passed = next(iter(self._progress.ran(loop)), None)
                if passed and self._is_due(task) and await self._is_stale(passed):
                    await self._revalidate(self._graph.tasks[passed.task])

    async def _is_stale(self, ended: TaskEnded) -> bool:
        may_run = ended.tree is not None and self.revalidated[ended.task] < MAX_REVALIDATIONS
        return may_run and ended.tree != await self._stage.tree()

    async def _revalidate(self, check: WorkflowTask) -> None:
        self.revalidated[check.id] += 1
        async with self._window(f"revalidate-{check.id}-{self.revalidated[check.id]}", [check]):
            ended = await self._performed(check)
            if ended.state == "rejected":
                ended = replace(
                    ended, state="failed", reason=f"{ended.reason}, after later changes"
                )
            self._record(ended)

    @asynccontextmanager
    async def _window(self, name: str, tasks: Sequence[WorkflowTask]) -> AsyncIterator[None]:
        if not (tasks and self._graph.contract.has_boundaries):
            yield
            return
        self._record(window := await self._stage.open_window(name, tasks))
        try:
            yield
        finally:
            self._record(await self._stage.judge(window))

    def _record(self, line: Line) -> None:
        self._keep(line)
        if self._progress.has_failed and self._graph.contract.terms.on_failure == "stop":
            self._stopping.set()
