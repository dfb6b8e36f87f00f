"""One run of a contract, new or resumed, from its slots to its summary."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing

from msgspec import to_builtins

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.dispatch.context import DispatchContext
from quire.dispatch.runner import PlanRunner
from quire.workflows import boundaries, log
from quire.workflows.agent_steps import AgentSteps
from quire.workflows.changes import take_over
from quire.workflows.code_steps import CodeRecord, CodeStep
from quire.workflows.commit_steps import commit_step, warn_of_uncommitted
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask
from quire.workflows.driver import ContractDriver
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.progress import LoopEnd, WorkflowProgress
from quire.workflows.registry import MESSAGE
from quire.workspace.snapshots.recorder import ChangeRecorder
from quire.workspace.snapshots.store import Snapshot, SnapshotStore

Report = Callable[[WorkflowTask | CodeRecord | log.Line], object]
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
        context: DispatchContext,
        prepared: PreparedWorkflow,
        variables: Mapping[str, str],
        resumed: str | None,
    ) -> None:
        """Raise `UsageError` if a variable is missing, or a task has no route or no node."""
        self._context = context
        self._prepared = prepared
        self._variables = dict(variables)
        self._body = prepared.contract.task(variables)
        self.descriptions = prepared.describe(context)
        self.id = resumed or f"fleet-{os.urandom(6).hex()}"
        self.plan = prepared.plan(context, self._body)
        self._runner = PlanRunner(context, self.plan, "user", self.id)
        self._is_interrupted = False

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._runner.cancel()

    async def complete(self, report: Report) -> WorkflowSummary:
        async with self._runner.hold_slots(), self._open(report) as run:
            if not run.progress.is_resumed:
                await warn_of_uncommitted(run)
            executor = _ProjectExecutor(run, report)
            driver = ContractDriver(self._runner, run.progress, executor, run.record)
            await driver.run()
            if not self._is_interrupted:
                run.record(log.RunClosed(run.progress.has_succeeded))
        return _summary(run, list(driver.revalidated), executor.agents.spent_usd)

    @asynccontextmanager
    async def _open(self, report: Report) -> AsyncIterator[WorkflowContext]:
        """Open the run's log, take over from any earlier process, and watch the project."""
        context = self._context
        contract = self._prepared.contract
        limits = context.authority().settings.undo
        store = SnapshotStore(context.paths, context.root, context.runner, limits)
        label = f"fleet {contract.name}: {self._body}"
        with closing(log.WorkflowLog(context.paths, self.id)) as run_log:
            header = next((e for e in run_log.earlier if isinstance(e, log.RunBegun)), None)
            if header and header.plan != self.plan.digest:
                raise UsageError(
                    f"The steps or the task have changed since {self.id} began. Start a new run."
                )
            progress = WorkflowProgress(contract, run_log.earlier)
            await take_over(store, self.id, progress)

            def record(line: log.Line) -> None:
                run_log.append(line)
                progress.advance(line)
                report(line)

            recorder = ChangeRecorder(store, self.id, label, context.emit)
            async with aclosing(recorder), recorder.watching() as start:
                record(log.RunResumed() if run_log.earlier else self._header(start))
                yield WorkflowContext(
                    self._runner, self._prepared, self._body, progress, record, store, recorder
                )

    def _header(self, start: Snapshot) -> log.RunBegun:
        return log.RunBegun(
            version=log.FORMAT_VERSION,
            fleet=self._prepared.contract.name,
            project=str(self._context.root),
            plan=self.plan.digest,
            variables=self._variables,
            start=start,
        )


class _ProjectExecutor:
    """The `TaskExecutor` that runs real workers and commands, and takes real snapshots."""

    def __init__(self, run: WorkflowContext, report: Report) -> None:
        self._run = run
        self._report = report
        self._left_open = run.progress.window
        self.agents = AgentSteps(run)

    async def perform(self, task: WorkflowTask) -> log.TaskEnded:
        run = self._run
        self._report(task)
        if task.work.kind == "agent":
            return await self.agents.perform(task)
        if MESSAGE in (command := run.prepared.command(task.work.command)).argv:
            return await commit_step(run, task, command, self._report)
        return await CodeStep(run, task, command, self._report).perform()

    async def tree(self) -> str:
        return (await self._run.recorder.snapshot()).tree

    async def open_window(self, name: str, tasks: Sequence[WorkflowTask]) -> log.WindowOpened:
        return await boundaries.open_window(self._run, name, tasks)

    async def judge(self, window: log.WindowOpened) -> log.WindowJudged:
        is_old = window is self._left_open
        users = await boundaries.changed_since_death(self._run, window) if is_old else ()
        return await boundaries.judge(self._run, window, users)


def _summary(run: WorkflowContext, revalidated: list[str], spent_usd: float) -> WorkflowSummary:
    progress = run.progress
    loops = [progress.loop_end(name) for name in run.prepared.contract.loops]
    return WorkflowSummary(
        fleet=run.prepared.contract.name,
        root_id=run.runner.id,
        plan_hash=run.runner.plan.digest,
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
