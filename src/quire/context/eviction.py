"""The input and output of an eviction policy, and the helpers that policies share."""

from collections.abc import Callable, Iterable, Sequence

from quire.context.tokens import PER_MESSAGE, WindowLimits, message_tokens, text_tokens
from quire.context.units import Unit, full_marker, without_thinking
from quire.core.messages import AssistantMessage
from quire.core.records import Record
from quire.ledger.entries import EvictedItem, EvictionReason, Timeline

Marker = Callable[[Unit, str, str | None], str]
"""Writes a result's marker, given the reason and the ref of what made it redundant."""


class EvictionInput(Record, frozen=True):
    """The state of the working set that a policy chooses from. Sizes are in estimated tokens."""

    units: Sequence[Unit]
    tokens: int
    turn: int
    step: int
    limits: WindowLimits
    added: int = 0
    """All that has ever entered the working set."""
    recomputed: int = 0
    """What evictions and summaries have made the server compute a second time."""

    def is_past_horizon(self, unit: Unit) -> bool:
        """Tell whether a unit came before the protected user turns."""
        return 0 < unit.turn <= self.turn - self.limits.settings.protect_last_turns

    def is_evictable(self, unit: Unit) -> bool:
        """Tell whether a unit has reasoning, or is a whole result large enough for a marker."""
        if unit.evicted or not unit.ref:
            return False
        if unit.call is None:
            return unit.has_thinking
        return unit.tokens - PER_MESSAGE >= self.limits.settings.min_evictable_tokens


class EvictionChoice(Record, frozen=True):
    """What a policy evicts and folds. It is `saturated` if it took all that it could."""

    items: Sequence[EvictedItem] = ()
    saturated: bool = False
    timelines: Sequence[Timeline] = ()


class EvictionPolicy(Record, frozen=True):
    """A named rule for choosing what leaves the working set.

    `carry` picks, from the units that a summary will cut, the results that should stay. `recent` is
    the part of the usual allowance for the newest steps that a summary keeps. `marker` is the form
    that the last resort uses under this policy.
    """

    id: str
    select: Callable[[EvictionInput], EvictionChoice]
    carry: Callable[[EvictionInput, Sequence[Unit]], list[Unit]] | None = None
    recent: float = 1.0
    marker: Marker = full_marker


def eviction_item(
    unit: Unit, reason: EvictionReason, by: Unit | None = None, marker: Marker = full_marker
) -> EvictedItem:
    """Render a unit's marker and measure what its eviction would free."""
    if isinstance(unit.message, AssistantMessage):
        freed = unit.tokens - message_tokens(without_thinking(unit.message))
        return EvictedItem(unit.ref, reason, freed, "")
    by_ref = by.ref if by else None
    text = marker(unit, reason, by_ref)
    return EvictedItem(
        unit.ref, reason, unit.tokens - PER_MESSAGE - text_tokens(text), text, by_ref
    )


def take_until_freed(excess: int, items: Iterable[EvictedItem]) -> EvictionChoice:
    """Take items, in order, until they have freed `excess` tokens."""
    taken: list[EvictedItem] = []
    for item in items:
        if excess <= 0:
            return EvictionChoice(taken)
        taken.append(item)
        excess -= max(0, item.tokens_freed)
    return EvictionChoice(taken, saturated=True)
