"""Where a run of a contract stands: a fold over its journal."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.workflows import log as journal
from quire.workflows.graph import Graph, Task
from quire.workflows.log import Ended, State

_NOT_RUN = ("skipped", "unneeded")


class LoopEnd(Record, frozen=True):
    loop_id: str
    resolved: bool
    attempts: int
    repairs: int
    reason: Literal["resolved", "loop_bound_exhausted", "loop_step_failed", "loop_not_reached"]


class Progress:
    """On resuming, what was cut short is done again and, after a failed run, what failed."""

    def __init__(self, graph: Graph, lines: Iterable[journal.Line] = ()) -> None:
        self._graph = graph
        self.ended: dict[str, Ended] = {}
        self.verdicts: list[journal.Judged] = []
        self.attempts: list[journal.Attempted] = []
        self.window: journal.Opened | None = None
        self.has_failed = self.is_resumed = self._is_closed = False
        for line in lines:
            self.advance(line)

    def advance(self, line: journal.Line) -> None:
        match line:
            case journal.Attempted():
                self.attempts.append(line)
            case Ended():
                self.ended[line.task] = line
                self.has_failed |= self._is_failure(line)
            case journal.Opened():
                self.window = line
            case journal.Judged():
                self.window = None
                self.verdicts.append(line)
                for name in line.failed_step_ids:
                    ended = self.ended.get(name) or Ended(name, "failed")
                    self.advance(replace(ended, state="failed", is_violation=True))
            case journal.Closed():
                self._is_closed = True
            case journal.Resumed():
                self.ended = {name: e for name, e in self.ended.items() if self._stands(e)}
                self.has_failed = any(map(self._is_failure, self.ended.values()))
                self._is_closed, self.is_resumed = False, True

    @property
    def has_succeeded(self) -> bool:
        states = map(self._state, self._graph.tasks)
        return not self.has_failed and all(
            s in ("succeeded", "rejected", "unneeded") for s in states
        )

    def why_not(self, task: Task) -> Literal["skipped", "unneeded"] | None:
        """Tell, once those before it are over, whether a task is not to be run."""
        if task.is_first:
            is_due = all(map(self._lets_on, task.step.dependencies))
        else:
            before = self._state(task.after[0])
            if before == "unneeded" or (task.duty, before) == ("repair", "succeeded"):
                return "unneeded"
            is_due = before == ("rejected" if task.duty == "repair" else "succeeded")
        is_halted = self.has_failed and self._graph.contract.terms.on_failure == "stop"
        return None if is_due and not is_halted else "skipped"

    def ran(self, step: str) -> list[Ended]:
        """Return what has been run of a step, the latest first."""
        every = (self.ended.get(task.id) for task in reversed(self._graph.of_step[step]))
        return [ended for ended in every if ended and ended.state not in _NOT_RUN]

    def inputs(self, task: Task) -> list[Ended]:
        """A loop's own turns hear of the turn before, and all else of the step's dependencies."""
        if not task.is_first:
            return [self.ended[task.after[0]]]
        return [ended for name in task.step.dependencies for ended in self.ran(name)[:1]]

    def loop_end(self, loop: str) -> LoopEnd:
        ran = self.ran(loop)
        checks = sum(self._graph.tasks[ended.task].duty == "check" for ended in ran)
        counts, last = (checks, len(ran) - checks), ran[0] if ran else None
        if last is None:
            return LoopEnd(loop, False, *counts, "loop_not_reached")
        if last.state == "succeeded" and self._graph.tasks[last.task].duty == "check":
            return LoopEnd(loop, True, *counts, "resolved")
        is_spent = last.state == "rejected" and self._is_failure(last)
        return LoopEnd(
            loop, False, *counts, "loop_bound_exhausted" if is_spent else "loop_step_failed"
        )

    def in_state(self, state: State) -> list[str]:
        return [name for name in self._graph.tasks if self._state(name) == state]

    def _state(self, task: str) -> State | None:
        return self.ended[task].state if task in self.ended else None

    def _lets_on(self, step: str) -> bool:
        """A command that failed has still made a report, which the steps after it can use."""
        if (kind := self._graph.contract.steps[step].kind) == "loop":
            return self.loop_end(step).resolved
        ended = self.ended[step]
        has_report = (kind, ended.state, ended.is_violation) == ("code", "failed", False)
        return ended.state == "succeeded" or has_report

    def _is_failure(self, ended: Ended) -> bool:
        task = self._graph.tasks[ended.task]
        is_last = task.number == task.step.max_attempts
        return ended.state == "failed" or (ended.state == "rejected" and is_last)

    def _stands(self, ended: Ended) -> bool:
        is_again = self._is_closed and self._is_failure(ended)
        return not (is_again or ended.state in ("canceled", *_NOT_RUN))
