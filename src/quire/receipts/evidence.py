"""The evidence on a run, and findings: tagged facts that a reviewer should notice."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from msgspec.structs import replace

from quire.core.checks import is_build_or_lint
from quire.core.effects import Runs
from quire.core.records import Record
from quire.core.text import format_count, format_list, one_line
from quire.ledger.audit import AuditRecord, read_audit_records
from quire.ledger.entries import Entry, ToolReturned, WorkerCheck
from quire.receipts.archive import span_of
from quire.receipts.divergence import diverged_fields
from quire.receipts.ledger_span import LedgerSpan
from quire.receipts.receipt import ReceiptCheck, ReceiptPart, RunReceipt
from quire.receipts.verifying import ReceiptVerdict, verify_file
from quire.settings.paths import Paths

Severity = Literal["info", "warn"]
_Notice = tuple[Severity, str, str]

_CAUSES = {
    "tool-loop": r"kept repeating|has used its \d+ calls",
    "auth-failure": r"answered 40[13]|quire auth",
    "context-overflow": r"(?i)context|window|does not fit",
    "timeout": r"was silent for",
    "wrong-runtime": r"Check (its|the target's) url|does not support tools",
    "provider-transient": r"answered (408|429|5\d\d)|Cannot reach|connection to .* broke",
}
"""Tags, by a pattern for why a run did not complete. The first that matches is given."""
_SYMPTOMS = {
    "missing-dependency": r"command not found|No module named|Could NOT find|cannot find -l"
    r"|\.h(pp)?: No such file|Cannot open module file",
    "timeout": r"stopped after [\d.]+ s; to allow longer",
    "cwd-missing": r"^/.* (is not a folder|does not exist)\.$",
    "protected-artifact": r"\[rule [^]]*protectedArtifact",
    "destructive-cleanup": r"\[rule damage-control:",
}
"""Tags, by a pattern for the text of a command that failed, or of a call that was blocked."""
_BUILDS = re.compile(r"build\b|npm run build\b")


class EvidenceFinding(ReceiptPart, frozen=True):
    """One fact about a run, under a tag that can be counted."""

    id: str
    severity: Severity
    tag: str
    run_id: str
    message: str


def findings_of(
    run: str, verdict: ReceiptVerdict, entries: Iterable[Entry] | None, audited: int
) -> list[EvidenceFinding]:
    """List a run's findings. `entries` is None without its session; `audited` counts decisions."""
    notices: list[_Notice] = [("warn", "receipt-integrity", fault) for fault in verdict.faults]
    if isinstance(receipt := verdict.receipt, RunReceipt):
        notices += _outcome_notices(receipt)
        notices += _check_notices(receipt)
        notices += _symptom_notices(entries or ())
        notices += _safety_notices(receipt)
        notices += _link_notices(receipt, verdict, entries is not None, audited)
    return [
        EvidenceFinding(f"{run}-{number}", severity, tag, run, message)
        for number, (severity, tag, message) in enumerate(notices, start=1)
    ]


def _outcome_notices(run: RunReceipt) -> Iterator[_Notice]:
    if run.outcome != "completed":
        reason = run.reason or ""
        tag = next(
            (tag for tag, pattern in _CAUSES.items() if re.search(pattern, reason)), "unknown"
        )
        if run.worker and (end := run.worker.settlement) and end.outcome == "timed_out":
            tag = "timeout"
        yield "warn", tag, f"The run's outcome is `{run.outcome}`. {one_line(reason, 400)}".strip()


def _check_notices(run: RunReceipt) -> Iterator[_Notice]:
    checks: list[ReceiptCheck | WorkerCheck] = [*run.checks, *run.worker_checks]
    latest = {check.check: check.passed for check in checks}
    for name in dict.fromkeys(check.check for check in checks if not check.passed):
        tag = "build-failure" if _BUILDS.match(name) else "test-failure"
        named = one_line(name, 120)
        if latest[name] or run.verification == "validation_evidence":
            yield "info", tag, f"`{named}` failed, and a later check passed."
        else:
            yield "warn", tag, f"`{named}` failed."
    files = format_count(run.tree.changed_count, "file")
    if run.verification == "unvalidated_mutation":
        yield "warn", "no-validation", f"{files} changed, and no check passed afterwards."
    elif (
        run.verification == "validation_evidence" and checks and all(map(is_build_or_lint, checks))
    ):
        yield "warn", "proxy-validation", f"{files} changed, and only a build or a linter ran."


