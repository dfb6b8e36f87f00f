"""Replaying one trace under one policy, and counting what it would have cost."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from quire.context.checkpoint import summarised
from quire.context.compaction_plan import relieve
from quire.context.cuts import SUMMARY_TOKENS, SummaryCut
from quire.context.limits import WindowLimits
from quire.context.policies.base import EvictionPolicy
from quire.context.summary_request import INSTRUCTION, summary_input
from quire.context.tokens import BYTES_PER_TOKEN, message_tokens
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Message
from quire.evals.replay.hindsight import FutureUses
from quire.ledger.entries import Evicted
from quire.ledger.trace import Trajectory


class Simulation:
    """A request is made before each recorded reply, to a server with one exact-prefix cache."""

    def __init__(
        self, trace: Trajectory, hindsight: FutureUses, limits: WindowLimits, policy: EvictionPolicy
    ) -> None:
        self._trace, self._hindsight, self._limits, self._policy = trace, hindsight, limits, policy
        self._view = WorkingSet(trace.root)
        self._cached: Sequence[Message] = ()
        self._tally: Counter[str] = Counter()

    def run(self) -> Counter[str]:
        view, tally = self._view, self._tally
        settled = 0
        for entry in self._trace.entries:
            if isinstance(entry.message, AssistantMessage):
                new = view.messages[settled:]
                self._make_room()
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

    def _make_room(self) -> None:
        for move in relieve(self._view, self._limits, self._policy):
            if isinstance(move, SummaryCut):
                self._summarise(move)
            else:
                self._evict(move)

    def _summarise(self, cut: SummaryCut) -> None:
        view, limits = self._view, self._limits
        self._request([*summary_input(view, cut, limits.window - limits.reserve), INSTRUCTION])
        self._tally["summaries"] += 1
        text = "x" * BYTES_PER_TOKEN * min(SUMMARY_TOKENS, limits.reserve)
        view.advance(replace(summarised(view, cut, text), id=f"s{self._tally['summaries']:07}"))

    def _evict(self, event: Evicted) -> None:
        results = [item.ref for item in event.evicted if item.marker]
        unused = sum(self._hindsight.next_use(ref, self._view.step) is None for ref in results)
        self._tally.update(events=1, saturated=event.saturated, evicted=len(results), unused=unused)
        self._view.advance(event)

    def _request(self, messages: Sequence[Message]) -> None:
        pairs = enumerate(zip(messages, self._cached, strict=False))
        shared = next(
            (n for n, (a, b) in pairs if a is not b), min(len(messages), len(self._cached))
        )
        self._tally["prefilled"] += sum(map(message_tokens, messages[shared:]))
        self._cached = messages

    def _score(self, step: int) -> None:
        edits, references = self._hindsight.edits[step], self._hindsight.references[step]
        if edits or references:
            visible = {unit.ref for unit in self._view.units if not (unit.evicted and unit.call)}
            self._tally.update(
                edits=len(edits),
                grounded=sum(not visible.isdisjoint(shown) for shown in edits),
                references=len(references),
                retained=len(references & visible),
            )
