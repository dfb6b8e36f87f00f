"""A session's cost ceiling, and the count of what some of its requests have used."""

from quire.agent.journal import Journal
from quire.core.errors import CostCeilingError
from quire.core.messages import Usage
from quire.ledger.entries import RequestDiscarded


def check_ceiling(spent: Usage, ceiling_usd: float) -> None:
    """Raise `CostCeilingError` if no more may be spent. A ceiling of 0 is none."""
    if spent.cost_usd and 0 < ceiling_usd <= spent.cost_usd:
        basis = " (estimated, as the server did not report all usage)" * spent.estimated
        raise CostCeilingError(
            f"the session has cost ${spent.cost_usd:.2f}{basis}, and its ceiling is "
            f"${ceiling_usd:g}. Raise budget.sessionCeilingUsd to go on"
        )


class SessionBudget:
    """The `RequestBudget` of a turn, or of the `background` model's. A ceiling of 0 is none."""

    def __init__(self, journal: Journal, ceiling_usd: float, *, background: bool = False) -> None:
        self.usage = Usage()
        self.requests = 0
        self.cancelled: Usage | None = None
        """The usage of the turn's cancelled request, which the turn records as it closes."""
        self._journal = journal
        self._ceiling_usd = ceiling_usd
        self._background = background

    def check(self) -> None:
        check_ceiling(self._journal.spent, self._ceiling_usd)

    def count(self, usage: Usage | None) -> None:
        """Count a request whose usage goes into the ledger with its reply."""
        self.requests += 1
        self.usage += usage or Usage()

    def discard(self, usage: Usage | None, *, was_cancelled: bool = False) -> None:
        self.count(usage)
        if was_cancelled and not self._background:
            self.cancelled = usage
        elif usage:
            self._journal.record(RequestDiscarded(usage, self._background))
