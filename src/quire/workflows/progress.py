"""Where a run of a contract stands."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.workflows import log
from quire.workflows.contract import FleetContract, WorkflowTask
from quire.workflows.log import State, TaskEnded

_NOT_RUN = ("skipped", "unneeded")


class LoopEnd(Record, frozen=True):
    """How a loop ended, for the run's summary."""

    loop_id: str
    resolved: bool
    attempts: int
    repairs: int
    reason: Literal["resolved", "loop_bound_exhausted", "loop_step_failed", "loop_not_reached"]


class WorkflowProgress:
    """A fold over the log of a run.

    On resuming, it forgets what was cut short and, after a failed run, what failed.
    """

    def __init__(self, contract: FleetContract, lines: Iterable[log.Line] = ()) -> None:
        self.contract = contract
        self._tasks_of: dict[str, list[str]] = {}
        for task in contract.tasks.values():
            self._tasks_of.setdefault(task.step.id, []).append(task.id)
        self.ended: dict[str, TaskEnded] = {}
        self.verdicts: list[log.BoundaryJudged] = []
        self.attempts: list[log.TaskAttempted] = []
        self.window: log.BoundaryOpened | None = None
        self.attempts_before_window = 0
        self.has_failed = self.is_resumed = self._is_closed = False
        for line in lines:
            self.advance(line)

    def advance(self, line: log.Line) -> None:
        match line:
            case log.TaskAttempted():
                self.attempts.append(line)
            case TaskEnded():
                self.ended[line.task] = line
                self.has_failed |= self._is_failure(line)
            case log.BoundaryOpened():
                self.window = line
                self.attempts_before_window = len(self.attempts)
            case log.BoundaryJudged():
                self.window = None
                self.verdicts.append(line)
                for name in line.failed_step_ids:
                    ended = self.ended.get(name) or TaskEnded(name, "failed")
                    self.advance(replace(ended, state="failed", is_violation=True))
            case log.RunClosed():
                self._is_closed = True
            case log.RunResumed():
                self.ended = {name: e for name, e in self.ended.items() if self._survives_resume(e)}
                self.has_failed = any(map(self._is_failure, self.ended.values()))
                self._is_closed = False
                self.is_resumed = True

    @property
    def has_succeeded(self) -> bool:
        states = map(self._state, self.contract.tasks)
        return not self.has_failed and all(
            s in ("succeeded", "rejected", "unneeded") for s in states
        )

    def skip_reason(self, task: WorkflowTask) -> Literal["skipped", "unneeded"] | None:
        """Return why a task is not to be run, if it is not, once those before it are over."""
        if task.is_first:
            is_due = all(map(self._unblocks_dependents, task.step.dependencies))
        else:
            before = self._state(task.after[0])
            if before == "unneeded" or (task.part, before) == ("repair", "succeeded"):
                return "unneeded"
            is_due = before == ("rejected" if task.part == "repair" else "succeeded")
        is_halted = self.has_failed and self.contract.header.on_failure == "stop"
        return None if is_due and not is_halted else "skipped"

    def ran(self, step: str) -> list[TaskEnded]:
        """Return what has been run of a step, the latest first."""
        every = map(self.ended.get, reversed(self._tasks_of[step]))
        return [ended for ended in every if ended and ended.state not in _NOT_RUN]

    def inputs(self, task: WorkflowTask) -> list[TaskEnded]:
        """Return the results that a task is given: its loop's last, or else its dependencies'."""
        if not task.is_first:
            return [self.ended[task.after[0]]]
        return [ended for name in task.step.dependencies for ended in self.ran(name)[:1]]

    def subjects(self, task: WorkflowTask) -> dict[str, str]:
        """Return the runs that a task is told of, each with the digest of its receipt."""
        return {each.run: each.digest for each in self.inputs(task) if each.run and each.digest}

    def loop_end(self, loop: str) -> LoopEnd:
        ran = self.ran(loop)
        checks = sum(self.contract.tasks[ended.task].part == "check" for ended in ran)
        counts = (checks, len(ran) - checks)
        last = ran[0] if ran else None
        if last is None:
            return LoopEnd(loop, False, *counts, "loop_not_reached")
        if last.state == "succeeded" and self.contract.tasks[last.task].part == "check":
            return LoopEnd(loop, True, *counts, "resolved")
        is_out_of_calls = last.state == "rejected" and self._is_failure(last)
        return LoopEnd(
            loop, False, *counts, "loop_bound_exhausted" if is_out_of_calls else "loop_step_failed"
        )

    def in_state(self, state: State) -> list[str]:
        return [name for name in self.contract.tasks if self._state(name) == state]

    def _state(self, task: str) -> State | None:
        return self.ended[task].state if task in self.ended else None

    def _unblocks_dependents(self, step: str) -> bool:
        """Tell whether the steps after this one may run.

        A command that failed has still made a report, which they can use.
        """
        if (kind := self.contract.steps[step].kind) == "loop":
            return self.loop_end(step).resolved
        ended = self.ended[step]
        has_report = (kind, ended.state, ended.is_violation) == ("code", "failed", False)
        return ended.state == "succeeded" or has_report

    def _is_failure(self, ended: TaskEnded) -> bool:
        task = self.contract.tasks[ended.task]
        is_last = task.number == task.step.max_attempts
        return ended.state == "failed" or (ended.state == "rejected" and is_last)

    def _survives_resume(self, ended: TaskEnded) -> bool:
        is_again = self._is_closed and self._is_failure(ended)
        return not (is_again or ended.state in ("canceled", *_NOT_RUN))
