"""The limits that a recipe sets on a worker: its calls, and the form of its answer."""

from collections.abc import Iterable

from quire.agent.plugin import Plugin
from quire.agent.services import SessionServices
from quire.dispatch import contracts
from quire.dispatch.observer import RunObserver
from quire.dispatch.recipes import Recipe

MAX_REPAIRS = 2


class WorkerLimits(Plugin):
    """Makes a worker answer once its calls are used, and repair an answer of the wrong form."""

    def __init__(self, services: SessionServices, recipe: Recipe, observer: RunObserver) -> None:
        self._services = services
        self._recipe = recipe
        self._observer = observer
        self._repairs = 0

    async def begin_turn(self, task: str) -> Iterable[str]:
        budget = self._recipe.budget
        self._services.guard.set_budget(budget.tool_calls, reserve=budget.read_reserve or 0)
        return ()

    def stop_reason(self) -> str | None:
        guard = self._services.guard
        if not guard.is_spent or guard.is_winding_up:
            return None
        if not self._recipe.budget.synthesis:
            return f"the turn has used its {self._recipe.budget.tool_calls} calls"
        guard.wind_up()
        self._services.inbox.post("You have used all your calls. Give your final answer now.")
        return None

    def check_answer(self, answer: str) -> str | None:
        if self._repairs == MAX_REPAIRS:
            return None
        if complaint := contracts.complaint(self._recipe.result_contract, answer, self._observer):
            self._repairs += 1
            self._services.guard.wind_up()
        return complaint
