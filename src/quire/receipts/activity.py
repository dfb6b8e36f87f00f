"""A run's part of the ledger, folded into steps without their bodies and then into a receipt."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from quire.core.effects import Runs
from quire.core.messages import AssistantMessage, Text, ToolCall, Usage, UserMessage
from quire.core.model import ModelInfo
from quire.core.records import Record, timestamp
from quire.core.text import KB, counted, one_line
from quire.core.work import RunJudgement
from quire.ledger import entries
from quire.ledger.entries import Entry, TurnClosed, TurnOpened
from quire.ledger.reader import parse_entry, parse_header
from quire.storage.spilling import SpillingDict

StepKind = Literal[
    "message", "model_request", "tool_call", "check", "eviction", "grant", "protection"
]

MAX_STEPS_IN_MEMORY = 500
"""A run of the usual length is signed a third sooner if its steps stay in memory."""


class RunStep(Record, frozen=True):
    """One event of a run. `id` is its ledger entry's, and `label` describes it in a line."""

    id: str
    kind: StepKind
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
    """The steps of a run, in order. A call that has no result at the end is `interrupted`."""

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
        self._interrupt_open_calls()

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
                self._interrupt_open_calls()
                self._calls = {call.id: call for call in reply.calls}
                self.output = reply.text
                label = reply.text or ", ".join(call.name for call in reply.calls)
                self._add_request(entry, "reply", label, reply.stop, reply.usage)
            case entries.Said(message=UserMessage() as said):
                words = [block.text for block in said.content if isinstance(block, Text)] or [""]
                if said.origin == "user":
                    self.task = words[-1]  # attached files come before it
                self._add_event(entry, "message", said.origin, words[-1])
            case entries.Summarised():
                self._add_request(entry, "summary", entry.summary, "stop", entry.usage)
            case entries.ToolReturned():
                self._add_result(entry)
            case entries.Checked():
                self.checks.append(entry)
                self._add_event(
                    entry, "check", "check", entry.check, "ok" if entry.passed else "error"
                )
            case entries.Evicted():
                label = f"{counted(len(entry.evicted), 'item')}, to {entry.tokens_after:,} tokens"
                self._add_event(entry, "eviction", entry.policy_id, label)
            case entries.Granted():
                self._add_event(entry, "grant", "session", "; ".join(map(str, entry.grants)))
            case entries.Protected(released=False):
                self._add_event(entry, "protection", entry.source, entry.path)

    def _add(self, step: RunStep) -> None:
        self._steps[number := len(self._steps)] = step
        if number == MAX_STEPS_IN_MEMORY:
            self._steps.spills = True

    def _add_event(
        self,
        entry: entries.Entry,
        kind: StepKind,
        name: str,
        label: str,
        outcome: str | None = None,
    ) -> None:
        self._add(RunStep(entry.id, kind, name, _label(label), entry.at, entry.at, outcome))

    def _add_request(
        self, entry: entries.Entry, name: str, label: str, stop: str, usage: Usage | None
    ) -> None:
        self._add(
            RunStep(
                entry.id, "model_request", name, _label(label), self.last_at, entry.at, stop, usage
            )
        )

    def _add_result(self, entry: entries.ToolReturned) -> None:
        name = entry.message.tool_name
        call_id = entry.message.tool_call_id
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

    def _interrupt_open_calls(self) -> None:
        at = self.last_at
        for call in self._calls.values():
            label = _label(call.subject)
            self._add(
                RunStep(
                    call.id, "tool_call", call.name, label, at, at, "interrupted", call_id=call.id
                )
            )
        self._calls = {}


def _label(text: str) -> str:
    """Shorten at a space, so that no part of a secret is left where it cannot be recognised."""
    line = one_line(text, 200)
    return f"{line.rpartition(' ')[0]} …".lstrip() if line.endswith("…") else line


class LedgerSpan:
    """One run's entries, in file order, from byte `start` to the run's end or to `limit`."""

    def __init__(self, ledger: Path, start: int, limit: int | None = None) -> None:
        self._ledger = ledger
        self._start = start
        self._limit = limit
        self.end = start
        """Where the entries that have been read end."""
        with ledger.open("rb") as file:
            self.header = parse_header(file.readline(), ledger)

    def lines(self) -> Iterator[tuple[bytes, Entry]]:
        with self._ledger.open("rb") as file:
            at = self.end = file.seek(self._start)
            for line in file:
                at += len(line)
                try:
                    entry = parse_entry(line)
                except (ValueError, RecursionError):  # a crash tore it
                    continue
                is_next_run = isinstance(entry, TurnOpened) and self.end > self._start
                if is_next_run or (self._limit is not None and at > self._limit):
                    return
                self.end = at
                yield line, entry
                if isinstance(entry, TurnClosed):
                    return

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.lines())


class PrefixDigest:
    """The SHA-256 of a file's start. As the file grows, only what is new is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._hash = hashlib.sha256()
        self._size = 0

    def up_to(self, end: int) -> str:
        if end < self._size:
            self._hash = hashlib.sha256()
            self._size = 0
        with self._path.open("rb") as file:
            file.seek(self._size)
            while piece := file.read(min(64 * KB, end - self._size)):
                self._hash.update(piece)
                self._size += len(piece)
        return self._hash.hexdigest()
