"""The plan for shrinking a working set that is too large, shared by sessions and replays."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from quire.context.cuts import SummaryCut, latest_task, plan_cut
from quire.context.eviction import (
    EvictionChoice,
    EvictionInput,
    EvictionPolicy,
    Marker,
    eviction_item,
    take_until_freed,
)
from quire.context.tokens import WindowLimits, prompt_tokens
from quire.context.working_set import WorkingSet
from quire.ledger.entries import Evicted, SummaryTrigger


def plan_compaction(
    view: WorkingSet, limits: WindowLimits, policy: EvictionPolicy, trigger: SummaryTrigger = "auto"
) -> Iterator[Evicted | SummaryCut]:
    """Yield evictions and cuts, mildest first. The caller applies each before taking the next.

    A caller whose summary fails may leave a cut unapplied, unless it is `required`.
    """
    task = latest_task(view.units)
    if task and (prompt_tokens(view.prompt) + task.tokens) * view.meter.scale > limits.window:
        return  # no move could help, so none should cost the history
    forced = trigger == "force"
    if view.tokens >= limits.trigger and not forced:
        yield from _plan_eviction(view, limits, policy)
    if (view.tokens >= limits.trigger or forced) and (
        cut := plan_cut(_eviction_input(view, limits), policy, trigger, required=False)
    ):
        yield cut
    if view.tokens > limits.ceiling:
        last_resort = EvictionPolicy("last-resort", partial(_select_last_resort, policy.marker))
        yield from _plan_eviction(view, limits, last_resort)
    if view.tokens > limits.ceiling and (
        cut := plan_cut(_eviction_input(view, limits), policy, trigger, required=True)
    ):
        yield cut


def _eviction_input(view: WorkingSet, limits: WindowLimits) -> EvictionInput:
    scale = view.meter.scale
    tokens = round(view.tokens / scale)
    return EvictionInput(
        view.units, tokens, view.turn, view.step, limits.scaled(scale), view.added, view.recomputed
    )


def _plan_eviction(
    view: WorkingSet, limits: WindowLimits, policy: EvictionPolicy
) -> Iterator[Evicted]:
    selection = policy.select(_eviction_input(view, limits))
    event = Evicted(
        policy_id=policy.id,
        trigger="pressure",
        evicted=tuple(item for item in selection.items if item.tokens_freed > 0),
        tokens_before=view.tokens,
        tokens_after=0,
        pressure_before=round(view.tokens / limits.window, 3),
        saturated=selection.saturated,
        timelines=tuple(selection.timelines),
    )
    if event.tokens_freed > 0:
        left = view.meter.estimate - event.tokens_freed
        yield replace(event, tokens_after=round(left * view.meter.scale))


def _select_last_resort(marker: Marker, state: EvictionInput) -> EvictionChoice:
    """Choose among all results, as the request would be refused: failures late, the newest last."""
    evict = partial(eviction_item, reason="age_horizon", marker=marker)
    results = [unit for unit in state.units if unit.call and unit.ref and not unit.evicted]
    results.sort(key=lambda unit: unit.outcome != "ok" or not state.is_evictable(unit))
    older = (evict(unit) for unit in results if unit.step < state.step)
    first = take_until_freed(state.tokens - state.limits.target, older).items
    excess = state.tokens - sum(max(0, item.tokens_freed) for item in first) - state.limits.ceiling
    newest = sorted((u for u in results if u.step == state.step), key=lambda unit: -unit.tokens)
    # If even they would not be enough, a cut is needed anyway, and it may make room for them.
    floor = state.tokens - sum(unit.tokens for unit in results)
    if sum(unit.tokens for unit in newest) < state.limits.target < floor:
        return EvictionChoice(first, saturated=True)
    second = take_until_freed(excess, (evict(unit) for unit in newest))
    return EvictionChoice([*first, *second.items], second.saturated)
