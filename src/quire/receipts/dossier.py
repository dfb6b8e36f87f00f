"""All that is known of one sealed run."""

from pathlib import Path
from typing import Self

from quire.core.records import Record
from quire.ledger.audit import AuditRecord, audited
from quire.receipts.activity import LedgerSpan
from quire.receipts.archive import span_of
from quire.receipts.findings import EvidenceFinding, findings_of
from quire.receipts.receipt import RunReceipt
from quire.receipts.verifying import ReceiptVerdict, verify_file
from quire.settings.paths import Paths


class RunEvidence(Record, frozen=True):
    """All that is known of one sealed run. If its signature fails, only `findings` is filled."""

    path: Path
    verdict: ReceiptVerdict
    receipt: RunReceipt | None
    span: LedgerSpan | None
    decisions: list[AuditRecord]
    findings: list[EvidenceFinding]

    @classmethod
    def of(cls, paths: Paths, path: Path) -> Self:
        verdict = verify_file(paths, path)
        span = None
        decisions = []
        if run := verdict.receipt if isinstance(verdict.receipt, RunReceipt) else None:
            span = span_of(paths, run)
            session = run.lineage.session_id
            decisions = list(audited(paths.audit, session, run.started_at, run.ended_at))
        findings = findings_of(path.stem, verdict, span, len(decisions))
        return cls(path, verdict, run, span, decisions, findings)
