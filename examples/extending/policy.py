"""An eviction policy under which the largest results leave first."""

from quire.context.eviction import EvictionChoice, EvictionInput, eviction_item, take_until_freed


def select(state: EvictionInput) -> EvictionChoice:
    results = [u for u in state.units if u.call and u.step < state.step and state.is_evictable(u)]
    results.sort(key=lambda unit: unit.tokens, reverse=True)
    items = (eviction_item(unit, "age_horizon") for unit in results)
    return take_until_freed(state.tokens - state.limits.target, items)
