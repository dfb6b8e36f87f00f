"""One run of a contract, new or resumed, from its slots to its summary."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, closing

from msgspec import to_builtins

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.dispatch.dispatcher import Dispatcher
from quire.dispatch.reservation import Reservation
from quire.dispatch.scheduler import unless
from quire.receipts.archive import RunArchive
from quire.workflows import boundaries
from quire.workflows import log as journal
from quire.workflows.agent_steps import AgentSteps
from quire.workflows.changes import take_over
from quire.workflows.code_steps import CodeRecord, CodeStep
from quire.workflows.commit_steps import commit_step, warn_of_uncommitted
from quire.workflows.context import WorkflowContext
from quire.workflows.graph import WorkflowTask
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.progress import LoopEnd, WorkflowProgress
from quire.workflows.registry import MESSAGE
from quire.workflows.runner import WorkflowRunner
from quire.workspace.snapshots.recorder import ChangeRecorder
from quire.workspace.snapshots.store import SnapshotStore

Report = Callable[[WorkflowTask | CodeRecord | journal.Line], object]
"""It is given each task as it starts, each command's record, and each line of the journal."""


class WorkflowSummary(Record, frozen=True, omit_defaults=False):
    """`needs_decision` has the loops that used all of their attempts."""

    fleet: str
    root_id: str
    plan_hash: str
    succeeded: bool
    cost_usd: float
    loops: list[LoopEnd]
    revalidated: list[str]
    unneeded: list[str]
    skipped: list[str]
    failed: list[str]
    needs_decision: list[str]
    write_boundaries: list[dict[str, object]]


class FleetRun:
    """Its task is never cancelled: after `interrupt`, each step still gets its receipt."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        prepared: PreparedWorkflow,
        variables: Mapping[str, str],
        resumed: str | None,
    ) -> None:
        self._dispatcher, self._prepared, self._variables = dispatcher, prepared, dict(variables)
        self._body = prepared.graph.contract.task(variables)
        self.id = resumed or f"fleet-{os.urandom(6).hex()}"
        self.plan = prepared.graph.digest(self._body)
        self._stopping, self._is_interrupted = asyncio.Event(), False

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._stopping.set()

    async def complete(self, report: Report) -> WorkflowSummary:
        host, graph = self._dispatcher.host, self._prepared.graph
        settings, name = host.authority().settings, graph.contract.name
        is_queued = self._prepared.is_all_queued(self._dispatcher)
        slots = Reservation(host.paths, settings, "user", graph.width, is_queued)
        store = SnapshotStore(host.paths, host.root, host.runner, settings.undo)
        recorder = ChangeRecorder(store, self.id, f"fleet {name}: {self._body}", host.emit)
        async with AsyncExitStack() as stack:
            await unless(self._stopping, stack.enter_async_context(slots.held()))
            book = stack.enter_context(closing(journal.WorkflowLog(host.paths, self.id)))
            begun = next(
                (line for line in book.earlier if isinstance(line, journal.RunBegun)), None
            )
            if begun and begun.plan != self.plan:
                raise UsageError(
                    f"The steps or the task have changed since {self.id} began. Start a new run."
                )
            await take_over(store, self.id, progress := WorkflowProgress(graph, book.earlier))
            await stack.enter_async_context(aclosing(recorder))
            start = await stack.enter_async_context(recorder.watching())
            own = journal.FORMAT_VERSION, name, str(host.root), self.plan, self._variables, start
            begun = begun or journal.RunBegun(*own)

            def record(line: journal.Line) -> None:
                book.append(line)
                progress.advance(line)
                report(line)

            record(journal.RunResumed() if book.earlier else begun)
            run = WorkflowContext(
                *(self.id, begun, self._body, self._prepared, progress, record),
                *(self._dispatcher, slots, store, recorder, self._stopping),
            )
            if not progress.is_resumed:
                await warn_of_uncommitted(run)
            stage = _Stage(run, report)
            workflow_runner = WorkflowRunner(graph, progress, stage, record, self._stopping)
            await workflow_runner.run(slots.width)
            if not self._is_interrupted:
                record(journal.RunClosed(progress.has_succeeded))
        return _summary(run, list(workflow_runner.revalidated), stage.agents.spent_usd)


class _Stage:
    def __init__(self, run: WorkflowContext, report: Report) -> None:
        self._run, self._report, self._left_open = run, report, run.progress.window
        earlier = {attempt.run for attempt in run.progress.attempts}
        rows = RunArchive(run.store.paths).sealed() if earlier else []
        self.agents = AgentSteps(run, sum(r.cost_usd or 0 for r in rows if r.run_id in earlier))

    async def perform(self, task: WorkflowTask) -> journal.TaskEnded:
        run = self._run
        self._report(task)
        if task.work.kind == "agent":
            return await self.agents.perform(task)
        if MESSAGE in (command := run.prepared.command(task.work.command)).argv:
            return await commit_step(run, task, command, self._report)
        return await CodeStep(run, task, command, self._report).perform()

    async def tree(self) -> str:
        return (await self._run.recorder.snapshot()).tree

    async def open_window(self, name: str, tasks: Sequence[WorkflowTask]) -> journal.WindowOpened:
        return await boundaries.open_window(self._run, name, tasks)

    async def judge(self, window: journal.WindowOpened) -> journal.WindowJudged:
        is_old = window is self._left_open
        users = await boundaries.changed_since_death(self._run, window) if is_old else ()
        return await boundaries.judge(self._run, window, users)


def _summary(run: WorkflowContext, revalidated: list[str], spent_usd: float) -> WorkflowSummary:
    progress = run.progress
    loops = [progress.loop_end(name) for name in run.prepared.graph.loops]
    return WorkflowSummary(
        fleet=run.begun.fleet,
        root_id=run.id,
        plan_hash=run.begun.plan,
        succeeded=progress.has_succeeded,
        cost_usd=spent_usd,
        loops=loops,
        revalidated=revalidated,
        unneeded=progress.in_state("unneeded"),
        skipped=progress.in_state("skipped"),
        failed=progress.in_state("failed"),
        needs_decision=[each.loop_id for each in loops if each.reason == "loop_bound_exhausted"],
        write_boundaries=[
            {key: value for key, value in to_builtins(verdict).items() if key != "kind"}
            for verdict in progress.verdicts
        ],
    )
