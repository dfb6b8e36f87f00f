"""`adaptive-v1`: evict inside a turn, keep the files in use, and spare the prefix cache.

Evicting a unit makes the server recompute all that follows it. So an event takes everything it may
from some point on, and is priced at the tokens recomputed for each token freed. The policy keeps as
much as it can afford to. When no event is worth its price, it leaves it to a summary.
"""

import math
from collections.abc import Iterable, Sequence

from quire.context.eviction import EvictionChoice, EvictionInput, eviction_item
from quire.context.path_index import PathIndex
from quire.context.units import Unit
from quire.core.records import Record
from quire.ledger.entries import EvictedItem

RECENT_STEPS = 2
FAILURE_STEPS = 6

# A read gives a file a heat of 1 and an edit a little more, so one just edited is always hot.
EDIT_HEAT = 1.25
HOT = 1.25
CARRIED = 1.0
WARM = 0.25
HALF_LIFE = 6 / 32_000
"""The steps over which heat halves, for each token of the window: 6 steps at 32k."""

# Shares of the window.
RECENT_SHARE = 0.08
HOT_FILES_SHARE = 0.2
MIN_ROOM = 0.05
"""An event must bring the size this far below the trigger."""
GOOD_ROOM = 0.15
"""The same, for an event that keeps all that is warm."""

# Tokens recomputed for each token freed.
FAIR_PRICE = 0.5
HIGHEST_PRICE = 2.5
MARGINAL_PRICE = 10.0
"""An event reaches further back only while each token that this frees costs less."""

SUMMARY_TAIL = 0.25
"""The files in use are carried across a summary, so fewer of the newest steps need be."""


class _Candidate(Record, frozen=True):
    """A possible eviction, with the tokens that it frees and those that the server recomputes."""

    items: list[EvictedItem]
    freed: int
    recomputed: int


def select(state: EvictionInput) -> EvictionChoice:
    """Choose the best eviction that is worth its price, keeping warm files if that is possible."""
    index = PathIndex(state.units, deep=True)
    protected = _protected_units(state, index)
    evictable = [unit for unit in state.units if state.is_evictable(unit) and unit not in protected]
    items = {unit: _eviction_item(unit, index) for unit in evictable}
    window = state.limits.window
    excess = state.tokens - state.limits.trigger
    heat = _heat(evictable, state, index)
    hot = _hottest(heat, HOT, HOT_FILES_SHARE * window)
    warm = _hottest(heat, WARM, window)
    for kept, room, price in (
        (warm, GOOD_ROOM, FAIR_PRICE),
        (hot, MIN_ROOM, HIGHEST_PRICE),
        ([], MIN_ROOM, HIGHEST_PRICE),
    ):
        candidates = _candidates(
            state, {unit: item for unit, item in items.items() if unit not in kept}
        )
        if worthwhile := [
            e
            for e in candidates
            if excess + room * window <= e.freed and e.recomputed <= price * e.freed
        ]:
            best = max(worthwhile, key=lambda e: MARGINAL_PRICE * e.freed - e.recomputed)
            return EvictionChoice(best.items, saturated=len(best.items) == len(items))
    return EvictionChoice()


def carry(state: EvictionInput, cut: Sequence[Unit]) -> list[Unit]:
    """Choose the reads of hot files that stay in view across a summary."""
    heat = _heat(cut, state, PathIndex(state.units, deep=True))
    return _hottest(heat, CARRIED, HOT_FILES_SHARE * state.limits.window)


def _protected_units(state: EvictionInput, index: PathIndex) -> set[Unit]:
    protected = set()
    room = RECENT_SHARE * state.limits.window
    for unit in reversed(state.units):
        room -= unit.tokens
        age = state.step - unit.step
        is_recent = age == 0 or (age < RECENT_STEPS and room > 0)
        # Some providers reject the turn in flight without its reasoning.
        is_open_thought = unit.call is None and unit.turn == state.turn
        if is_recent or is_open_thought or unit.outcome in ("blocked", "interrupted"):
            protected.add(unit)
    # One long turn leaves many failures unresolved. The last is the one being worked on.
    for failure in [unit for unit in index.results if unit.outcome == "error"][-1:]:
        if state.step - failure.step <= FAILURE_STEPS and not index.resolved_by(failure):
            protected.add(failure)
    return protected


def _heat(units: Iterable[Unit], state: EvictionInput, index: PathIndex) -> dict[Unit, float]:
    """Rate each read of a file that nothing else in view has replaced.

    An edit makes a read stale, but most of it still holds, and more edits tend to follow.
    """

    def cooled(step: int) -> float:
        return math.pow(0.5, (state.step - step) / (HALF_LIFE * state.limits.window))

    edited = {path: cooled(unit.step) for unit in index.results for path in unit.access.writes}
    heat = {}
    for unit in units:
        paths = [view.path for view in unit.access.views if view.lines]
        if paths and unit.outcome == "ok" and not unit.evicted:
            newer = index.superseded_by(unit)
            if newer is None or newer.evicted:
                heat[unit] = cooled(unit.step) + EDIT_HEAT * max(edited.get(p, 0) for p in paths)
    return heat


def _hottest(heat: dict[Unit, float], min_heat: float, room: float) -> list[Unit]:
    """Take the reads with the most heat for their size, as many as fit."""
    kept = []
    for unit in sorted(heat, key=lambda unit: -heat[unit] / unit.tokens):
        if heat[unit] >= min_heat and unit.tokens_with_call <= room:
            kept.append(unit)
            room -= unit.tokens_with_call
    return kept


def _eviction_item(unit: Unit, index: PathIndex) -> EvictedItem:
    if unit.call is None:
        return eviction_item(unit, "thinking_turn_closed")
    return eviction_item(unit, *index.first_reason(unit) or ("age_horizon", None))


def _candidates(state: EvictionInput, items: dict[Unit, EvictedItem]) -> list[_Candidate]:
    """Return the eviction that starts at each evictable unit, from the newest back."""
    candidates: list[_Candidate] = []
    taken: list[EvictedItem] = []
    freed = behind = 0
    for unit in reversed(state.units):
        behind += unit.tokens
        if (item := items.get(unit)) and item.tokens_freed > 0:
            taken.append(item)
            freed += item.tokens_freed
            candidates.append(_Candidate(list(taken), freed, behind - freed))
    return candidates
