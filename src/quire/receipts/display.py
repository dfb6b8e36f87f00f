"""Receipts and verdicts as rows of a label and its text, for any front end."""

from collections.abc import Iterator, Sequence

from quire.core.text import format_count, format_dollars, format_list, one_line
from quire.core.work import RunJudgement, WorkOrder
from quire.ledger.entries import WorkerCheck
from quire.receipts.receipt import (
    BoundaryVerdict,
    CommitCheck,
    CommitReceipt,
    ReceiptCheck,
    RunReceipt,
)
from quire.receipts.verifying import ReceiptVerdict, Statement

VERIFICATION_LABELS = {
    "no_mutation": "no change",
    "validation_evidence": "checked",
    "unvalidated_mutation": "not checked",
    None: "unknown",
}
_MARKS = {True: "ok", False: "FAILED", None: "skipped"}


def verdict_rows(verdict: ReceiptVerdict) -> list[list[str]]:
    return [[point.aspect, _MARKS[point.holds], point.text] for point in verdict.aspects]


def receipt_rows(receipt: Statement) -> list[list[str]]:
    if isinstance(receipt, BoundaryVerdict):
        rows = _boundary_rows(receipt)
    else:
        rows = _run_rows(receipt) if isinstance(receipt, RunReceipt) else _commit_rows(receipt)
    return [[label, text] for label, text in rows if text]


def _boundary_rows(verdict: BoundaryVerdict) -> Iterator[tuple[str, str | None]]:
    yield "window", f"{verdict.window} of {verdict.root_id}"
    yield "steps", _short_list(verdict.step_ids)
    yield "allowed", _short_list(verdict.allow) or "nothing"
    yield "changed", _short_list(verdict.changed_paths)
    yield "status", verdict.status
    yield from ((each.action, each.path) for each in verdict.rolled_back)
    yield from (("kept in", folder) for folder in verdict.kept)
    yield from (("left", f"{each.path} ({each.reason})") for each in verdict.unrecoverable)


def _run_rows(run: RunReceipt) -> Iterator[tuple[str, str | None]]:
    tree = run.tree
    tokens = run.tokens
    job = run.identity.job
    yield "run", f"{run.run_id}, in session {run.lineage.session_id}"
    yield "task", one_line(run.task, 300)
    yield "outcome", ": ".join(filter(None, (run.outcome, one_line(run.reason or "", 300))))
    if work := run.worker:
        order = work.commission
        settlement = work.settlement
        role = f"{order.agent} as {order.role}"
        yield "worker", f"{role}, attempt {order.attempt}, of batch {order.batch}"
        if settlement:
            quality = f"quality {settlement.quality}"
            yield (
                "settled",
                f"{settlement.outcome}; {settlement.contract} {settlement.conformance}, {quality}",
            )
        yield from _node_rows(order, settlement)
    yield "time", f"{run.started_at} to {run.ended_at}"
    yield "where", f"{run.identity.user}@{run.identity.host}:{run.project}"
    yield "job", f"{job.scheduler} {job.id}" if job else None
    yield "model", f"{run.route.target}/{run.route.model}" if run.route.target else ""
    used = f"{tokens.prompt:,} in ({tokens.cache_read:,} cached), {tokens.output:,} out"
    yield "tokens", f"{used}, in {format_count(run.requests, 'request')}"
    yield "cost", format_dollars(run.cost_usd, run.cost_estimated)
    yield "tools", ", ".join(f"{each.count} {each.tool}" for each in run.tools)
    yield "autonomy", run.safety.autonomy
    yield "sandbox", ", ".join(f"{count} {name}" for name, count in run.sandbox.calls.items())
    yield "outside", _short_list(run.sandbox.outside)
    yield "blocked", _short_list(run.safety.blocked)
    yield "approved", _short_list(run.safety.approved)
    yield "tree", tree.before and f"{tree.before[:12]} to {(tree.after or 'unknown')[:12]}"
    files = f"{format_count(tree.changed_count, 'file')}, {VERIFICATION_LABELS[run.verification]}"
    yield "changed", f"{files}: {_short_list(tree.changed)}" if tree.changed else ""
    yield "tests", _changed_tests(tree.changed_tests)
    for check in run.checks[-10:]:
        yield "check", _check_text(check) + (f", on {check.tree.before[:12]}" if check.tree else "")
    for by_worker in run.worker_checks[-10:]:
        yield (
            "check",
            f"{_check_text(by_worker)}, on {by_worker.tree[:12]}, in run {by_worker.run_id}",
        )
    yield "ledger", f"sha256:{run.ledger.sha256}"


def _node_rows(order: WorkOrder, settlement: RunJudgement | None) -> Iterator[tuple[str, str]]:
    facts = [order.node.id]
    if settlement and order.node.kind != "local":
        facts += [f"host {settlement.attestation.host}"] if settlement.attestation else []
        if settlement.slurm_job:
            facts.append(f"Slurm job {settlement.slurm_job}")
    yield "node", ", ".join(facts)
    for hop in order.reroutes:
        yield (
            "rerouted",
            f"from {hop.from_node} to {hop.to_node}, as {hop.reason}. {hop.file_summary}",
        )


def _commit_rows(receipt: CommitReceipt) -> Iterator[tuple[str, str | None]]:
    yield "sealed", receipt.sealed_at
    yield "tree", receipt.tree
    yield from (("trailer", trailer) for trailer in receipt.trailers)
    for run in receipt.runs:
        did = "wrote part of it" if run.authored else "checked it"
        yield "run", f"{run.run_id} ({run.model or 'a command'}) {did}"
    for check in filter(None, (*receipt.checks, receipt.review)):
        yield "check", _check_text(check)
    yield "tests", _changed_tests(receipt.changed_tests)


def _changed_tests(paths: Sequence[str]) -> str:
    return f"tests or tolerances were changed in {_short_list(paths)}" if paths else ""


def _check_text(check: ReceiptCheck | CommitCheck | WorkerCheck) -> str:
    code = None if isinstance(check, WorkerCheck) else check.exit_code
    status = "" if code is None else f" (exit {code})"
    counts = check.facts.scope != "none"
    limit = "not the whole suite" if counts else "it does not count"
    caveat = check.facts.caveat and f"{limit}, as {check.facts.caveat}"
    verdict = "FAILED" if not check.passed else "passed" if counts else "not counted"
    facts = "; ".join(filter(None, (check.facts.summary, caveat)))
    found = f" ({one_line(facts, 600)})" if facts else ""
    return f"{verdict}{status}: {one_line(check.check, 200)}{found}"


def _short_list(items: Sequence[str]) -> str:
    return format_list([one_line(item, 80) for item in items], 5)
