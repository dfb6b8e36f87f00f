"""Policies to compare against. They are not offered to a live session."""

import random
from collections.abc import Callable

from quire.context.eviction import (
    EvictionChoice,
    EvictionInput,
    EvictionPolicy,
    eviction_item,
    take_until_freed,
)
from quire.context.policies import NONE, load_policy
from quire.context.units import Unit
from quire.evals.replay.hindsight import FutureUses
from quire.settings.schema import DEFAULT_POLICY, POLICY_NAMES

NAMES = ("none", "random", *sorted(POLICY_NAMES, key=lambda name: name == DEFAULT_POLICY), "oracle")


def policy_named(name: str, hindsight: FutureUses, seed: int) -> EvictionPolicy:
    chance = random.Random(seed)

    def furthest_use_first(unit: Unit, now: EvictionInput) -> float:
        return -(hindsight.next_use(unit.ref, now.step) or float("inf"))

    controls = {
        "none": NONE,
        "random": EvictionPolicy(name, _in_order(lambda *_: chance.random())),
        "oracle": EvictionPolicy(name, _in_order(furthest_use_first)),
    }
    return controls.get(name) or load_policy(name)


def _in_order(
    key: Callable[[Unit, EvictionInput], float],
) -> Callable[[EvictionInput], EvictionChoice]:
    """Evict results from before the newest step, in this order, down to the target."""

    def select(now: EvictionInput) -> EvictionChoice:
        free = [u for u in now.units if u.call and u.step < now.step and now.is_evictable(u)]
        ordered = sorted(free, key=lambda unit: key(unit, now))
        return take_until_freed(
            now.tokens - now.limits.target, (eviction_item(u, "age_horizon") for u in ordered)
        )

    return select
