"""One run of a contract, new or resumed, from its slots to its summary."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing

from msgspec import to_builtins

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import clip_line, format_dollars, format_list
from quire.core.work import WorkerRun
from quire.dispatch.briefs import MAX_QUOTED, REVIEW_PROMPT, quote_as_data, verdict_of
from quire.dispatch.context import DispatchContext
from quire.dispatch.reports import MAX_ANSWER
from quire.dispatch.runner import PlanRunner
from quire.receipts.archive import RunArchive
from quire.workflows import boundaries, log
from quire.workflows.boundaries import recover_run
from quire.workflows.code_steps import CodeRecord, CodeStep, commit_step, warn_of_uncommitted
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import MAX_WRITES, WorkflowTask
from quire.workflows.driver import ContractDriver
from quire.workflows.log import State, TaskAttempted, TaskEnded
from quire.workflows.prepared import PreparedWorkflow
from quire.workflows.progress import LoopEnd, WorkflowProgress
from quire.workflows.registry import MESSAGE
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import Snapshot, UndoStore

MAX_INPUTS = 16

_OPENINGS = {
    "check": REVIEW_PROMPT,
    "repair": "This task was attempted, and a check of it fails. Mend what the check names.",
}


class AgentSteps:
    """Runs the tasks that a worker does, within the run's budget.

    A task may spend what is left, shared equally with the agents that could start beside it.
    """

    def __init__(self, run: WorkflowContext) -> None:
        self._run = run
        self._shares: dict[str, float] = {}
        earlier = {attempt.run for attempt in run.progress.attempts}
        sealed = RunArchive(run.store.paths).sealed_rows() if earlier else []
        rows = [row for row in sealed if row.run_id in earlier]
        self.spent_usd = sum(row.cost_usd or 0 for row in rows)
        self.is_estimated = any(row.cost_estimated for row in rows)

    async def perform(self, task: WorkflowTask) -> TaskEnded:
        run = self._run
        step = run.prepared.agent_step(task, run.runner.context, run.body)
        if (budget := run.runner.plan.ceiling_usd) and step.route.is_priced:
            left = budget - self.spent_usd - sum(self._shares.values())
            if left <= 0:
                reason = f"the {format_dollars(budget)} is spent"
                basis = " (estimated)" if self.is_estimated else ""
                return TaskEnded(task.id, "failed", reason=reason + basis)
            self._shares[task.id] = left / self._sharers(task)
        assignment = run.runner.assign(step)

        def record_attempt() -> None:
            run.record(TaskAttempted(task.id, assignment.runs[-1].id, assignment.session))

        try:
            await run.runner.run_agent(
                assignment,
                prompt=lambda: _prompt(task, run.body, run.progress),
                subjects=run.progress.subjects(task),
                share_usd=self._shares.get(task.id),
                parent=run.span.as_parent,
                on_attempt=record_attempt,
            )
        finally:
            self._shares.pop(task.id, None)
            self.spent_usd += assignment.spent_usd
            self.is_estimated |= any(each.usage.estimated for each in assignment.runs)
        if assignment.last is None:
            return TaskEnded(task.id, "canceled")
        return _task_end(task, assignment.last, run.runner.cancelled.is_set())

    def _sharers(self, task: WorkflowTask) -> int:
        """Count the agents that could start beside a task, itself included."""
        tasks = self._run.prepared.contract.tasks
        downstream = {task.id}
        for each in tasks.values():
            if not downstream.isdisjoint(each.after):
                downstream.add(each.id)
        waiting = tasks.keys() - downstream - self._shares.keys() - self._run.progress.ended.keys()
        beside = {tasks[name].step.id for name in waiting if tasks[name].work.agent}
        return min(self._run.runner.slots.width - len(self._shares), 1 + len(beside))


def _prompt(task: WorkflowTask, body: str, progress: WorkflowProgress) -> str:
    """Return the prompt of a task: the body, its write boundary, and its inputs as data."""
    inputs = [ended for ended in progress.inputs(task) if ended.output][:MAX_INPUTS]
    room = MAX_QUOTED // max(1, len(inputs))
    bounds = (
        f"Change only {format_list(task.work.writes, MAX_WRITES)}. Anything else is rolled back."
    )
    parts = [_OPENINGS.get(task.part), body, bounds if task.work.writes else ""]
    parts += (quote_as_data(f"The result of {e.task}", clip_line(e.output, room)) for e in inputs)
    return "\n\n".join(filter(None, parts))


def _task_end(task: WorkflowTask, last: WorkerRun, is_cancelled: bool) -> TaskEnded:
    state: State = "succeeded"
    end = last.settlement
    assert end
    reason = end.detail or ""
    verdict = verdict_of(last) if end.contract == "verifier-report" else None
    if end.outcome != "succeeded":
        state = "canceled" if is_cancelled else "failed"
        reason = f"{end.outcome}: {end.detail}".removeprefix(f"{state}: ")
        if end.code == "budget_exhausted":
            reason = "it has spent its share of the run's budget. Raise `budgetUsd`"
    elif verdict and verdict.verdict == "fail":
        state = "rejected" if task.part == "check" else "failed"
        reason = "; ".join(f"{c.name}: {c.evidence}" for c in verdict.checks if not c.passed)
    return TaskEnded(task.id, state, last.answer[:MAX_ANSWER], reason, last.id, last.digest)


Report = Callable[[WorkflowTask | CodeRecord | log.Line], object]
"""A listener for each task as it starts, each command's record, and each line of the log."""


