"""What a run did, step by step: a fold over its entries that keeps none of their bodies."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Literal

from quire.core.effects import Runs
from quire.core.messages import AssistantMessage, Text, ToolCall, Usage, UserMessage
from quire.core.model import ModelInfo
from quire.core.records import Record, timestamp
from quire.core.text import counted, one_line
from quire.core.work import RunJudgement
from quire.ledger import entries
from quire.storage.spilling import SpillingDict

Kind = Literal["message", "model_request", "tool_call", "check", "eviction", "grant", "protection"]

MOST_HELD = 500
"""A run of the usual length is signed a third sooner if its steps stay in memory."""


class RunStep(Record, frozen=True):
    """One thing that happened. `id` is its ledger entry's, and `label` describes it in a line."""

    id: str
    kind: Kind
    name: str
    label: str
    started_at: str
    ended_at: str
    outcome: str | None = None
    usage: Usage | None = None
    duration_ms: int = 0
    sandbox: str | None = None
    approved: bool = False
    command: str | None = None
    call_id: str | None = None


class RunSteps:
    """Yields its steps. A call that has no result when the entries end is `interrupted`."""

    def __init__(self, run: Iterable[entries.Entry]) -> None:
        self.opened: entries.TurnOpened | None = None
        self.closed: entries.TurnClosed | None = None
        self.model: ModelInfo | None = None
        self.settlement: RunJudgement | None = None
        self.tree_before: str | None = None
        self.checks: list[entries.Checked] = []
        self._steps = SpillingDict[int, RunStep](spills=False)
        self.task = self.output = self.last_at = ""
        self._calls: dict[str, ToolCall] = {}
        for entry in run:
            self._advance(entry)
            self.last_at = entry.at
        self._give_up_calls()

    def __iter__(self) -> Iterator[RunStep]:
        return (step for _, step in self._steps.oldest_first())

    def _advance(self, entry: entries.Entry) -> None:  # noqa: C901 (one case for each kind)
        match entry:
            case entries.TurnOpened():
                self.opened = entry
            case entries.TurnClosed():
                self.closed = entry
            case entries.ModelSet():
                self.model = entry.model
            case entries.Settled():
                self.settlement = entry.settlement
            case entries.Snapshotted():
                self.tree_before = entry.tree
            case entries.Said(message=AssistantMessage() as reply):
                self._give_up_calls()
                self._calls, self.output = {call.id: call for call in reply.calls}, reply.text
                label = reply.text or ", ".join(call.name for call in reply.calls)
                self._request(entry, "reply", label, reply.stop, reply.usage)
            case entries.Said(message=UserMessage() as said):
                words = [block.text for block in said.content if isinstance(block, Text)] or [""]
                if said.origin == "user":
                    self.task = words[-1]  # attached files come before it
                self._instant(entry, "message", said.origin, words[-1])
            case entries.Summarised():
                self._request(entry, "summary", entry.summary, "stop", entry.usage)
            case entries.ToolReturned():
                self._returned(entry)
            case entries.Checked():
                self.checks.append(entry)
                self._instant(
                    entry, "check", "check", entry.check, "ok" if entry.passed else "error"
                )
            case entries.Evicted():
                label = f"{counted(len(entry.evicted), 'item')}, to {entry.tokens_after:,} tokens"
                self._instant(entry, "eviction", entry.policy_id, label)
            case entries.Granted():
                self._instant(entry, "grant", "session", "; ".join(map(str, entry.grants)))
            case entries.Protected(released=False):
                self._instant(entry, "protection", entry.source, entry.path)

    def _add(self, step: RunStep) -> None:
        self._steps[number := len(self._steps)] = step
        if number == MOST_HELD:
            self._steps.spills = True

    def _instant(
        self, entry: entries.Entry, kind: Kind, name: str, label: str, outcome: str | None = None
    ) -> None:
        self._add(RunStep(entry.id, kind, name, _label(label), entry.at, entry.at, outcome))

    def _request(
        self, entry: entries.Entry, name: str, label: str, stop: str, usage: Usage | None
    ) -> None:
        times = self.last_at, entry.at
        self._add(RunStep(entry.id, "model_request", name, _label(label), *times, stop, usage))

    def _returned(self, entry: entries.ToolReturned) -> None:
        name, call_id = entry.message.tool_name, entry.message.tool_call_id
        call = self._calls.pop(call_id, None)
        commands = [effect.command for effect in entry.effects if isinstance(effect, Runs)]
        started = datetime.fromisoformat(entry.at) - timedelta(milliseconds=entry.duration_ms)
        step = RunStep(
            id=entry.id,
            kind="tool_call",
            name=name,
            label=_label(call.subject if call else ""),
            started_at=timestamp(started),
            ended_at=entry.at,
            outcome=entry.outcome,
            duration_ms=entry.duration_ms,
            sandbox=entry.details.get("sandbox"),
            approved=entry.approved,
            command=" && ".join(commands) or None,
            call_id=call_id,
        )
        self._add(step)

    def _give_up_calls(self) -> None:
        at = self.last_at
        for call in self._calls.values():
            about = call.name, _label(call.subject), at, at, "interrupted"
            self._add(RunStep(call.id, "tool_call", *about, call_id=call.id))
        self._calls = {}


def _label(text: str) -> str:
    """Shorten at a space, so that no part of a secret is left where it cannot be recognised."""
    line = one_line(text, 200)
    return f"{line.rpartition(' ')[0]} …".lstrip() if line.endswith("…") else line
