"""The results of one step, which share its output budget by need."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from quire.agent.truncation import OutputBudget
from quire.core.records import Record
from quire.core.tool import ToolResult


class PendingResult(Record, frozen=True):
    """The result of a call that has ended, before it is recorded.

    `need` is how many bytes of it count against the budget. `shortened` gives it in fewer.
    """

    result: ToolResult
    need: int
    shortened: Callable[[int], ToolResult]
    record: Callable[[ToolResult], None]


class StepResults:
    """Records each result as soon as it is sure to fit, and the rest when the step ends."""

    def __init__(self, budget: OutputBudget, calls: int) -> None:
        self.call_limit = budget.call
        self.recorded: list[ToolResult] = []
        self._total = budget.step
        self._calls = calls
        self._needs: list[int] = []
        self._waiting: list[PendingResult] = []

    def add(self, finished: PendingResult) -> None:
        self._needs.append(finished.need)
        self._waiting = [_outdated_by(finished.result, each) for each in self._waiting]
        self._waiting.append(finished)
        unknown = [self.call_limit] * (self._calls - len(self._needs))
        share = fair_share(self._total, [*self._needs, *unknown])
        fitting = [each for each in self._waiting if each.need <= share]
        self._waiting = [each for each in self._waiting if each.need > share]
        for each in fitting:
            self._record(each, each.result)

    def close(self) -> None:
        """Cut the results that are left to their share, and record them."""
        share = fair_share(self._total, self._needs)
        while self._waiting:
            each = self._waiting.pop(0)
            result = each.result if each.need <= share else each.shortened(share)
            self._record(each, replace(result, hashes=each.result.hashes))

    def _record(self, finished: PendingResult, result: ToolResult) -> None:
        finished.record(result)
        self.recorded.append(result)


def fair_share(total: int, needs: Sequence[int]) -> int:
    """Return the most that one may take, when what the small ones leave goes to the others."""
    for served, need in enumerate(sorted(needs)):
        share = total // (len(needs) - served)
        if need > share:
            return share
        total -= need
    return max(needs, default=0)


def _outdated_by(newer: ToolResult, older: PendingResult) -> PendingResult:
    """Keep a result that is recorded late from bringing back an old version of a file."""
    hashes = {
        path: digest
        for path, digest in older.result.hashes.items()
        if newer.hashes.get(path, digest) == digest
    }
    return replace(older, result=replace(older.result, hashes=hashes))
