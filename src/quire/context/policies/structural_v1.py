"""`structural-v1`: beyond the protected turns, redundant units leave, then the newest others."""

from typing import get_args

from quire.context.eviction import (
    EvictionChoice,
    EvictionInput,
    eviction_item,
    take_until_freed,
)
from quire.context.path_index import PathIndex
from quire.context.units import Unit
from quire.ledger.entries import EvictedItem, EvictionReason


def select(state: EvictionInput) -> EvictionChoice:
    index = PathIndex(state.units, deep=False)
    redundant: list[EvictedItem] = []
    others: list[Unit] = []
    for unit in reversed(state.units):
        if _is_protected(unit, state, index):
            continue
        if unit.call is None:
            redundant.append(eviction_item(unit, "thinking_turn_closed"))
        elif found := index.first_reason(unit):
            redundant.append(eviction_item(unit, *found))
        else:
            others.append(unit)
    redundant.sort(key=lambda item: get_args(EvictionReason).index(item.reason))
    excess = state.tokens - sum(max(0, i.tokens_freed) for i in redundant) - state.limits.target
    by_age = take_until_freed(excess, (eviction_item(unit, "age_horizon") for unit in others))
    return EvictionChoice([*redundant, *by_age.items], by_age.saturated)


def _is_protected(unit: Unit, state: EvictionInput, index: PathIndex) -> bool:
    """Tell whether a unit must stay. The horizon always covers the current turn and its writes."""
    if not (state.is_evictable(unit) and state.is_past_horizon(unit)):
        return True
    if unit.outcome == "error":
        is_indexed = unit.tool_access.paths or (unit.call and unit.call.name == "bash")
        return not (is_indexed and index.resolved_by(unit))
    return unit.outcome in ("blocked", "interrupted")