class WorkflowSummary(Record, frozen=True, omit_defaults=False):
    """The result of a run. `needs_decision` has the loops that used all their attempts."""

    fleet: str
    root_id: str
    plan_hash: str
    succeeded: bool
    cost_usd: float
    cost_estimated: bool
    loops: list[LoopEnd]
    revalidated: list[str]
    unneeded: list[str]
    skipped: list[str]
    failed: list[str]
    needs_decision: list[str]
    write_boundaries: list[dict[str, object]]


class FleetRun:
    """One run of a contract. Stop it with `interrupt`, so that each step gets its receipt."""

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

    def interrupt(self) -> None:
        self._runner.interrupt()

    async def complete(self, report: Report) -> WorkflowSummary:
        async with self._runner.hold_slots(), self._open(report) as run:
            if not run.progress.is_resumed:
                await warn_of_uncommitted(run)
            executor = _ProjectExecutor(run, report)
            driver = ContractDriver(self._runner, run.progress, executor, run.record)
            await driver.run()
            if not self._runner.is_interrupted:
                run.record(log.RunClosed(run.progress.has_succeeded))
        return _summary(run, list(driver.revalidated), executor.agents)

    @asynccontextmanager
    async def _open(self, report: Report) -> AsyncIterator[WorkflowContext]:
        """Open the run's log, take over from any earlier process, and watch the project."""
        context = self._context
        contract = self._prepared.contract
        limits = context.permissions().settings.undo
        store = UndoStore(context.paths, context.root, context.runner, limits)
        label = f"fleet {contract.name}: {self._body}"
        with closing(log.WorkflowLog(context.paths, self.id)) as run_log:
            header = next((e for e in run_log.earlier if isinstance(e, log.RunBegun)), None)
            if header and header.plan != self.plan.digest:
                raise UsageError(
                    f"The steps or the task have changed since {self.id} began. Start a new run."
                )
            progress = WorkflowProgress(contract, run_log.earlier)
            await recover_run(store, self.id, progress)

            def record(line: log.Line) -> None:
                run_log.append(line)
                progress.advance(line)
                report(line)

            recorder = ChangeRecorder(store, self.id, context.emit)
            recorder.begin_turn(label)
            with closing(recorder):
                async with recorder.span() as span:
                    start = Snapshot(await recorder.tree(), "")
                    record(log.RunResumed() if run_log.earlier else self._header(start))
                    yield WorkflowContext(
                        self._runner,
                        self._prepared,
                        self._body,
                        progress,
                        record,
                        store,
                        recorder,
                        span,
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
    """The `TaskExecutor` that runs real workers and commands, in the real project."""

    def __init__(self, run: WorkflowContext, report: Report) -> None:
        self._run = run
        self._report = report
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
        return await self._run.recorder.tree()

    async def open_window(self, name: str, tasks: Sequence[WorkflowTask]) -> log.BoundaryOpened:
        return await boundaries.open_window(self._run, name, tasks)

    async def judge(self, window: log.BoundaryOpened) -> log.BoundaryJudged:
        return await boundaries.judge(self._run, window)


def _summary(run: WorkflowContext, revalidated: list[str], agents: AgentSteps) -> WorkflowSummary:
    progress = run.progress
    loops = [progress.loop_end(name) for name in run.prepared.contract.loops]
    return WorkflowSummary(
        fleet=run.prepared.contract.name,
        root_id=run.runner.id,
        plan_hash=run.runner.plan.digest,
        succeeded=progress.has_succeeded,
        cost_usd=agents.spent_usd,
        cost_estimated=agents.is_estimated,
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
