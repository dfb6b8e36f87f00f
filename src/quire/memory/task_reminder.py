"""Keeping open tasks, decisions and running workers before the model."""

from collections.abc import Iterator
from itertools import takewhile

from quire.agent.journal import Journal
from quire.agent.plugin import Aide
from quire.core.text import block, one_line
from quire.dispatch.lazy import LazyCrew
from quire.memory.tasks import task_line

_MOST_DECISIONS = 20


class Steward(Aide):
    def __init__(self, journal: Journal, crew: LazyCrew) -> None:
        self._journal, self._crew, self._objected_in = journal, crew, 0
        self._pointed_out: set[str] = set()

    async def objection(self) -> str | None:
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

    def standing(self) -> Iterator[str]:
        view, crew = self._journal.view, self._crew.made
        unsettled = (t for t in view.board.tasks if t.is_open or t.status == "blocked")
        yield block("open-tasks", list(map(task_line, unsettled)))
        yield block(
            "decisions", [one_line(each, 400) for each in view.decisions[-_MOST_DECISIONS:]]
        )
        workers = [
            f"batch {batch.id}, assignment {each.id}, {'ended' if each.is_over else 'running'}: "
            f"{each.step.recipe.id} on {one_line(each.step.errand.task, 120)}"
            for batch in (crew.batches.values() if crew else ())
            for each in batch.assignments.values()
            if batch.is_detached and not batch.is_collected
        ]
        yield block("workers-to-collect", workers)
