"""Sealing: signing the receipt of a run that has ended, or whose owner has died."""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from quire.core.errors import QuireError, error_sentence
from quire.receipts.activity import RunSteps
from quire.receipts.building import build_receipt
from quire.receipts.envelope import sign
from quire.receipts.index import append_to_index, receipt_path, row_of
from quire.receipts.keys import signing_key
from quire.receipts.ledger_span import LedgerSpan, PrefixDigest
from quire.receipts.open_runs import OpenRun, open_runs
from quire.receipts.receipt import LedgerPart, RunReceipt
from quire.receipts.redaction import ReceiptRedactor
from quire.receipts.trace import try_write_run
from quire.settings.paths import Paths
from quire.storage.saving import file_lock, save_atomically

MAX_TRACED_STEPS = 2_000
"""A longer run is left for the trace's next reader to add, so that its end stays quick."""


class Sealer:
    """Signer of run receipts, for one thread at a time.

    A run that cannot be sealed is tried again once its owner has gone.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._digests: dict[str, PrefixDigest] = {}
        self._followed: dict[str, tuple[LedgerSpan, RunSteps]] = {}

    def follow(self, run: OpenRun, limit: int) -> None:
        """Read a run in progress as far as byte `limit`, so that sealing reads only the rest."""
        with suppress(QuireError, OSError):  # sealing then starts afresh, and says what is wrong
            if not (followed := self._followed.pop(run.id, None)):
                signing_key(self._paths)  # which a new installation takes a while to make
                ReceiptRedactor()("")  # which compiles its patterns
            span, steps = followed or self._start(run, MAX_TRACED_STEPS)
            steps.extend(span.unread(limit))
            self._digest(run, span)
            self._followed[run.id] = span, steps

    def seal(self, keys: Collection[str], own: OpenRun | None = None) -> list[str]:
        """Seal the caller's run and each abandoned one. Return what went wrong."""
        faults: list[str] = []
        others = (run for run in open_runs(self._paths, faults) if run != own)
        abandoned = (run for run in others if run.is_abandoned(self._paths))
        for run in filter(None, (own, *abandoned)):
            try:
                self._seal(run, ReceiptRedactor(keys))
            except (QuireError, OSError) as error:
                cause = error_sentence(error)
                faults.append(f"Run {run.id} has no receipt yet: {cause}")
        return faults

    def draft(
        self, run: OpenRun, redact: ReceiptRedactor, most_steps: float = math.inf
    ) -> tuple[RunReceipt, RunSteps] | None:
        """Return a run's unsigned receipt and its steps so far, or None if the ledger lacks it."""
        followed = self._followed.pop(run.id, None)
        if not (self._paths.sessions / run.ledger).exists():
            return None
        span, steps = followed or self._start(run, most_steps)
        steps.finish(span.unread())
        if steps.opened is None or steps.opened.run != run.id:
            return None
        part = LedgerPart(run.ledger, run.offset, span.end, self._digest(run, span))
        redact.search_folder(Path(span.header.cwd))
        return build_receipt(steps, span.header, part, redact), steps

    def _start(self, run: OpenRun, most_steps: float) -> tuple[LedgerSpan, RunSteps]:
        return LedgerSpan(self._paths.sessions / run.ledger, run.offset), RunSteps(most=most_steps)

    def _digest(self, run: OpenRun, span: LedgerSpan) -> str:
        fresh = PrefixDigest(self._paths.sessions / run.ledger)
        return self._digests.setdefault(run.ledger, fresh).up_to(span.end)

    def _seal(self, run: OpenRun, redact: ReceiptRedactor) -> None:
        paths = self._paths
        marker = paths.running / f"{run.id}.json"
        path = receipt_path(paths, run.id)
        with file_lock(marker):
            if not path.exists() and (drafted := self.draft(run, redact, MAX_TRACED_STEPS)):
                receipt, steps = drafted
                envelope, signed = sign(receipt, signing_key(paths))
                path.parent.mkdir(mode=0o700, exist_ok=True)
                save_atomically(path, envelope)
                with suppress(OSError):  # the index is rebuilt when it is next read
                    append_to_index(paths, row_of(receipt, signed))
                if steps.is_whole:
                    try_write_run(paths.trace, receipt, signed.digest, steps)
            marker.unlink(missing_ok=True)
