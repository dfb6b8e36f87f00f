"""Receipts and verdicts as rows of a label and its text, for any front end."""

from collections.abc import Iterator, Sequence

from quire.core.text import counted, dollars, listed, one_line
from quire.core.work import RunJudgement, WorkOrder
from quire.ledger.entries import WorkerCheck
from quire.receipts.boundary import BoundaryVerdict
from quire.receipts.commits.receipt import CommitCheck, CommitReceipt
from quire.receipts.receipt import ReceiptCheck, RunReceipt
from quire.receipts.verifying import ReceiptVerdict, Statement

VERIFICATION = {
    "no_mutation": "no change",
    "validation_evidence": "checked",
    "unvalidated_mutation": "not checked",
    None: "unknown",
}
_MARKS = {True: "ok", False: "FAILED", None: "skipped"}


def verdict_rows(verdict: ReceiptVerdict) -> list[list[str]]:
    return [[point.aspect, _MARKS[point.holds], point.text] for point in verdict.points]


def receipt_rows(receipt: Statement) -> list[list[str]]:
    if isinstance(receipt, BoundaryVerdict):
        rows = _of_boundary(receipt)
    else:
        rows = _of_run(receipt) if isinstance(receipt, RunReceipt) else _of_commit(receipt)
    return [[label, text] for label, text in rows if text]


def _of_boundary(verdict: BoundaryVerdict) -> Iterator[tuple[str, str | None]]:
    yield "window", f"{verdict.window} of {verdict.root_id}"
    yield "steps", _some(verdict.step_ids)
    yield "allowed", _some(verdict.allow) or "nothing"
    yield "changed", _some(verdict.changed_paths)
    yield "status", verdict.status
    yield from ((each.action, each.path) for each in verdict.rolled_back)
    yield from (("kept in", folder) for folder in verdict.kept)
    yield from (("left", f"{each.path} ({each.reason})") for each in verdict.unrecoverable)


def _of_run(run: RunReceipt) -> Iterator[tuple[str, str | None]]:
    who, tree, tokens, job = run.identity, run.tree, run.tokens, run.identity.job
    yield "run", f"{run.run_id}, in session {run.lineage.session_id}"
    yield "task", one_line(run.task, 300)
    yield "outcome", ": ".join(filter(None, (run.outcome, one_line(run.reason or "", 300))))
    if work := run.worker:
        asked, end = work.commission, work.settlement
        yield (
            "worker",
            f"{asked.agent} as {asked.role}, attempt {asked.attempt}, of batch {asked.batch}",
        )
        yield (
            "settled",
            f"{end.outcome}; {end.contract} {end.conformance}, quality {end.quality}"
            if end
            else None,
        )
        yield from _whereabouts(asked, end)
    yield "time", f"{run.started_at} to {run.ended_at}"
    yield "where", f"{who.user}@{who.host}:{run.project}"
    yield "job", f"{job.scheduler} {job.id}" if job else None
    yield "model", f"{run.route.target}/{run.route.model}" if run.route.target else ""
    used = f"{tokens.prompt:,} in ({tokens.cache_read:,} cached), {tokens.output:,} out"
    yield "tokens", f"{used}, in {counted(run.requests, 'request')}"
    yield "cost", dollars(run.cost_usd)
    yield "tools", ", ".join(f"{each.count} {each.tool}" for each in run.tools)
    yield "autonomy", run.safety.autonomy
    yield "sandbox", ", ".join(f"{count} {name}" for name, count in run.sandbox.calls.items())
    yield "outside", _some(run.sandbox.outside)
    yield "blocked", _some(run.safety.blocked)
    yield "approved", _some(run.safety.approved)
    yield "tree", tree.before and f"{tree.before[:12]} to {(tree.after or 'unknown')[:12]}"
    files = f"{counted(tree.changed_count, 'file')}, {VERIFICATION[run.verification]}"
    yield "changed", f"{files}: {_some(tree.changed)}" if tree.changed else ""
    for check in run.checks[-10:]:
        yield "check", _check(check) + (f", on {check.tree.before[:12]}" if check.tree else "")
    for theirs in run.worker_checks[-10:]:
        yield "check", f"{_check(theirs)}, on {theirs.tree[:12]}, in run {theirs.run_id}"
    yield "ledger", f"sha256:{run.ledger.sha256}"


def _whereabouts(asked: WorkOrder, end: RunJudgement | None) -> Iterator[tuple[str, str]]:
    facts = [asked.node.id]
    if end and asked.node.kind != "local":
        facts += [f"host {end.attestation.host}"] if end.attestation else []
        if end.slurm_job:
            facts.append(f"Slurm job {end.slurm_job}")
    yield "node", ", ".join(facts)
    for hop in asked.reroutes:
        yield "rerouted", f"from {hop.from_node} to {hop.to_node}, as {hop.reason}. {hop.files}"


def _of_commit(receipt: CommitReceipt) -> Iterator[tuple[str, str | None]]:
    yield "sealed", receipt.sealed_at
    yield "tree", receipt.tree
    yield from (("trailer", trailer) for trailer in receipt.trailers)
    for run in receipt.runs:
        did = "wrote part of it" if run.authored else "checked it"
        yield "run", f"{run.run_id} ({run.model or 'a command'}) {did}"
    yield from (
        ("check", _check(check)) for check in filter(None, (*receipt.checks, receipt.review))
    )


def _check(check: ReceiptCheck | CommitCheck | WorkerCheck) -> str:
    code = None if isinstance(check, WorkerCheck) else check.exit_code
    status = "" if code is None else f" (exit {code})"
    return f"{'passed' if check.passed else 'FAILED'}{status}: {one_line(check.check, 200)}"


def _some(items: Sequence[str]) -> str:
    return listed([one_line(item, 80) for item in items], 5)
