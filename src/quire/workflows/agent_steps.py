"""The steps of a contract that a worker does, within the run's budget."""

from quire.core.text import clip_line, dollars, listed
from quire.core.work import WorkerRun
from quire.dispatch.briefs import MAX_HANDED_ON, REVIEW, as_data, verdict_of
from quire.dispatch.reports import MAX_ANSWER
from quire.receipts.archive import RunArchive
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import MAX_WRITES, WorkflowTask
from quire.workflows.log import State, TaskAttempted, TaskEnded
from quire.workflows.progress import WorkflowProgress

MAX_INPUTS = 16

_OPENINGS = {
    "check": REVIEW,
    "repair": "This task was attempted, and a check of it fails. Mend what the check names.",
}


class AgentSteps:
    """A step may spend what is left, shared equally with the agents that could start beside it."""

    def __init__(self, run: WorkflowContext) -> None:
        self._run = run
        self._shares: dict[str, float] = {}
        earlier = {attempt.run for attempt in run.progress.attempts}
        sealed = RunArchive(run.store.paths).sealed() if earlier else []
        self.spent_usd = sum(row.cost_usd or 0 for row in sealed if row.run_id in earlier)

    async def perform(self, task: WorkflowTask) -> TaskEnded:
        run = self._run
        step = run.prepared.agent_step(task, run.runner.context, run.body)
        if (budget := run.runner.plan.ceiling_usd) and step.route.is_priced:
            left = budget - self.spent_usd - sum(self._shares.values())
            if left <= 0:
                return TaskEnded(task.id, "failed", reason=f"the {dollars(budget)} is spent")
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
                covered=True,
                on_attempt=record_attempt,
            )
        finally:
            self._shares.pop(task.id, None)
            self.spent_usd += assignment.spent_usd
        if assignment.last is None:
            return TaskEnded(task.id, "canceled")
        return _ended(task, assignment.last, run.runner.cancelled.is_set())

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
    inputs = [ended for ended in progress.inputs(task) if ended.output][:MAX_INPUTS]
    room = MAX_HANDED_ON // max(1, len(inputs))
    bounds = f"Change only {listed(task.work.writes, MAX_WRITES)}. Anything else is rolled back."
    parts = [_OPENINGS.get(task.part), body, bounds if task.work.writes else ""]
    parts += (as_data(f"The result of {e.task}", clip_line(e.output, room)) for e in inputs)
    return "\n\n".join(filter(None, parts))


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
        state = "rejected" if task.part == "check" else "failed"
        reason = "; ".join(f"{c.name}: {c.evidence}" for c in said.checks if not c.passed)
    return TaskEnded(task.id, state, last.answer[:MAX_ANSWER], reason, last.id, last.digest)
