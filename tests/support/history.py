"""Building a working set by hand, an entry at a time."""

from itertools import count

from msgspec.structs import replace

from quire.context.compaction_plan import plan_compaction
from quire.context.eviction import EvictionInput
from quire.context.policies import load_policy
from quire.context.tokens import WindowLimits
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall, ToolMessage, UserMessage
from quire.ledger.entries import Evicted, MessageEntry, ToolReturned
from quire.settings.schema import WorkingSetSettings


class History:
    def __init__(self):
        self.view, self.entries, self._ids = WorkingSet("/p"), [], count()

    def add(self, entry):
        self.entries.append(entry := replace(entry, id=f"r{next(self._ids)}"))
        self.view.advance(entry)
        return entry.id

    def user(self, text="Go on.", times=1):
        return [self.add(MessageEntry(UserMessage((Text(text),)))) for _ in range(times)][-1]

    def think(self, text="Hm. " * 20):
        return self.add(MessageEntry(AssistantMessage((Thinking(text), Text("So.")))))

    def call(
        self,
        tool,
        body=None,
        *,
        said="",
        tokens=500,
        outcome="ok",
        hashes=None,
        seen=None,
        **arguments,
    ):
        """Add a step with one call, and return the ref of its result."""
        call_id = f"c{next(self._ids)}"
        blocks = (*[Text(said)] * bool(said), ToolCall(call_id, tool, arguments))
        self.add(MessageEntry(AssistantMessage(blocks, "toolUse")))
        body = f"{call_id}\n".ljust(4 * tokens, "x") if body is None else body
        message = ToolMessage((Text(body),), call_id, tool, outcome != "ok")
        return self.add(
            ToolReturned(message, outcome, (), hashes or {}, {"observation": seen or {}})
        )

    def edit(self, path, **options):
        return self.call("edit", "Edited.", path=path, **options)

    def unit(self, ref):
        return next(unit for unit in self.view.units if unit.ref == ref)

    def situation(self, window=1_000_000, **settings):
        view, limits = self.view, WindowLimits(window, 0.8, WorkingSetSettings(**settings))
        return EvictionInput(
            view.units, view.tokens, view.turn, view.step, limits, view.added, view.recomputed
        )

    def make_room(self, window):
        """Evict and fold as a session would, and return the events. No summary may be needed."""
        limits = WindowLimits(window, 0.8, WorkingSetSettings())
        events = []
        for event in plan_compaction(self.view, limits, load_policy("adaptive-v1")):
            assert isinstance(event, Evicted)
            self.add(event)
            events.append(event)
        return events

    def select(self, policy, window=1_000_000, **settings):
        """Return what a policy would evict, in its order, as ref: (reason, by)."""
        items = load_policy(policy).select(self.situation(window, **settings)).items
        return {item.ref: (item.reason, item.by) for item in items}
