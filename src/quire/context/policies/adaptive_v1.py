"""`adaptive-v1`: evict by need, fold old steps into timelines, and spare the prefix cache.

A change makes the server recompute all that follows it. So an event is a starting point and a level
of need: from that point on, whatever is needed less leaves. The policy takes the event whose room
costs least, in what it loses and what it makes the server recompute. Recomputing has a price and
no cap, so that more of it goes to the events that would otherwise lose most.
"""

from collections.abc import Iterable, Iterator, Sequence

from quire.context.eviction import EvictionChoice, EvictionInput, eviction_item
from quire.context.need import rate_need
from quire.context.path_index import PathIndex
from quire.context.timeline import (
    NOTE_TOKENS,
    Run,
    excerpt_of,
    make_timelines,
    rows_of,
    rows_tokens,
)
from quire.context.tokens import text_tokens
from quire.context.units import Unit, group_steps, short_marker
from quire.core.records import Record
from quire.ledger.entries import EvictedItem

RECENT_STEPS = 2
FAILURE_STEPS = 6

# Shares of the window.
RECENT_SHARE = 0.08
MIN_ROOM = 0.05
"""An event must bring the size this far below the trigger."""
OLD_STEPS_SHARE = 0.1
"""Once what is left of old steps would take this much, they fold."""
TIMELINE_SHARE = 0.08
"""Rows that would pass this are cut to half of it, by an event that reaches the oldest of them."""
MAX_TIMELINE_SHARE = 0.16
"""Past this, an event must reach them, though the whole history is then recomputed."""

ALLOWANCE = 0.2
"""The usual number of tokens to recompute for each one that the session adds."""
RECOMPUTE_PRICE = 20
"""The cost of recomputing a token, in the units of need, if an event just uses the allowance."""
PRICE_POWER = 1.5
"""The price follows this power of the part of the allowance that an event uses."""

CARRIED_SHARE = 0.25
"""The most of what a summary cuts that is carried across it."""
LEAST_CARRIED = 30
"""The least need for which a read is carried. It must also be above the average in view."""
SUMMARY_TAIL = 0.25
"""The files in use are carried across a summary, so fewer of the newest steps need be."""
MARKER = short_marker

_LEVELS = (*(4 * 1.25**n for n in range(22)), 1e6)


class _Change(Record, frozen=True):
    """What becomes of one step: it folds, or some of its items leave, or neither."""

    freed: int = 0
    lost: float = 0
    items: Sequence[EvictedItem] = ()
    folds: bool = False
    excerpt: str = ""


class _Step:
    """A reply with its results, or another message, and the ways in which it can shrink."""

    def __init__(
        self, units: list[Unit], items: dict[Unit, EvictedItem], need: dict[Unit, float]
    ) -> None:
        first = units[0]
        self.units = units
        self.is_timeline = first.timeline is not None
        self.tokens = sum(unit.tokens for unit in units)
        self.may_fold = self.is_timeline
        self.rows = rows_tokens(rows_of(units)) if first.is_reply or first.timeline else 0
        self.remainder = self.tokens - sum(items[u].tokens_freed for u in units if u in items)
        self.reply_tokens = first.tokens - (items[first].tokens_freed if first in items else 0)
        self._items = [(need[u] if u.call else 0, items[u]) for u in units if u in items]
        worths = [need.get(unit, 0) * unit.tokens for unit in units]
        self._worth = sum(worths)
        self._results_worth = sum(worths[1:])
        self._excerpt = excerpt_of(units)
        self._excerpt_tokens = text_tokens(self._excerpt)

    def at(self, level: float, rows_kept: float) -> _Change:
        """Return the best change if room is worth `level` a token and this part of rows stays."""
        taken = [(need, item) for need, item in self._items if need < level]
        freed = sum(item.tokens_freed for _, item in taken)
        lost = sum(need * item.tokens_freed for need, item in taken)
        changes = [] if self.is_timeline else [_Change(freed, lost, [item for _, item in taken])]
        freed = self.tokens - int(self.rows * rows_kept)
        if self.may_fold:
            changes.append(_Change(freed, self._worth, folds=True))
        if self.may_fold and self._excerpt:
            freed -= self._excerpt_tokens
            changes.append(_Change(freed, self._results_worth, (), True, self._excerpt))
        return max(changes, key=lambda change: level * change.freed - change.lost)


class _Event(Record, frozen=True):
    """A possible event, which starts at the step with this index."""

    start: int
    level: float
    rows_kept: float
    freed: int
    lost: float
    recomputed: int


def select(state: EvictionInput) -> EvictionChoice:
    """Choose the best event that makes room. If there is none, a summary must."""
    index = PathIndex(state.units, deep=True)
    need = rate_need(state, index)
    steps = _steps(state, index, need)
    window = state.limits.window
    rows = sum(step.rows for step in steps if step.may_fold)
    row_room = int(TIMELINE_SHARE * window / 2)
    oldest = next((at for at, step in enumerate(steps) if step.is_timeline), len(steps))
    rows_kept = row_room / rows if rows > TIMELINE_SHARE * window else 1
    events = list(_events(steps, state, range(oldest + 1), rows_kept))
    if rows <= MAX_TIMELINE_SHARE * window:
        events += _events(steps, state, range(oldest + 1, len(steps)), 1)
    wanted = state.tokens - state.limits.trigger + MIN_ROOM * window
    events = [event for event in events if event.freed >= wanted]
    if not events:
        return EvictionChoice()
    best = _best_event(events, state)
    changes = [(step, step.at(best.level, best.rows_kept)) for step in steps[best.start :]]
    unchanged = [((unit.ref,), unit.message.text) for unit in state.units if unit.timeline]
    timelines = make_timelines(list(_runs(changes)), row_room if best.rows_kept < 1 else None)
    return EvictionChoice(
        [item for _, change in changes for item in change.items],
        saturated=best.freed == max(event.freed for event in events),
        timelines=[each for each in timelines if (each.refs, each.text) not in unchanged],
    )


