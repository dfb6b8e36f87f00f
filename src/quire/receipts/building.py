"""Making a run's receipt from its steps."""

from msgspec.structs import replace

from quire.core.checks import redact_facts
from quire.core.text import KB, one_line
from quire.core.work import RunJudgement, WorkOrder
from quire.ledger.entries import Header
from quire.receipts import receipt
from quire.receipts.activity import MAX_LISTED, MAX_OUTPUT, MAX_TASK, ListName, RunSteps
from quire.receipts.redaction import ReceiptRedactor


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

    def listed(name: ListName) -> list[str]:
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
