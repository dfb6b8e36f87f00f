"""The steps of a contract that a worker does, within the run's budget."""

import asyncio

from msgspec.structs import replace

from quire.core.text import dollars
from quire.core.work import WorkerRun
from quire.dispatch import protocol
from quire.dispatch.assignment import Assignment
from quire.dispatch.briefs import verdict_of
from quire.dispatch.reports import MAX_ANSWER
from quire.dispatch.specs import spec_for
from quire.workflows.briefs import prompt_for
from quire.workflows.context import WorkflowContext
from quire.workflows.graph import WorkflowTask
from quire.workflows.log import State, TaskAttempted, TaskEnded


class AgentSteps:
    """A step may spend what is left, shared equally with the agents that could start beside it."""

    def __init__(self, run: WorkflowContext, spent_usd: float) -> None:
        self._run, self.spent_usd = run, spent_usd
        self._promised: dict[str, float] = {}
        ceiling = run.dispatcher.host.authority().settings.budget.session_ceiling_usd
        self._budget = run.prepared.graph.contract.terms.budget_usd or ceiling

    async def perform(self, task: WorkflowTask) -> TaskEnded:
        run = self._run
        assignment = Assignment(run.prepared.agent_step(task, run.dispatcher, run.body))
        if self._budget and assignment.step.way.is_priced:
            left = self._budget - self.spent_usd - sum(self._promised.values())
            if left <= 0:
                return TaskEnded(task.id, "failed", reason=f"the {dollars(self._budget)} is spent")
            self._promised[task.id] = left / self._sharers(task)
        stopping = asyncio.create_task(self._cancel_on_stop(assignment))
        try:
            await self._carry_out(task, assignment)
        finally:
            stopping.cancel()
            self._promised.pop(task.id, None)
            self.spent_usd += assignment.spent_usd
        if assignment.last is None:
            return TaskEnded(task.id, "canceled")
        return _ended(task, assignment.last, run.stopping.is_set())

    def _sharers(self, task: WorkflowTask) -> int:
        graph, later = self._run.prepared.graph, {task.id}
        for each in graph.tasks.values():
            if not later.isdisjoint(each.after):
                later.add(each.id)
        waiting = (
            graph.tasks.keys() - later - self._promised.keys() - self._run.progress.ended.keys()
        )
        beside = {graph.tasks[name].step.id for name in waiting if graph.tasks[name].work.agent}
        return min(self._run.slots.width - len(self._promised), 1 + len(beside))

    async def _cancel_on_stop(self, assignment: Assignment) -> None:
        await self._run.stopping.wait()
        assignment.cancel()

    async def _carry_out(self, task: WorkflowTask, assignment: Assignment) -> None:
        run, host, step = self._run, self._run.dispatcher.host, assignment.step

        def spec() -> protocol.Spec:
            return spec_for(
                *(assignment.step, host.authority(), host.root, host.root),
                prompt_for(task, run.body, run.progress),
                allowance=assignment.left_of(self._promised.get(task.id)),
                has_board=False,
                may_run=True,
                covered=True,
            )

        asked = replace(
            run.commission(task, step.recipe.id, step.role, run.body), assignment=assignment.id
        )

        def note() -> None:
            run.record(TaskAttempted(task.id, assignment.runs[-1].id, assignment.session))

        await assignment.carry_out(host, run.slots, spec, asked, None, note)


def _ended(task: WorkflowTask, last: WorkerRun, is_stopping: bool) -> TaskEnded:
    state: State = "succeeded"
    reason, end = "", last.settlement
    assert end
    if end.outcome != "succeeded":
        state = "canceled" if is_stopping else "failed"
        reason = f"{end.outcome}: {end.detail}".removeprefix(f"{state}: ")
        if end.code == "budget_exhausted":
            reason = "it has spent its share of the run's budget. Raise `budgetUsd`"
    elif (
        end.contract == "verifier-report" and (said := verdict_of(last)) and said.verdict == "fail"
    ):
        state = "rejected" if task.duty == "check" else "failed"
        reason = "; ".join(f"{c.name}: {c.evidence}" for c in said.checks if not c.passed)
    return TaskEnded(task.id, state, last.answer[:MAX_ANSWER], reason, last.id, last.digest)
