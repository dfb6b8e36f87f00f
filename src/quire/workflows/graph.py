"""A contract as tasks in order, with each loop written out."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record, to_json
from quire.core.text import did_you_mean
from quire.workflows.contract import DeclaredStep, FleetContract, StepWork


class WorkflowTask(Record, frozen=True):
    """A step, or one check or repair of a loop. Those of one `wave` can run side by side."""

    id: str
    step: DeclaredStep
    work: StepWork
    duty: Literal["step", "check", "repair"] = "step"
    number: int = 0
    after: tuple[str, ...] = ()
    wave: int = 0

    @property
    def is_first(self) -> bool:
        """Whether it waits for the step's dependencies, and not for the loop's own last turn."""
        return self.duty != "repair" and self.number <= 1


class WorkflowGraph:
    """Making one raises `UsageError` if the steps do not fit together."""

    def __init__(self, contract: FleetContract) -> None:
        self.contract = contract
        self.tasks: dict[str, WorkflowTask] = {}
        self.of_step: dict[str, list[WorkflowTask]] = {}
        self._waves_with_a_writer: set[int] = set()
        for step in _ordered(contract):
            after = tuple(self.of_step[name][-1].id for name in step.dependencies)
            self.of_step[step.id] = []
            for task in _written_out(step):
                self.of_step[step.id].append(self._add(replace(task, after=after)))
                after = (task.id,)
            self._check_sources(step)

    @property
    def waves(self) -> dict[int, list[WorkflowTask]]:
        waves: defaultdict[int, list[WorkflowTask]] = defaultdict(list)
        for task in sorted(self.tasks.values(), key=lambda task: task.wave):
            waves[task.wave].append(task)
        return waves

    @property
    def width(self) -> int:
        return min(self.contract.terms.max_workers, max(map(len, self.waves.values())))

    @property
    def loops(self) -> list[str]:
        return [name for name, step in self.contract.steps.items() if step.kind == "loop"]

    def digest(self, task: str) -> str:
        """Identify the steps and their task, which a run must keep in order to be resumed."""
        shape = self.contract.terms.steps, self.contract.terms.on_failure, task
        return hashlib.sha256(to_json(shape)).hexdigest()

    def ancestors(self, step: DeclaredStep) -> list[str]:
        found, pending = dict[str, None](), list(step.dependencies)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                pending += self.contract.steps[name].dependencies
        return list(found)

    def _add(self, task: WorkflowTask) -> WorkflowTask:
        """Within boundaries a wave has one writer, so that it is known whose a change is."""
        if task.id in self.tasks:
            raise self.contract.fault(task.id, "`id` is one that a loop makes. Rename it.")
        wave = max((self.tasks[name].wave + 1 for name in task.after), default=0)
        if task.work.writes:
            while wave in self._waves_with_a_writer:
                wave += 1
            self._waves_with_a_writer.add(wave)
        return self.tasks.setdefault(task.id, replace(task, wave=wave))

    def _check_sources(self, step: DeclaredStep) -> None:
        for name in step.commit_from:
            if name not in self.ancestors(step) or self.contract.steps[name].kind == "code":
                why = f"`commitFrom` has `{name}`. Name agent steps or loops that it depends on."
                raise self.contract.fault(step.id, why)


def _ordered(contract: FleetContract) -> Iterator[DeclaredStep]:
    steps = contract.steps
    for step in steps.values():
        for name in (name for name in step.dependencies if name not in steps):
            why = f"`dependencies` has `{name}`, which is no step. {did_you_mean(name, steps)}"
            raise contract.fault(step.id, why)
    sorter = TopologicalSorter(dict.fromkeys(steps, ()))
    for step in steps.values():
        sorter.add(step.id, *step.dependencies)
    try:
        yield from map(steps.__getitem__, sorter.static_order())
    except CycleError as error:
        circle = error.args[1]
        why = f"`dependencies` go in a circle: {' → '.join(circle)}. Remove one."
        raise contract.fault(circle[0], why) from None


def _written_out(step: DeclaredStep) -> Iterator[WorkflowTask]:
    if step.kind != "loop":
        yield WorkflowTask(step.id, step, step)
        return
    for number in range(1, step.max_attempts + 1):
        yield WorkflowTask(f"{step.id}.check.{number}", step, step.check, "check", number)
        if number < step.max_attempts:
            yield WorkflowTask(f"{step.id}.repair.{number}", step, step.repair, "repair", number)
