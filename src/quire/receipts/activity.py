"""A run's part of the ledger, folded into steps and their totals."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Literal

from msgspec.structs import replace

from quire.core.checks import CheckFacts
from quire.core.effects import Runs
from quire.core.messages import AssistantMessage, Text, ToolCall, Usage, UserMessage
from quire.core.model import ModelInfo
from quire.core.records import Record, timestamp, to_json
from quire.core.text import KB, clip_line, one_line
from quire.core.work import RunJudgement
from quire.ledger import entries
from quire.ledger.entries import UNSANDBOXED
from quire.receipts import receipt
from quire.storage.spilling import SpillingDict

StepKind = Literal[
    "message", "model_request", "tool_call", "check", "eviction", "grant", "protection"
]

MAX_STEPS_IN_MEMORY = 500
"""A run of the usual length is signed a third sooner if its steps stay in memory."""

MAX_TASK = 64 * KB
MAX_OUTPUT = 8 * KB
MAX_LISTED = 1_000
"""The most changed files, checks or calls that one list of a receipt holds."""

ListName = Literal["blocked", "approved", "outside", "grant", "protection"]


class StepDetail(Record, frozen=True):
    """What the trace shows of a step: the `text` that its label shortens, and how it ended."""

    text: str = ""
    exit_code: int | None = None
    facts: CheckFacts = CheckFacts()
    failure: str = ""
    """The result of a call that failed or was blocked."""


NO_DETAIL = StepDetail()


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
    detail: StepDetail = NO_DETAIL


class RunSteps:
    """The steps of a run, in order. A call that has no result at the end is `interrupted`.

    Of a run with more than `most` steps, only the totals are kept.
    """

    def __init__(self, run: Iterable[entries.Entry] = (), most: float = math.inf) -> None:
        self.opened: entries.TurnOpened | None = None
        self.closed: entries.TurnClosed | None = None
        self.model: ModelInfo | None = None
        self.settlement: RunJudgement | None = None
        self.snapshot: entries.Snapshotted | None = None
        self.checks: list[entries.Checked] = []
        self.totals = StepTotals()
        self._most = most
        self._steps = SpillingDict[int, RunStep](spills=False)
        self.task = self.output = self.last_at = ""
        self._calls: dict[str, ToolCall] = {}
        self.finish(run)

    @property
    def is_whole(self) -> bool:
        """Whether every step was kept."""
        return self.totals.steps <= self._most

    def extend(self, part: Iterable[entries.Entry]) -> None:
        """Add entries after which the run goes on."""
        for entry in part:
            self._advance(entry)
            self.last_at = entry.at

    def finish(self, rest: Iterable[entries.Entry]) -> None:
        """Add the run's last entries."""
        self.extend(rest)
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
            case entries.RunJudged():
                self.settlement = entry.settlement
            case entries.Snapshotted():
                self.snapshot = entry
            case entries.MessageEntry(message=AssistantMessage() as reply):
                self._interrupt_open_calls()
                self._calls = {call.id: call for call in reply.calls}
                self.output = reply.text
                label = reply.text or ", ".join(call.name for call in reply.calls)
                self._add_request(entry, "reply", label, reply.stop, reply.usage)
            case entries.MessageEntry(message=UserMessage() as said):
                words = [block.text for block in said.content if isinstance(block, Text)] or [""]
                if said.origin == "user":
                    self.task = words[-1]  # attached files come before it
                elif not self.task and words[-1].startswith("[quire] Job "):  # which woke it
                    self.task = words[-1].partition("\n")[0]
                self._add_event(entry, "message", said.origin, words[-1])
            case entries.Summarised():
                self._add_request(entry, "summary", entry.summary, "stop", entry.usage)
            case entries.RequestDiscarded(background=False):
                self._add_request(entry, "discarded", "", "aborted", entry.usage)
            case entries.ToolReturned():
                self._add_result(entry)
            case entries.Checked():
                self.checks.append(entry)
                self._add_check(entry)
            case entries.Evicted():
                label = f"{entry.extent}, to {entry.tokens_after:,} tokens"
                self._add_event(entry, "eviction", entry.policy_id, label)
            case entries.Granted():
                self._add_event(entry, "grant", "session", "; ".join(map(str, entry.grants)))
            case entries.Protected(released=False):
                self._add_event(entry, "protection", entry.source, entry.path)

    def _add(self, step: RunStep) -> None:
        self.totals.count(step)
        if self.is_whole:
            self._steps[number := len(self._steps)] = step
            self._steps.spills |= number == MAX_STEPS_IN_MEMORY
        elif self._steps:
            self._steps = SpillingDict()

    def _add_event(self, entry: entries.Entry, kind: StepKind, name: str, label: str) -> None:
        detail = StepDetail(clip_line(label, MAX_TASK))
        self._add(RunStep(entry.id, kind, name, _label(label), entry.at, entry.at, detail=detail))

    def _add_check(self, entry: entries.Checked) -> None:
        outcome = "ok" if entry.passed else "error"
        step = RunStep(entry.id, "check", "check", _label(entry.check), entry.at, entry.at, outcome)
        self._add(replace(step, detail=StepDetail(entry.check, entry.exit_code, entry.facts)))

    def _add_request(
        self, entry: entries.Entry, name: str, label: str, stop: str, usage: Usage | None
    ) -> None:
        step = RunStep(
            entry.id, "model_request", name, _label(label), self.last_at, entry.at, stop, usage
        )
        self._add(replace(step, detail=StepDetail(clip_line(label, MAX_TASK))))

    def _add_result(self, entry: entries.ToolReturned) -> None:
        name = entry.message.tool_name
        call_id = entry.message.tool_call_id
        call = self._calls.pop(call_id, None)
        commands = [effect.command for effect in entry.effects if isinstance(effect, Runs)]
        started = datetime.fromisoformat(entry.at) - timedelta(milliseconds=entry.duration_ms)
        status = entry.details.get("exitCode")
        detail = StepDetail(
            text=_call_text(call) if call else " && ".join(commands),
            exit_code=status if isinstance(status, int) else None,
            failure="" if entry.outcome == "ok" else clip_line(entry.message.text, MAX_TASK),
        )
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
            detail=detail,
        )
        self._add(step)

    def _interrupt_open_calls(self) -> None:
        at = self.last_at
        for call in self._calls.values():
            label = _label(call.subject)
            step = RunStep(call.id, "tool_call", call.name, label, at, at, "interrupted")
            self._add(replace(step, call_id=call.id, detail=StepDetail(_call_text(call))))
        self._calls = {}


