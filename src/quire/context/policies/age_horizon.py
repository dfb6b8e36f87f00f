"""`age-horizon`: everything older than the protected turns leaves, with no target."""

from quire.context.policies.base import EvictionChoice, EvictionInput, priced


def select(now: EvictionInput) -> EvictionChoice:
    items = [
        priced(unit, "age_horizon" if unit.call else "thinking_turn_closed")
        for unit in reversed(now.units)
        if now.is_past_horizon(unit) and now.is_evictable(unit)
    ]
    return EvictionChoice(items, saturated=True)
