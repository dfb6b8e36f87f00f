"""Summary cuts: where to cut, what to carry across, and the checkpoint left in their place."""

from collections.abc import Sequence
from itertools import chain

from quire.context.eviction import EvictionInput, EvictionPolicy
from quire.context.timeline import Run, files_touched, latest_paths, make_timelines
from quire.context.tokens import PER_MESSAGE, text_tokens
from quire.context.units import Unit, ref_rows
from quire.context.working_set import WorkingSet
from quire.core.messages import Usage, UserMessage
from quire.core.records import Record
from quire.core.text import clip_line, wrap_in_tag
from quire.ledger.entries import Summarised, SummaryTrigger

SUMMARY_TOKENS = 1_500
"""What a summary is expected to take, in windows large enough for it."""

_USER_MESSAGES_SHARE = 0.2
_MIN_GAIN = 0.05

_MAX_FILES = 20
_TIMELINE_PART = 25  # of what a cut frees
_OPENING = (
    "The earlier part of this conversation is summarised below. The user's own messages from it "
    "are above, as far as they fit. "
    'Nothing is lost: context(scope="recall") takes a ref, a path or a query.'
)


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
    def dropped_user_messages(self) -> list[Unit]:
        """The user's messages that do not fit."""
        return [unit for unit in self.before if unit.is_from_user and unit not in self.carried]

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
        u not in carried
        and (u.is_from_user or u.timeline or not isinstance(u.message, UserMessage))
        for u in before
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
        is_note = isinstance(units[at].message, UserMessage) and not units[at].is_from_user
        if units[at].call is None and not is_note:
            start = at
    return start or 0


def _carried_user_messages(before: Sequence[Unit], state: EvictionInput, room: int) -> list[Unit]:
    """Choose the user's messages that stay: the latest task always, the rest while they fit.

    The first comes before the others, and those newest first. A long one, which is likely to
    be a specification, may use all of `room`. The short ones share a part of the window.
    """
    user_units = [unit for unit in before if unit.is_from_user]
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


def summary_entry(
    view: WorkingSet,
    cut: SummaryCut,
    summary: str,
    pinned_notes: Sequence[str] = (),
    usage: Usage | None = None,
) -> Summarised:
    """Build the ledger entry for a cut. `pinned_notes` are repeated word for word."""
    earlier = view.summary
    viewed, written = files_touched(cut.before)
    modified = latest_paths([*(earlier.modified_files if earlier else ()), *written], _MAX_FILES)
    read = latest_paths([*(earlier.read_files if earlier else ()), *viewed], _MAX_FILES)
    dropped = [f"{u.ref}: {clip_line(u.message.text, 400)}" for u in cut.dropped_user_messages][-3:]
    sections = [
        _OPENING,
        summary,
        _timeline_of(cut, room=cut.freed // _TIMELINE_PART),
        *pinned_notes,
        wrap_in_tag("user-messages-left-out", dropped),
        wrap_in_tag("recallable-refs", _recallable_rows(view, cut)),
        wrap_in_tag("read-files", [path for path in read if path not in modified]),
        wrap_in_tag("modified-files", modified),
    ]
    checkpoint = "\n\n".join(filter(None, sections))
    change = text_tokens(checkpoint) + PER_MESSAGE - cut.freed
    return Summarised(
        summary=summary,
        checkpoint=checkpoint,
        first_kept=next((unit.ref for unit in cut.tail if unit.ref), None),
        trigger=cut.trigger,
        tokens_before=view.tokens,
        tokens_after=round((view.meter.estimate + change) * view.meter.scale),
        carried=tuple(unit.ref for unit in cut.carried),
        read_files=read,
        modified_files=modified,
        usage=usage,
    )


def _timeline_of(cut: SummaryCut, room: int) -> str:
    """Return the rows of the cut steps that matter most, if the history was folding."""
    if not any(unit.timeline for unit in cut.before):
        return ""
    steps = [unit for unit in cut.before if unit.is_reply or unit.call or unit.timeline]
    (timeline,) = make_timelines([Run(steps)], room)
    return wrap_in_tag("timeline", timeline.text.split("\n")[1:])


def _recallable_rows(view: WorkingSet, cut: SummaryCut) -> list[str]:
    """List the results that will be absent, except those whose markers stay in view."""
    leaving = [
        (unit.ref, unit.call.summary)
        for unit in reversed(cut.before)
        if unit.ref and unit.call and not unit.is_absent and unit not in cut.carried
    ]
    marked = {unit.ref for unit in cut.tail if unit.call and unit.is_absent}
    earlier = ((ref, call) for ref, call in view.absent_calls() if ref not in marked)
    return ref_rows(chain(leaving, earlier), len(leaving) + view.absent_call_count - len(marked))