def _call_text(call: ToolCall) -> str:
    """Return a call's subject or, if it has none, its arguments."""
    arguments = (f"{name}: {to_json(value).decode()}" for name, value in call.arguments.items())
    return clip_line(call.subject or ", ".join(arguments), MAX_TASK)


def _label(text: str) -> str:
    """Shorten at a space, so that no part of a secret is left where it cannot be recognised."""
    line = one_line(text, 200)
    return f"{line.rpartition(' ')[0]} …".lstrip() if line.endswith("…") else line


class StepTotals:
    """All that a receipt says of a run's steps, in memory that does not grow with them."""

    def __init__(self) -> None:
        self.steps = self.requests = 0
        self.spent = Usage()
        self.is_priced = True
        self.sandboxes = Counter[str]()
        self.lines = defaultdict[ListName, list[str]](list)
        self._outcomes = defaultdict[str, Counter[str | None]](Counter)
        self._ms = Counter[str]()

    def count(self, step: RunStep) -> None:
        self.steps += 1
        match step.kind:
            case "model_request":
                self._count_request(step.usage)
            case "tool_call":
                self._count_call(step)
            case "grant" | "protection":
                self._append(step.kind, step.label)

    def statistics(self) -> list[receipt.ToolStat]:
        return [
            receipt.ToolStat(
                tool, n.total(), n["ok"], n["error"], n["blocked"], n["interrupted"], self._ms[tool]
            )
            for tool, n in sorted(self._outcomes.items())
        ]

    def _count_request(self, usage: Usage | None) -> None:
        self.requests += 1
        self.spent = self.spent + usage if usage else self.spent
        self.is_priced &= bool(usage and usage.cost_usd is not None)

    def _count_call(self, call: RunStep) -> None:
        self._outcomes[call.name][call.outcome] += 1
        self._ms[call.name] += call.duration_ms
        if call.sandbox:
            self.sandboxes[call.sandbox] += 1
        line = f"{call.name} {call.label}"
        if call.outcome == "blocked":
            self._append("blocked", line)
        if call.approved:
            self._append("approved", line)
        if call.sandbox == UNSANDBOXED:
            self._append("outside", line)

    def _append(self, name: ListName, line: str) -> None:
        if len(self.lines[name]) < MAX_LISTED:
            self.lines[name].append(line.strip())
