"""The input and output of an eviction policy, and the helpers that policies share."""

from collections.abc import Callable, Iterable, Sequence

from quire.context.tokens import PER_MESSAGE, WindowLimits, message_tokens, text_tokens
from quire.context.units import Unit, marker_for, without_thinking
from quire.core.messages import AssistantMessage
from quire.core.records import Record
from quire.ledger.entries import EvictedItem, EvictionReason


class EvictionInput(Record, frozen=True):
    """The state of the working set that a policy chooses from. Sizes are in estimated tokens."""

    units: Sequence[Unit]
    tokens: int
    turn: int
    step: int
    limits: WindowLimits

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
    """The items that a policy evicts. It is `saturated` if it took all that it could."""

    items: Sequence[EvictedItem] = ()
    saturated: bool = False


class EvictionPolicy(Record, frozen=True):
    """A named rule for choosing what leaves the working set.

    `carry` picks, from the units that a summary will cut, the results that should stay. `recent` is
    the part of the usual allowance for the newest steps that a summary keeps.
    """

    id: str
    select: Callable[[EvictionInput], EvictionChoice]
    carry: Callable[[EvictionInput, Sequence[Unit]], list[Unit]] | None = None
    recent: float = 1.0


def eviction_item(unit: Unit, reason: EvictionReason, by: Unit | None = None) -> EvictedItem:
    """Render a unit's marker and measure what its eviction would free."""
    if isinstance(unit.message, AssistantMessage):
        freed = unit.tokens - message_tokens(without_thinking(unit.message))
        return EvictedItem(unit.ref, reason, freed, "")
    by_ref = by.ref if by else None
    marker = marker_for(unit, reason, by_ref)
    freed = unit.tokens - PER_MESSAGE - text_tokens(marker)
    return EvictedItem(unit.ref, reason, freed, marker, by_ref)


def take_until_freed(excess: int, items: Iterable[EvictedItem]) -> EvictionChoice:
    """Take items, in order, until they have freed `excess` tokens."""
    taken: list[EvictedItem] = []
    for item in items:
        if excess <= 0:
            return EvictionChoice(taken)
        taken.append(item)
        excess -= max(0, item.tokens_freed)
    return EvictionChoice(taken, saturated=True)
