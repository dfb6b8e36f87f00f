"""`age-horizon`: everything older than the protected turns leaves, with no target."""

from quire.context.eviction import EvictionChoice, EvictionInput, eviction_item


def select(state: EvictionInput) -> EvictionChoice:
    items = [
        eviction_item(unit, "age_horizon" if unit.call else "thinking_turn_closed")
        for unit in reversed(state.units)
        if state.is_past_horizon(unit) and state.is_evictable(unit)
    ]
    return EvictionChoice(items, saturated=True)
