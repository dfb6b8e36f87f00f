"""The building of a run's receipt from its steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from quire.core.messages import Usage
from quire.core.text import KB, one_line
from quire.core.work import RunJudgement, WorkOrder
from quire.ledger.entries import UNSANDBOXED, Header
from quire.receipts import receipt
from quire.receipts.activity import RunStep, RunSteps
from quire.receipts.redaction import Redactor

MAX_TASK = 64 * KB
MAX_OUTPUT = 8 * KB
MAX_LISTED = 1_000
"""The most changed files, checks or calls that one list of a receipt holds."""

_ListName = Literal["blocked", "approved", "outside", "grant", "protection"]


def build_receipt(
    steps: RunSteps, header: Header, ledger: receipt.LedgerPart, redact: Redactor
) -> receipt.RunReceipt:
    """Return the receipt of a run that has `opened`. A run with no end was interrupted."""
    opened = steps.opened
    closed = steps.closed
    assert opened
    totals = _StepTotals(steps)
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
        project=header.cwd,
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
            before=steps.tree_before,
            after=closed.tree if closed else None,
            changed=list(changed[:MAX_LISTED]),
            changed_count=len(changed),
            written=sorted(set(changed).difference(closed.borrowed if closed else ()))[:MAX_LISTED],
        ),
        checks=[
            receipt.ReceiptCheck(redact(c.check, KB), c.passed, c.exit_code, c.at, c.tree)
            for c in steps.checks[-MAX_LISTED:]
        ],
        ledger=ledger,
        worker=_worker_facts(order, steps.settlement, redact) if order else None,
        worker_checks=tuple(
            replace(each, check=redact(each.check, KB))
            for each in (closed.worker_checks[-MAX_LISTED:] if closed else ())
        ),
    )


def _worker_facts(
    order: WorkOrder, settlement: RunJudgement | None, redact: Redactor
) -> receipt.WorkerFacts:
    if settlement and settlement.detail:
        settlement = replace(settlement, detail=redact(settlement.detail, MAX_OUTPUT))
    return receipt.WorkerFacts(
        replace(order, task=one_line(redact(order.task, KB), 200)), settlement
    )


class _StepTotals:
    """Totals of a run's steps, counted in one pass since a long run's are read from disk."""

    def __init__(self, steps: Iterable[RunStep]) -> None:
        self.requests = 0
        self.spent = Usage()
        self.is_priced = True
        self.sandboxes = Counter[str]()
        self.lines = defaultdict[_ListName, list[str]](list)
        self._outcomes = defaultdict[str, Counter[str | None]](Counter)
        self._ms = Counter[str]()
        for step in steps:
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