def _symptom_notices(entries: Iterable[Entry]) -> Iterator[_Notice]:
    first: dict[str, str] = {}
    for entry in entries:
        if not isinstance(entry, ToolReturned) or entry.outcome == "ok":
            continue
        if entry.outcome == "blocked" or any(isinstance(each, Runs) for each in entry.effects):
            for line in entry.message.text.splitlines():
                for tag in (tag for tag, pattern in _SYMPTOMS.items() if re.search(pattern, line)):
                    first.setdefault(tag, f"{entry.message.tool_name}: {one_line(line, 300)}")
    return (("warn", tag, message) for tag, message in first.items())


def _safety_notices(run: RunReceipt) -> Iterator[_Notice]:
    lists: list[tuple[Severity, str, str, Sequence[str]]] = [
        ("warn", "blocked-tool", "Blocked", run.safety.blocked),
        ("warn", "escalation", "Ran with no sandbox", run.sandbox.outside),
        ("info", "escalation", "Approved by the user", run.safety.approved),
        ("info", "protected-artifact", "Protected", run.safety.protected),
    ]
    for severity, tag, heading, items in lists:
        if items:
            yield severity, tag, f"{heading}: {format_list([f'`{each}`' for each in items], 5)}."


def _link_notices(
    run: RunReceipt, verdict: ReceiptVerdict, has_session: bool, audited: int
) -> Iterator[_Notice]:
    session = run.lineage.session_id
    if not has_session:
        yield "warn", "session-missing", f"Session {session} is not on this machine."
    elif any(point.aspect == "ledger" and not point.holds for point in verdict.aspects):
        yield "warn", "best-effort-link", "The entries are from a ledger that has been changed."
    else:
        yield "info", "session-linked", f"The entries are from session {session}."
    if audited:
        yield "info", "audit-linked", f"The audit log has {format_count(audited, 'decision')}."
    elif run.tools:
        yield "warn", "audit-missing", "The audit log has no decision on this run's calls."


def _with_diverged_fields(paths: Paths, path: Path, verdict: ReceiptVerdict) -> ReceiptVerdict:
    """Add, to the fault of a changed receipt or ledger, the fields in which the two differ."""
    aspects = []
    for each in verdict.aspects:
        is_changed = each.holds is False and each.aspect in ("signature", "ledger")
        names = diverged_fields(paths, path) if is_changed else []
        listed = format_list([f"`{one_line(name, 80)}`" for name in names], 12)
        text = f"{each.text} The receipt and the ledger differ in {listed}."
        aspects.append(replace(each, text=text) if names else each)
    return replace(verdict, aspects=aspects)


class RunEvidence(Record, frozen=True):
    """All that is known of one sealed run. If its signature fails, only `findings` is filled."""

    path: Path
    verdict: ReceiptVerdict
    receipt: RunReceipt | None
    span: LedgerSpan | None
    decisions: list[AuditRecord]
    findings: list[EvidenceFinding]

    @classmethod
    def load(cls, paths: Paths, path: Path) -> Self:
        verdict = _with_diverged_fields(paths, path, verify_file(paths, path))
        span = None
        decisions = []
        if run := verdict.receipt if isinstance(verdict.receipt, RunReceipt) else None:
            span = span_of(paths, run)
            session = run.lineage.session_id
            decisions = list(read_audit_records(paths.audit, session, run.started_at, run.ended_at))
        findings = findings_of(path.stem, verdict, span, len(decisions))
        return cls(path, verdict, run, span, decisions, findings)
