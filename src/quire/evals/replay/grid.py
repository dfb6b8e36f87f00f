"""Every trace under every budget and policy, summed into one row for each pair."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

from quire.context.limits import WindowLimits
from quire.core.records import Record
from quire.evals.replay.controls import policy_named
from quire.evals.replay.hindsight import FutureUses
from quire.evals.replay.simulate import Simulation
from quire.ledger.trace import Trajectory
from quire.settings.schema import Settings


class ReplayRow(Record, frozen=True):
    """A share is None when there was nothing to take it of."""

    budget: int
    policy: str
    traces: int
    requests: int
    summaries: int
    prefill_ratio: float | None
    edits: int
    grounded_edits: float | None
    retention: float | None
    eviction_precision: float | None
    events: int
    saturated_events: float | None
    requests_over_budget: int


def replay(
    traces: Iterable[Trajectory],
    budgets: Sequence[int],
    policies: Sequence[str],
    settings: Settings,
    seed: int,
) -> list[ReplayRow]:
    """Take the traces one at a time, so that only one is ever in memory."""
    totals = {cell: Counter[str]() for cell in product(budgets, policies)}
    for trace in traces:
        hindsight = FutureUses(trace)
        for (budget, name), total in totals.items():
            limits = WindowLimits(
                budget, settings.compaction.threshold, settings.context.working_set
            )
            policy = policy_named(name, hindsight, seed)
            total.update(Simulation(trace, hindsight, limits, policy).run(), traces=1)
    return [_row(budget, name, total) for (budget, name), total in totals.items()]


def _row(budget: int, policy: str, total: Counter[str]) -> ReplayRow:
    def share(part: str, whole: str) -> float | None:
        return round(total[part] / total[whole], 4) if total[whole] else None

    return ReplayRow(
        budget=budget,
        policy=policy,
        traces=total["traces"],
        requests=total["requests"],
        summaries=total["summaries"],
        prefill_ratio=share("prefilled", "produced"),
        edits=total["edits"],
        grounded_edits=share("grounded", "edits"),
        retention=share("retained", "references"),
        eviction_precision=share("unused", "evicted"),
        events=total["events"],
        saturated_events=share("saturated", "events"),
        requests_over_budget=total["over_budget"],
    )
