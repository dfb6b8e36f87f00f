"""A run's part of the ledger, folded into steps and then into a receipt."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.core.checks import CheckFacts, redact_facts
from quire.core.effects import Runs
from quire.core.messages import AssistantMessage, Text, ToolCall, Usage, UserMessage
from quire.core.model import ModelInfo
from quire.core.records import Record, timestamp, to_json
from quire.core.text import KB, clip_line, one_line
from quire.core.work import RunJudgement, WorkOrder
from quire.ledger import entries
from quire.ledger.entries import UNSANDBOXED, Entry, Header, TurnClosed, TurnOpened
from quire.ledger.reader import parse_entry, parse_header
from quire.receipts import receipt
from quire.receipts.redaction import ReceiptRedactor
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

_ListName = Literal["blocked", "approved", "outside", "grant", "protection"]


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


class LedgerSpan:
    """One run's entries, in file order, from byte `start` to the run's end or to `limit`."""

    def __init__(self, ledger: Path, start: int, limit: int | None = None) -> None:
        self._ledger = ledger
        self._start = start
        self._limit = limit
        self._is_closed = False
        self.end = start
        """Where the entries that have been read end."""
        with ledger.open("rb") as file:
            self.header = parse_header(file.readline(), ledger)

    def lines(self) -> Iterator[tuple[bytes, Entry]]:
        return self._lines_between(self._start, self._limit)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.lines())

    def unread(self, limit: int | None = None) -> Iterator[Entry]:
        """Yield the entries after `end`. While the ledger is written, `limit` must end a line."""
        rest = () if self._is_closed else self._lines_between(self.end, limit)
        return (entry for _, entry in rest)

    def _lines_between(self, start: int, limit: int | None) -> Iterator[tuple[bytes, Entry]]:
        with self._ledger.open("rb", 64 * KB) as file:
            at = self.end = file.seek(start)
            for line in file:
                at += len(line)
                if limit is not None and at > limit:
                    return
                try:
                    entry = parse_entry(line)
                except (ValueError, RecursionError):  # a crash tore it
                    continue
                if isinstance(entry, TurnOpened) and self.end > self._start:
                    return
                self.end = at
                self._is_closed = isinstance(entry, TurnClosed)
                yield line, entry
                if self._is_closed:
                    return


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


def build_receipt(
    steps: RunSteps, header: Header, ledger: receipt.LedgerPart, redact: ReceiptRedactor
) -> receipt.RunReceipt:
    """Return the receipt of a run that has `opened`. A run with no end was interrupted."""
    opened = steps.opened
    closed = steps.closed
    assert opened
    totals = steps.totals
    spent = totals.spent
    model = steps.model or opened.model
    changed = closed.changed if closed else ()
    order = opened.commission
    task = order.task if order else steps.task or "Summarise the conversation."
    parent = order.parent_run if order else None

    def listed(name: _ListName) -> list[str]:
        return list(map(redact, totals.lines[name]))

    return receipt.RunReceipt(
        run_id=opened.run,
        quire_version=opened.quire_version,
        project=opened.root or header.cwd,
        task=redact(task, MAX_TASK),
        started_at=opened.at,
        ended_at=steps.last_at,
        identity=opened.identity,
        route=receipt.ReceiptRoute(model.target, model.runtime, model.name, model.window),
        lineage=receipt.Lineage(
            session_id=header.id,
            parent_session_id=order.parent_session if order else header.parent_session,
            previous_run_id=opened.previous_run,
            root_run_id=parent or opened.run,
            parent_run_id=parent,
            attempt=order.attempt if order else 0,
            depth=int(parent is not None),
        ),
        outcome=closed.status if closed else "interrupted",
        reason=redact(closed.reason, MAX_OUTPUT) if closed and closed.reason else None,
        output=redact(steps.output, MAX_OUTPUT),
        verification=closed.verification if closed else None,
        requests=totals.requests,
        tokens=receipt.Tokens(
            spent.input, spent.output, spent.cache_read, spent.cache_write, spent.reasoning
        ),
        cost_usd=spent.cost_usd if totals.is_priced else None,
        cost_estimated=spent.estimated,
        tools=totals.statistics(),
        safety=receipt.SafetyFacts(
            autonomy=opened.autonomy,
            blocked=listed("blocked"),
            approved=listed("approved"),
            granted=listed("grant"),
            protected=listed("protection"),
        ),
        sandbox=receipt.Confinement(
            network=opened.network,
            calls=dict(totals.sandboxes),
            outside=listed("outside"),
        ),
        tree=receipt.Trees(
            head=opened.head,
            before=steps.snapshot.tree if steps.snapshot else None,
            after=closed.tree if closed else None,
            changed=list(changed[:MAX_LISTED]),
            changed_count=len(changed),
            written=sorted(set(changed).difference(closed.borrowed if closed else ()))[:MAX_LISTED],
            changed_tests=list(steps.snapshot.changed_tests if steps.snapshot else ()),
        ),
        checks=[
            receipt.ReceiptCheck(
                redact(c.check, KB),
                c.passed,
                c.exit_code,
                c.at,
                c.tree,
                redact_facts(c.facts, redact),
            )
            for c in steps.checks[-MAX_LISTED:]
        ],
        ledger=ledger,
        worker=_worker_facts(order, steps.settlement, redact) if order else None,
        worker_checks=tuple(
            replace(each, check=redact(each.check, KB), facts=redact_facts(each.facts, redact))
            for each in (closed.worker_checks[-MAX_LISTED:] if closed else ())
        ),
    )


def _worker_facts(
    order: WorkOrder, settlement: RunJudgement | None, redact: ReceiptRedactor
) -> receipt.WorkerFacts:
    if settlement and settlement.detail:
        settlement = replace(settlement, detail=redact(settlement.detail, MAX_OUTPUT))
    return receipt.WorkerFacts(
        replace(order, task=one_line(redact(order.task, KB), 200)), settlement
    )


class StepTotals:
    """All that a receipt says of a run's steps, in memory that does not grow with them."""

    def __init__(self) -> None:
        self.steps = self.requests = 0
        self.spent = Usage()
        self.is_priced = True
        self.sandboxes = Counter[str]()
        self.lines = defaultdict[_ListName, list[str]](list)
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

    def _append(self, name: _ListName, line: str) -> None:
        if len(self.lines[name]) < MAX_LISTED:
            self.lines[name].append(line.strip())
