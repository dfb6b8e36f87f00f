"""Drawing up a run's receipt from its activity."""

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
"""Of changed files, of checks, and of the calls in any list."""

_List = Literal["blocked", "approved", "outside", "grant", "protection"]


def account_of(
    activity: RunSteps, header: Header, ledger: receipt.LedgerPart, redact: Redactor
) -> receipt.RunReceipt:
    """Return the receipt of a run that has `opened`. Without an end, it was interrupted."""
    opened, closed = activity.opened, activity.closed
    assert opened
    tally = _Tally(activity)
    spent = tally.spent
    model, changed = activity.model or opened.model, closed.changed if closed else ()
    asked = opened.commission
    task = asked.task if asked else activity.task or "Summarise the conversation."
    parent = asked.parent_run if asked else None

    def listed(name: _List) -> list[str]:
        return list(map(redact, tally.lines[name]))

    return receipt.RunReceipt(
        run_id=opened.run,
        quire_version=opened.quire_version,
        project=header.cwd,
        task=redact(task, MAX_TASK),
        started_at=opened.at,
        ended_at=activity.last_at,
        identity=opened.identity,
        route=receipt.ReceiptRoute(model.target, model.runtime, model.name, model.window),
        lineage=receipt.Lineage(
            session_id=header.id,
            parent_session_id=asked.parent_session if asked else header.parent_session,
            previous_run_id=opened.previous_run,
            root_run_id=parent or opened.run,
            parent_run_id=parent,
            attempt=asked.attempt if asked else 0,
            depth=int(parent is not None),
        ),
        outcome=closed.status if closed else "interrupted",
        reason=redact(closed.reason, MAX_OUTPUT) if closed and closed.reason else None,
        output=redact(activity.output, MAX_OUTPUT),
        verification=closed.verification if closed else None,
        requests=tally.requests,
        tokens=receipt.Tokens(
            spent.input, spent.output, spent.cache_read, spent.cache_write, spent.reasoning
        ),
        cost_usd=spent.cost_usd if tally.is_priced else None,
        tools=tally.statistics(),
        safety=receipt.SafetyFacts(
            autonomy=opened.autonomy,
            blocked=listed("blocked"),
            approved=listed("approved"),
            granted=listed("grant"),
            protected=listed("protection"),
        ),
        sandbox=receipt.Confinement(
            network=opened.network,
            calls=dict(tally.sandboxes),
            outside=listed("outside"),
        ),
        tree=receipt.Trees(
            head=opened.head,
            before=activity.tree_before,
            after=closed.tree if closed else None,
            changed=list(changed[:MAX_LISTED]),
            changed_count=len(changed),
            written=sorted(set(changed).difference(closed.borrowed if closed else ()))[:MAX_LISTED],
        ),
        checks=[
            receipt.ReceiptCheck(redact(c.check, KB), c.passed, c.exit_code, c.at, c.tree)
            for c in activity.checks[-MAX_LISTED:]
        ],
        ledger=ledger,
        worker=_work(asked, activity.settlement, redact) if asked else None,
        worker_checks=tuple(
            replace(each, check=redact(each.check, KB))
            for each in (closed.worker_checks[-MAX_LISTED:] if closed else ())
        ),
    )


def _work(
    asked: WorkOrder, settlement: RunJudgement | None, redact: Redactor
) -> receipt.WorkerFacts:
    if settlement and settlement.detail:
        settlement = replace(settlement, detail=redact(settlement.detail, MAX_OUTPUT))
    return receipt.WorkerFacts(
        replace(asked, task=one_line(redact(asked.task, KB), 200)), settlement
    )


class _Tally:
    """Counts steps in one pass, since a long run's come from the disk."""

    def __init__(self, steps: Iterable[RunStep]) -> None:
        self.requests, self.spent, self.is_priced = 0, Usage(), True
        self.sandboxes = Counter[str]()
        self.lines = defaultdict[_List, list[str]](list)
        self._ended = defaultdict[str, Counter[str | None]](Counter)
        self._spent_ms = Counter[str]()
        for step in steps:
            match step.kind:
                case "model_request":
                    self._requested(step.usage)
                case "tool_call":
                    self._called(step)
                case "grant" | "protection":
                    self._list(step.kind, step.label)

    def statistics(self) -> list[receipt.ToolStat]:
        statistics = []
        for tool, own in sorted(self._ended.items()):
            counts = own["ok"], own["error"], own["blocked"], own["interrupted"]
            statistics.append(receipt.ToolStat(tool, own.total(), *counts, self._spent_ms[tool]))
        return statistics

    def _requested(self, usage: Usage | None) -> None:
        self.requests += 1
        self.spent = self.spent + usage if usage else self.spent
        self.is_priced &= bool(usage and usage.cost_usd is not None)

    def _called(self, call: RunStep) -> None:
        self._ended[call.name][call.outcome] += 1
        self._spent_ms[call.name] += call.duration_ms
        if call.sandbox:
            self.sandboxes[call.sandbox] += 1
        line = f"{call.name} {call.label}"
        if call.outcome == "blocked":
            self._list("blocked", line)
        if call.approved:
            self._list("approved", line)
        if call.sandbox == UNSANDBOXED:
            self._list("outside", line)

    def _list(self, name: _List, line: str) -> None:
        if len(self.lines[name]) < MAX_LISTED:
            self.lines[name].append(line.strip())
