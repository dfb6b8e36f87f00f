"""What an item's signed records show. One that does not verify adds to no count of usage."""

from collections.abc import Collection, Mapping
from typing import Any, get_args, get_type_hints

from quire.evals.metrics import Metrics, under
from quire.receipts.boundary import BoundaryVerdict
from quire.receipts.receipt import RunReceipt
from quire.receipts.verifying import verify_file
from quire.settings.paths import Paths
from quire.workflows.progress import LoopEnd

_OUTCOMES = {0: ("completed",), 1: ("failed", "stopped"), 137: ("interrupted",)}
"""By exit status. Any other is a signal that Quire has handled."""


class ItemReceipts:
    def __init__(self, paths: Paths) -> None:
        checked = [verify_file(paths, path) for path in paths.receipts.glob("*.json")]
        sound = [v for v in checked if all(point.holds for point in v.points)]
        self._count, self._are_sound = len(checked), len(sound) == len(checked)
        self._digests = {getattr(v.receipt, "run_id", ""): v.signed for v in sound}
        found = (v.receipt for v in sound if isinstance(v.receipt, RunReceipt))
        self._receipts = sorted(found, key=lambda receipt: receipt.started_at)
        self._roots = [r for r in self._receipts if not r.lineage.parent_run_id]
        self._named = {path.stem for path in paths.receipts.glob("*.json")}
        self._verdicts = [verify_file(paths, p) for p in paths.write_boundaries.glob("*/*.json")]

    @property
    def last(self) -> RunReceipt | None:
        return self._roots[-1] if self._roots else None

    @property
    def digest(self) -> str | None:
        signed = self._digests.get(self.last.run_id) if self.last else None
        return signed.digest if signed else None

    def metrics(self, runs: Collection[str], status: int | None, *, of_first: bool) -> Metrics:
        """`runs` are those that began. The exit `status` is that of the last, or the first."""
        spent, last = [r for r in self._receipts if r.requests], self.last
        is_measured = bool(spent) and self._are_sound and all(r.tokens.total for r in spent)
        found = under("receipt", count=self._count, sealed=bool(runs) and self._named >= set(runs))
        found |= under("receiptUsage", measured=is_measured) | self._boundaries()
        if is_measured:
            costs = [r.cost_usd for r in spent if r.cost_usd is not None]
            total = sum(r.tokens.total for r in spent)
            found |= under("receiptUsage", receiptCount=len(spent), totalTokens=total)
            found |= under("receiptUsage", costUsd=sum(costs) if len(costs) == len(spent) else None)
        if self._count:
            found |= under("receipt", integrityValid=self._are_sound, rootCount=len(self._roots))
            found |= self._workers()
        if last:
            is_clean = last.outcome == "completed" and not last.lineage.attempt
            is_checked = last.verification == "validation_evidence"
            found |= under("evidence", verification=last.verification)
            found |= under("evidence", firstPassSuccess=is_clean and is_checked)
        if last and status is not None:
            outcome = (self._roots[0] if of_first else last).outcome
            matches = outcome in _OUTCOMES.get(status, ("cancelled",))
            found |= under("receipt", outcomeMatchesExit=matches)
        return found

    def loops(self, summary: Mapping[str, Any]) -> Metrics:
        """Hold what a fleet says of its loops against the receipts."""
        if not (loops := summary.get("loops")):
            return {}
        repairs, reasons = (
            sum(each["repairs"] for each in loops),
            [each["reason"] for each in loops],
        )
        return under(
            "loop",
            count=len(loops),
            attemptsSpent=sum(each["attempts"] for each in loops),
            repairsSpent=repairs,
            resolved=all(each["resolved"] for each in loops),
            reasonDeclared=set(reasons) <= set(get_args(get_type_hints(LoopEnd)["reason"])),
            reasonExhausted="loop_bound_exhausted" in reasons,
            unneededNodes=len(summary["unneeded"]),
            skippedNodes=len(summary["skipped"]),
            receiptsMatchRepairs=self._workers()["receipt.recoveryCount"] == repairs,
        )

    def _workers(self) -> Metrics:
        works = [receipt.worker for receipt in self._receipts if receipt.worker]
        asked = [work.commission for work in works if not work.commission.attempt]
        agents = [each.agent for each in asked if each.origin == "agent"]
        attested = sum(bool(work.settlement and work.settlement.attestation) for work in works)
        return {
            **under("receipt", recoveryCount=sum(each.role == "recovery" for each in asked)),
            **under("dispatch", count=len(agents), scoutCount=agents.count("scout")),
            **under("process", attestedWorkers=attested),
        }

    def _boundaries(self) -> Metrics:
        if not self._verdicts:
            return {}
        sound = (verdict.receipt for verdict in self._verdicts if not verdict.faults)
        verdicts = [each for each in sound if isinstance(each, BoundaryVerdict)]
        return under(
            "boundary",
            verdictCount=len(self._verdicts),
            verdictSealed=len(verdicts) == len(self._verdicts),
            violationsDetected=sum(len(each.violations) for each in verdicts),
            violationsRolledBack=sum(len(each.rolled_back) for each in verdicts),
            rollbackIncomplete=sum(each.status == "rollback-incomplete" for each in verdicts),
        )