def carry(state: EvictionInput, cut: Sequence[Unit]) -> list[Unit]:
    """Choose the reads that stay in view across a summary."""
    need = rate_need(state, PathIndex(state.units, deep=True))
    worth = sum(max(0, each) * unit.tokens for unit, each in need.items())
    least = max(LEAST_CARRIED, worth / max(1, sum(unit.tokens for unit in need)))
    room = CARRIED_SHARE * sum(unit.tokens for unit in cut)
    reads = (u for u in cut if u in need and any(view.lines for view in u.access.views))
    kept = []
    for unit in sorted(reads, key=lambda unit: -need[unit]):
        if need[unit] >= least and unit.tokens_with_call <= room:
            kept.append(unit)
            room -= unit.tokens_with_call
    return kept


def _steps(state: EvictionInput, index: PathIndex, need: dict[Unit, float]) -> list[_Step]:
    protected = _protected_units(state, index)
    evictable = (unit for unit in state.units if state.is_evictable(unit) and unit not in protected)
    # Some providers reject a step of the turn in flight without its reasoning.
    items = {u: _eviction_item(u, index) for u in evictable if u.call or u.turn < state.turn}
    items = {unit: item for unit, item in items.items() if item.tokens_freed > 0}
    steps = [_Step(units, items, need) for units in group_steps(state.units)]
    old = [s for s in steps if s.units[0].is_reply and protected.isdisjoint(s.units)]
    bulk = max(1, state.limits.settings.min_evictable_tokens)
    left = sum(min(step.remainder, bulk) for step in old)
    left += sum(step.rows for step in steps if step.is_timeline)
    for step in old:
        step.may_fold = left >= OLD_STEPS_SHARE * state.limits.window or step.reply_tokens >= bulk
    return steps


def _runs(changes: Iterable[tuple[_Step, _Change]]) -> Iterator[Run]:
    """Join the adjacent steps that fold. An excerpt ends its run."""
    units: list[Unit] = []
    for step, change in changes:
        units += step.units if change.folds else ()
        if units and (change.excerpt or not change.folds):
            yield Run(units, change.excerpt)
            units = []
    if units:
        yield Run(units)


def _protected_units(state: EvictionInput, index: PathIndex) -> set[Unit]:
    protected = set()
    room = RECENT_SHARE * state.limits.window
    for unit in reversed(state.units):
        room -= unit.tokens
        age = state.step - unit.step
        if age == 0 or (age < RECENT_STEPS and room > 0):
            protected.add(unit)
    # One long turn leaves many failures unresolved. The last is the one being worked on.
    for failure in [unit for unit in index.results if unit.outcome == "error"][-1:]:
        if state.step - failure.step <= FAILURE_STEPS and not index.resolved_by(failure):
            protected.add(failure)
    protected.update(_instructions(index.results))
    return protected


def _instructions(results: Sequence[Unit]) -> Iterator[Unit]:
    """Yield the results that still direct the work: the user's answers, the plan and the skill."""
    latest: dict[str, Unit] = {}
    for unit in results:
        match unit.call and (unit.call.name, unit.call.arguments.get("scope"), unit.outcome):
            case "ask_user", _, "ok":
                yield unit
            case ("tasks" as name, _, "ok") | ("context", "skills" as name, "ok"):
                latest[name] = unit
    yield from latest.values()


def _eviction_item(unit: Unit, index: PathIndex) -> EvictedItem:
    if unit.call is None:
        return eviction_item(unit, "thinking_turn_closed")
    reason, by = index.first_reason(unit) or ("age_horizon", None)
    return eviction_item(unit, reason, by, MARKER)


def _events(
    steps: Sequence[_Step], state: EvictionInput, starts: range, rows_kept: float
) -> Iterator[_Event]:
    """Yield, for each level, the event at each of `starts` whose step it would change."""
    for level in _LEVELS if starts else ():
        freed = behind = 0
        lost = 0.0
        has_note = False
        for at, step in reversed(list(enumerate(steps))):
            change = step.at(level, rows_kept)
            needs_note = change.excerpt or (change.folds and not has_note)
            has_note = change.folds
            freed += change.freed - (NOTE_TOKENS if needs_note else 0)
            lost += change.lost
            behind += step.tokens if step.units[0].step < state.step else 0  # the rest is new
            if at in starts and (change.folds or change.items):
                yield _Event(at, level, rows_kept, freed, lost, behind - freed)


def _best_event(events: Sequence[_Event], state: EvictionInput) -> _Event:
    """Take the event that costs least for each token that it frees.

    One that reaches the target comes before any that does not.
    """
    saved = max(0, ALLOWANCE * state.added - state.recomputed)

    def cost(event: _Event) -> float:
        recomputed = max(0, event.recomputed)
        allowed = saved + ALLOWANCE * event.freed  # the room counts as filled already
        price: float = RECOMPUTE_PRICE * (recomputed / allowed) ** PRICE_POWER
        return (event.lost + price * recomputed) / event.freed

    excess = state.tokens - state.limits.target
    return min([event for event in events if event.freed >= excess] or events, key=cost)
