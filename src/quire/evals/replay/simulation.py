"""The replay of traces under each budget and policy, counting what each would have cost."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product

from msgspec.structs import replace

from quire.context.compaction_plan import plan_compaction
from quire.context.cuts import SUMMARY_TOKENS, SummaryCut, summary_entry
from quire.context.eviction import (
    EvictionChoice,
    EvictionInput,
    EvictionPolicy,
    eviction_item,
    take_until_freed,
)
from quire.context.policies import NONE, load_policy
from quire.context.summary_request import INSTRUCTION, summary_input
from quire.context.timeline import excerpt_of
from quire.context.tokens import BYTES_PER_TOKEN, WindowLimits, message_tokens
from quire.context.units import Unit
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Message
from quire.core.records import Record
from quire.evals.replay.hindsight import FutureUses
from quire.ledger.entries import Evicted
from quire.ledger.trajectory import Trajectory
from quire.settings.schema import DEFAULT_POLICY, POLICY_NAMES, Settings

REPLAY_POLICIES = (
    "none",
    "random",
    *sorted(POLICY_NAMES, key=lambda name: name == DEFAULT_POLICY),
    "oracle",
)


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


class Simulation:
    """The replay of one trace under one policy, against a server with one exact-prefix cache.

    A request is made before each recorded reply.
    """

    def __init__(
        self, trace: Trajectory, future: FutureUses, limits: WindowLimits, policy: EvictionPolicy
    ) -> None:
        self._trace = trace
        self._future = future
        self._limits = limits
        self._policy = policy
        self._view = WorkingSet(trace.root)
        self._cached: Sequence[Message] = ()
        self._tally: Counter[str] = Counter()
        self._fetched: set[str] = set()
        """What counts as fetched again since room was last made."""

    def run(self) -> Counter[str]:
        view = self._view
        tally = self._tally
        settled = 0
        for entry in self._trace.entries:
            if isinstance(entry.message, AssistantMessage):
                new = view.messages[settled:]
                self._compact()
                settled = len(view.units)
                self._request(view.messages)
                # What left before it was ever sent is charged too, so that 1.0 is the limit.
                sent = set(map(id, self._cached)) if view.cold_reasons else set(map(id, new))
                tally["produced"] += sum(map(message_tokens, new))
                tally["prefilled"] += sum(message_tokens(m) for m in new if id(m) not in sent)
                self._score(view.step + 1)
                tally["requests"] += 1
                tally["over_budget"] += view.tokens > self._limits.window
            view.advance(entry)
        return tally

    def _compact(self) -> None:
        for move in plan_compaction(self._view, self._limits, self._policy):
            if isinstance(move, SummaryCut):
                self._summarise(move)
            else:
                self._evict(move)
            self._fetched.clear()

    def _summarise(self, cut: SummaryCut) -> None:
        view = self._view
        limits = self._limits
        self._request([*summary_input(view, cut, limits.window - limits.reserve), INSTRUCTION])
        self._tally["summaries"] += 1
        text = "x" * BYTES_PER_TOKEN * min(SUMMARY_TOKENS, limits.reserve)
        view.advance(replace(summary_entry(view, cut, text), id=f"s{self._tally['summaries']:07}"))

    def _evict(self, event: Evicted) -> None:
        left = event.reasons
        results = [u.ref for u in self._view.units if u.call and not u.evicted and u.ref in left]
        unused = sum(self._future.next_use(ref, self._view.step) is None for ref in results)
        self._tally.update(events=1, saturated=event.saturated, evicted=len(results), unused=unused)
        self._view.advance(replace(event, id=f"v{self._tally['events']:07}"))

    def _request(self, messages: Sequence[Message]) -> None:
        pairs = enumerate(zip(messages, self._cached, strict=False))
        shared = next(
            (n for n, (a, b) in pairs if a is not b), min(len(messages), len(self._cached))
        )
        self._tally["prefilled"] += sum(map(message_tokens, messages[shared:]))
        self._cached = messages

    def _score(self, step: int) -> None:
        edits = self._future.edits[step]
        references = self._future.references[step]
        if not (edits or references):
            return
        visible = {unit.ref for unit in self._view.units if not unit.is_absent}
        blind = [
            edit.sources
            for edit in edits
            if visible.isdisjoint(edit.sources)
            and not any(edit.is_shown_in(excerpt_of([u])) for u in self._view.units if u.timeline)
        ]
        self._tally.update(
            edits=len(edits),
            grounded=len(edits) - len(blind),
            references=len(references),
            retained=len(references & visible),
        )
        for sources in blind if edits else self._future.changes[step]:
            if sources.isdisjoint(visible | self._fetched):
                smallest = min(sorted(sources), key=self._future.sizes.__getitem__)
                self._fetched.add(smallest)
                self._tally["recalled"] += self._future.sizes[smallest]


class ReplayRow(Record, frozen=True):
    """The totals for one budget and policy. A share is None if its denominator is zero."""

    budget: int
    policy: str
    traces: int
    requests: int
    summaries: int
    prefill_ratio: float | None
    edits: int
    grounded_edits: float | None
    recall_tokens: int
    retention: float | None
    eviction_precision: float | None
    events: int
    saturated_events: float | None
    requests_over_budget: int


def replay(
    traces: Iterable[Trajectory],
    budgets: Sequence[int],
    policies: Sequence[str],
    settings: Settings,
    seed: int,
) -> list[ReplayRow]:
    """Return a row for each budget and policy. Only one trace is in memory at a time."""
    totals = {cell: Counter[str]() for cell in product(budgets, policies)}
    for trace in traces:
        future = FutureUses(trace)
        for (budget, name), total in totals.items():
            limits = WindowLimits(
                budget, settings.compaction.threshold, settings.context.working_set
            )
            policy = policy_named(name, future, seed)
            total.update(Simulation(trace, future, limits, policy).run(), traces=1)
    return [_row(budget, name, total) for (budget, name), total in totals.items()]


def _row(budget: int, policy: str, total: Counter[str]) -> ReplayRow:
    def share(part: str, whole: str) -> float | None:
        return round(total[part] / total[whole], 4) if total[whole] else None

    return ReplayRow(
        budget=budget,
        policy=policy,
        traces=total["traces"],
        requests=total["requests"],
        summaries=total["summaries"],
        prefill_ratio=share("prefilled", "produced"),
        edits=total["edits"],
        grounded_edits=share("grounded", "edits"),
        recall_tokens=total["recalled"],
        retention=share("retained", "references"),
        eviction_precision=share("unused", "evicted"),
        events=total["events"],
        saturated_events=share("saturated", "events"),
        requests_over_budget=total["over_budget"],
    )
