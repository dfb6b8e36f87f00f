"""Keeping open tasks, decisions and running workers before the model."""

from collections.abc import Iterator
from itertools import takewhile

from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.core.text import block, one_line
from quire.dispatch.lazy import LazyDispatcher
from quire.memory.tasks import task_line

_MAX_DECISIONS = 20


class TaskReminder(Plugin):
    """Plugin that keeps open tasks, decisions and uncollected workers before the model."""

    def __init__(self, journal: Journal, dispatcher: LazyDispatcher) -> None:
        self._journal = journal
        self._dispatcher = dispatcher
        self._reminded_turn = 0
        self._reminded_tasks: set[str] = set()

    async def before_finish(self) -> str | None:
        """Send on a turn that did some work and leaves tasks open, once for each task."""
        view = self._journal.view
        open_tasks = {task.id: task_line(task) for task in view.board.tasks if task.is_open}
        is_due = open_tasks.keys() - self._reminded_tasks and self._reminded_turn != view.turn
        this_turn = takewhile(lambda unit: unit.turn == view.turn, reversed(view.units))
        if not (is_due and any(unit.call for unit in this_turn)):
            return None
        self._reminded_turn = view.turn
        self._reminded_tasks.update(open_tasks)
        advice = "Go on with them, or mark each as done, blocked or dropped. Then answer in full."
        return "\n".join(["These tasks are still open:", *open_tasks.values(), advice])

    def pinned_notes(self) -> Iterator[str]:
        view = self._journal.view
        dispatcher = self._dispatcher.made
        unfinished = (t for t in view.board.tasks if t.is_open or t.status == "blocked")
        yield block("open-tasks", list(map(task_line, unfinished)))
        yield block("decisions", [one_line(each, 400) for each in view.decisions[-_MAX_DECISIONS:]])
        workers = [
            f"batch {batch.id}, assignment {each.id}, {'ended' if each.is_over else 'running'}: "
            f"{each.step.recipe.id} on {one_line(each.step.worker_task.task, 120)}"
            for batch in (dispatcher.batches.values() if dispatcher else ())
            for each in batch.assignments.values()
            if batch.is_detached and not batch.is_collected
        ]
        yield block("workers-to-collect", workers)
