"""Keeping open tasks, decisions and running workers before the model."""

from collections.abc import Iterator
from itertools import takewhile

from quire.agent.journal import Journal
from quire.agent.plugin import Plugin
from quire.core.text import block, one_line
from quire.dispatch.lazy import LazyDispatcher
from quire.memory.tasks import task_line

_MOST_DECISIONS = 20


class TaskReminder(Plugin):
    def __init__(self, journal: Journal, dispatcher: LazyDispatcher) -> None:
        self._journal, self._dispatcher, self._objected_in = journal, dispatcher, 0
        self._pointed_out: set[str] = set()

    async def before_finish(self) -> str | None:
        """A turn that did some work, and leaves tasks open, is sent on once for each task."""
        view = self._journal.view
        open_tasks = {task.id: task_line(task) for task in view.board.tasks if task.is_open}
        is_news = not self._pointed_out.issuperset(open_tasks) and self._objected_in != view.turn
        this_turn = takewhile(lambda unit: unit.turn == view.turn, reversed(view.units))
        if not (is_news and any(unit.call for unit in this_turn)):
            return None
        self._objected_in = view.turn
        self._pointed_out.update(open_tasks)
        advice = "Go on with them, or mark each as done, blocked or dropped. Then answer in full."
        return "\n".join(["These tasks are still open:", *open_tasks.values(), advice])

    def pinned_notes(self) -> Iterator[str]:
        view, dispatcher = self._journal.view, self._dispatcher.made
        unsettled = (t for t in view.board.tasks if t.is_open or t.status == "blocked")
        yield block("open-tasks", list(map(task_line, unsettled)))
        yield block(
            "decisions", [one_line(each, 400) for each in view.decisions[-_MOST_DECISIONS:]]
        )
        workers = [
            f"batch {batch.id}, assignment {each.id}, {'ended' if each.is_over else 'running'}: "
            f"{each.step.recipe.id} on {one_line(each.step.worker_task.task, 120)}"
            for batch in (dispatcher.batches.values() if dispatcher else ())
            for each in batch.assignments.values()
            if batch.is_detached and not batch.is_collected
        ]
        yield block("workers-to-collect", workers)
