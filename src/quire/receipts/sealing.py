"""Sealing: signing the receipt of a run that has ended, or whose owner has died."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from quire.core.errors import QuireError, error_sentence
from quire.receipts.activity import LedgerSpan, PrefixDigest, RunSteps, build_receipt
from quire.receipts.envelope import sign
from quire.receipts.index import append_to_index, receipt_path, row_of
from quire.receipts.keys import signing_key
from quire.receipts.open_runs import OpenRun, open_runs
from quire.receipts.receipt import LedgerPart, RunReceipt
from quire.receipts.redaction import ReceiptRedactor
from quire.receipts.trace import try_write_run
from quire.settings.paths import Paths
from quire.storage.saving import file_lock, save_atomically


class Sealer:
    """Signer of run receipts.

    A run that cannot be sealed is tried again once its owner has gone.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._digests: dict[Path, PrefixDigest] = {}

    def seal(self, keys: Collection[str], own: OpenRun | None = None) -> list[str]:
        """Seal the caller's run and each abandoned one. Return what went wrong."""
        faults: list[str] = []
        abandoned = (run for run in open_runs(self._paths, faults) if run.is_abandoned(self._paths))
        for run in filter(None, (own, *abandoned)):
            try:
                self._seal(run, ReceiptRedactor(keys))
            except (QuireError, OSError) as error:
                cause = error_sentence(error)
                faults.append(f"Run {run.id} has no receipt yet: {cause}")
        return faults

    def draft(self, run: OpenRun, redact: ReceiptRedactor) -> tuple[RunReceipt, RunSteps] | None:
        """Return a run's unsigned receipt and its steps so far, or None if the ledger lacks it."""
        ledger = self._paths.sessions / run.ledger
        if not ledger.exists():
            return None
        steps = RunSteps(span := LedgerSpan(ledger, run.offset))
        if steps.opened is None or steps.opened.run != run.id:
            return None
        digest = self._digests.setdefault(ledger, PrefixDigest(ledger)).up_to(span.end)
        part = LedgerPart(run.ledger, run.offset, span.end, digest)
        redact.search_folder(Path(span.header.cwd))
        return build_receipt(steps, span.header, part, redact), steps

    def _seal(self, run: OpenRun, redact: ReceiptRedactor) -> None:
        paths = self._paths
        marker = paths.running / f"{run.id}.json"
        path = receipt_path(paths, run.id)
        with file_lock(marker):
            if not path.exists() and (drafted := self.draft(run, redact)):
                receipt, steps = drafted
                envelope, signed = sign(receipt, signing_key(paths))
                path.parent.mkdir(mode=0o700, exist_ok=True)
                save_atomically(path, envelope)
                with suppress(OSError):  # the index is rebuilt when it is next read
                    append_to_index(paths, row_of(receipt, signed))
                try_write_run(paths.trace, receipt, signed.digest, steps)
            marker.unlink(missing_ok=True)
