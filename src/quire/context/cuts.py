"""Summary cuts: where to cut, what to carry across, and the checkpoint left in their place."""

from collections.abc import Sequence

from quire.context.eviction import EvictionInput, EvictionPolicy
from quire.context.units import Unit
from quire.core.messages import UserMessage
from quire.core.records import Record
from quire.ledger.entries import SummaryTrigger

SUMMARY_TOKENS = 1_500
"""What a summary is expected to take, in windows large enough for it."""

_USER_MESSAGES_SHARE = 0.2
_MIN_GAIN = 0.05


class SummaryCut(Record, frozen=True):
    """A planned summary, which replaces the units `before` it except those `carried`.

    It is `required` if the request cannot fit in any other way.
    """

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
        return _total_tokens(self.before) - sum(unit.tokens_with_call for unit in self.carried)


def plan_cut(
    state: EvictionInput, policy: EvictionPolicy, trigger: SummaryTrigger, *, required: bool
) -> SummaryCut | None:
    """Return the cut, or None if a summary would free too little to be worth its request."""
    limits = state.limits
    summary = min(SUMMARY_TOKENS, limits.reserve)
    start = _tail_start(state.units, 0 if required else int(policy.recent * limits.recent))
    for at in (start, len(state.units)) if required else (start,):
        before, tail = state.units[:at], state.units[at:]
        rest = state.tokens - _total_tokens(before) + summary
        carried = _carried_user_messages(before, state, limits.target - rest)
        cut = SummaryCut(before, carried, tail, trigger, required)
        if state.tokens - cut.freed + summary <= limits.ceiling:
            break
    room = limits.target - (state.tokens - cut.freed + summary)
    for unit in policy.carry(state, before) if policy.carry else ():
        if unit.tokens_with_call <= room:
            carried.append(unit)
            room -= unit.tokens_with_call
    min_freed = summary + _MIN_GAIN * limits.window if trigger == "auto" and not required else 0
    has_new_content = any(
        u not in carried and (u.from_user or not isinstance(u.message, UserMessage)) for u in before
    )
    return cut if cut.freed > min_freed and has_new_content else None


def latest_task(units: Sequence[Unit]) -> Unit | None:
    """Return the prompt that began the turn. It is never cut."""
    prompts = (
        u
        for u in reversed(units)
        if isinstance(u.message, UserMessage) and u.message.origin == "user"
    )
    return next(prompts, None)


def _tail_start(units: Sequence[Unit], room: int) -> int:
    """Return where the kept tail starts: at the newest step, or at earlier ones that fit."""
    start = None
    for at in reversed(range(len(units))):
        room -= units[at].tokens
        if start is not None and room < 0:
            break
        is_note = isinstance(units[at].message, UserMessage) and not units[at].from_user
        if units[at].call is None and not is_note:
            start = at
    return start or 0


def _carried_user_messages(before: Sequence[Unit], state: EvictionInput, room: int) -> list[Unit]:
    """Choose the user's messages that stay: the latest task always, the rest while they fit.

    The first comes before the others, and those newest first. A long one, which is likely to
    be a specification, may use all of `room`. The short ones share a part of the window.
    """
    user_units = [unit for unit in before if unit.from_user]
    task = latest_task(state.units)
    kept = [unit for unit in user_units if unit is task]
    share = short_room = _USER_MESSAGES_SHARE * state.limits.window
    for unit in (*user_units[:1], *reversed(user_units[1:])):
        is_long = unit.tokens > share
        if unit not in kept and unit.tokens <= (
            room - _total_tokens(kept) if is_long else short_room
        ):
            kept.append(unit)
            short_room -= 0 if is_long else unit.tokens
    return kept


def _total_tokens(units: Sequence[Unit]) -> int:
    return sum(unit.tokens for unit in units)
