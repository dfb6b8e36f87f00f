"""`structural-v1`: beyond the protected turns, redundant units leave, then the newest others."""

from typing import get_args

from quire.context.path_index import PathIndex
from quire.context.policies.base import EvictionChoice, EvictionInput, priced, until
from quire.context.units import Unit
from quire.ledger.entries import EvictedItem, Reason


def select(now: EvictionInput) -> EvictionChoice:
    index = PathIndex(now.units, deep=False)
    redundant: list[EvictedItem] = []
    others: list[Unit] = []
    for unit in reversed(now.units):
        if _is_protected(unit, now, index):
            continue
        if unit.call is None:
            redundant.append(priced(unit, "thinking_turn_closed"))
        elif found := index.first_reason(unit):
            redundant.append(priced(unit, *found))
        else:
            others.append(unit)
    redundant.sort(key=lambda item: get_args(Reason).index(item.reason))
    excess = now.tokens - sum(max(0, i.tokens_freed) for i in redundant) - now.limits.target
    by_age = until(excess, (priced(unit, "age_horizon") for unit in others))
    return EvictionChoice([*redundant, *by_age.items], by_age.saturated)


def _is_protected(unit: Unit, now: EvictionInput, index: PathIndex) -> bool:
    """The horizon spans at least the turn in flight, so it guards that turn's writes too."""
    if not (now.is_evictable(unit) and now.is_past_horizon(unit)):
        return True
    if unit.outcome == "error":
        is_indexed = unit.tool_access.paths or (unit.call and unit.call.name == "bash")
        return not (is_indexed and index.resolved_by(unit))
    return unit.outcome in ("blocked", "interrupted")
