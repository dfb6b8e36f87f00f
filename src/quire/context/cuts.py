"""Where a summary cuts the conversation, and what is carried across the cut."""

from collections.abc import Sequence

from quire.context.policies.base import EvictionInput, EvictionPolicy
from quire.context.units import Unit
from quire.core.messages import UserMessage
from quire.core.records import Record
from quire.ledger.entries import SummaryTrigger

SUMMARY_TOKENS = 1_500
"""What a summary is expected to take, in windows large enough for it."""

_WORDS_SHARE = 0.2
_LEAST_GAIN = 0.05


class SummaryCut(Record, frozen=True):
    """`before` leaves, except for what is `carried`. If `required`, nothing else would fit."""

    before: Sequence[Unit]
    carried: Sequence[Unit]
    tail: Sequence[Unit]
    trigger: SummaryTrigger
    required: bool

    @property
    def lost_words(self) -> list[Unit]:
        """The user's messages that do not fit."""
        return [unit for unit in self.before if unit.from_user and unit not in self.carried]

    @property
    def freed(self) -> int:
        return _size(self.before) - sum(unit.with_call for unit in self.carried)


def plan_cut(
    now: EvictionInput, policy: EvictionPolicy, trigger: SummaryTrigger, *, required: bool
) -> SummaryCut | None:
    """Return the cut, or None if a summary would free too little to be worth its request."""
    limits = now.limits
    summary = min(SUMMARY_TOKENS, limits.reserve)
    start = _tail_start(now.units, 0 if required else int(policy.recent * limits.recent))
    for at in (start, len(now.units)) if required else (start,):
        before, tail = now.units[:at], now.units[at:]
        rest = now.tokens - _size(before) + summary
        carried = _users_words(before, now, limits.target - rest)
        cut = SummaryCut(before, carried, tail, trigger, required)
        if now.tokens - cut.freed + summary <= limits.ceiling:
            break
    room = limits.target - (now.tokens - cut.freed + summary)
    for unit in policy.carry(now, before) if policy.carry else ():
        if unit.with_call <= room:
            carried.append(unit)
            room -= unit.with_call
    least = summary + _LEAST_GAIN * limits.window if trigger == "auto" and not required else 0
    is_news = any(
        u not in carried and (u.from_user or not isinstance(u.message, UserMessage)) for u in before
    )
    return cut if cut.freed > least and is_news else None


def latest_task(units: Sequence[Unit]) -> Unit | None:
    """Return the prompt that began the turn. It is never cut."""
    prompts = (
        u
        for u in reversed(units)
        if isinstance(u.message, UserMessage) and u.message.origin == "user"
    )
    return next(prompts, None)


def _tail_start(units: Sequence[Unit], room: int) -> int:
    """The tail is whole steps: the newest, however large, and those before it that fit."""
    start = None
    for at in reversed(range(len(units))):
        room -= units[at].tokens
        if start is not None and room < 0:
            break
        is_note = isinstance(units[at].message, UserMessage) and not units[at].from_user
        if units[at].call is None and not is_note:
            start = at
    return start or 0


def _users_words(before: Sequence[Unit], now: EvictionInput, room: int) -> list[Unit]:
    """Choose the user's messages that stay: the latest task always, the rest while they fit.

    The first comes before the others, and those newest first. A long one, which is likely to
    be a specification, may use all of `room`. The short ones share a part of the window.
    """
    words = [unit for unit in before if unit.from_user]
    task = latest_task(now.units)
    kept = [unit for unit in words if unit is task]
    share = for_short = _WORDS_SHARE * now.limits.window
    for unit in (*words[:1], *reversed(words[1:])):
        is_long = unit.tokens > share
        if unit not in kept and unit.tokens <= (room - _size(kept) if is_long else for_short):
            kept.append(unit)
            for_short -= 0 if is_long else unit.tokens
    return kept


def _size(units: Sequence[Unit]) -> int:
    return sum(unit.tokens for unit in units)
