"""Bringing the trace up to date with the receipts and ledgers, and verifying those that changed.

The table `sources` has the sizes and times of the files that each run was last read from, so a run
whose files are untouched costs two calls of `stat`.
"""

import os
import sqlite3
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from quire.core.errors import QuireError, describe_error, error_sentence
from quire.core.records import timestamp
from quire.core.text import format_list
from quire.receipts.activity import RunSteps
from quire.receipts.archive import RunArchive, span_of
from quire.receipts.envelope import BadReceiptError, SignedStatement
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.ledger_span import PrefixDigest
from quire.receipts.open_runs import OpenRun, open_runs
from quire.receipts.receipt import RunReceipt
from quire.receipts.trace import TraceVersionError, delete_run, transaction, write_run
from quire.receipts.verifying import ReceiptVerdict, verify_ledger, verify_signature
from quire.settings.paths import Paths

_LOCK_TIMEOUT_SECONDS = 10
_BATCH = 500
"""How many receipts are in memory at once."""


def update_trace(paths: Paths) -> list[str]:
    """Make the trace agree with the receipts and the runs in progress. Return any warnings."""
    runs = RunArchive(paths)
    try:
        try:
            _update(runs)
        except TraceVersionError:
            paths.trace.unlink(missing_ok=True)
            _update(runs)
        except sqlite3.DatabaseError as error:
            if not _is_corruption(error):
                raise
            paths.trace.unlink()
            runs.faults.append(f"{paths.trace} was damaged ({error}), and has been rebuilt.")
            _update(runs)
    except (sqlite3.Error, OSError) as error:
        cause = describe_error(error)
        runs.faults.append(f"{paths.trace} may be out of date, as it cannot be written: {cause}.")
    return list(dict.fromkeys(runs.faults))


def _is_corruption(error: sqlite3.Error) -> bool:
    """Tell whether the file is damaged. A plain error means that a table or column is gone."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _update(runs: RunArchive) -> None:
    paths = runs.paths
    if not (paths.trace.exists() or any(open_runs(paths, [])) or _sealed_ids(paths)):
        return
    with transaction(paths.trace, _LOCK_TIMEOUT_SECONDS) as database:
        _TraceUpdate(runs, database).apply()
        unverified = "SELECT run_id FROM runs WHERE integrity = 'failed' ORDER BY started_at DESC"
        if names := [run for (run,) in database.execute(unverified)]:
            runs.faults.append(
                f"Not verified: {format_list(names, 5)}. `quire receipt verify RUN` says why."
            )


def _sealed_ids(paths: Paths) -> set[str]:
    names = (entry.name for entry in os.scandir(paths.receipts)) if paths.receipts.is_dir() else ()
    return {name.removesuffix(".json") for name in names if name.endswith(".json")}


def _stamp(path: str | Path) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError:
        return "none"
    return f"{status.st_size}:{status.st_ctime_ns}"


class _TraceUpdate:
    """One pass over all runs. A file is stamped before it is read, so that no change is missed."""

    def __init__(self, runs: RunArchive, database: sqlite3.Connection) -> None:
        self._runs = runs
        self._paths = runs.paths
        self._database = database
        self._receipts = str(runs.paths.receipts)
        self._sessions = str(runs.paths.sessions)
        self._keys_stamp = f"{_stamp(runs.paths.signers)} {_stamp(runs.paths.signing_key)}"

    def apply(self) -> None:
        query = "SELECT run_id, ledger, stamp FROM runs LEFT JOIN sources USING (run_id)"
        stored = {
            run: (ledger or "", stamp) for run, ledger, stamp in self._database.execute(query)
        }
        # In this order, a run that is being sealed is in at least one of the two lists.
        unsealed = {run.id: run for run in open_runs(self._paths, [])}
        sealed = _sealed_ids(self._paths)
        for run in stored.keys() - sealed - unsealed.keys():
            delete_run(self._database, run)
        for run in unsealed.keys() - sealed:
            self._write_unsealed(unsealed[run], stored.get(run))
        changed = []
        for run in sealed:
            ledger, stamp = stored.get(run, ("", None))
            own = self._receipt_stamp(run)
            if stamp != f"{own} {self._ledger_stamp(ledger)}":
                changed.append((ledger, run, own))
        changed.sort()
        for start in range(0, len(changed), _BATCH):
            self._write_sealed({run: own for _, run, own in changed[start : start + _BATCH]})

    def _receipt_stamp(self, run: str) -> str:
        return f"{self._keys_stamp} {_stamp(f'{self._receipts}/{run}.json')}"

    def _ledger_stamp(self, ledger: str) -> str:
        return _stamp(f"{self._sessions}/{ledger}") if ledger else "none"

    def _write_unsealed(self, run: OpenRun, stored: tuple[str, str] | None) -> None:
        stamp = self._ledger_stamp(run.ledger)
        if stored != (run.ledger, stamp) and (drafted := self._runs.draft(run)):
            receipt, steps = drafted
            write_run(self._database, receipt, None, steps)
            self._mark(run.id, "unsigned", None, run.ledger, stamp)

    def _write_sealed(self, stamps: dict[str, str]) -> None:
        """Verify and write runs, by session and in order, so that each ledger is hashed once."""
        readable = []
        for run, stamp in stamps.items():
            path = receipt_path(self._paths, run)
            try:
                readable.append(read_receipt(path))
            except BadReceiptError as error:
                self._add_placeholder(run, path)
                self._mark(run, "failed", f"{path} {error}.", "", f"{stamp} none")
        readable.sort(key=lambda pair: (pair[0].ledger.path, pair[0].ledger.end))
        for ledger, session in groupby(readable, key=lambda pair: pair[0].ledger.path):
            ledger_stamp = self._ledger_stamp(ledger)
            digest = PrefixDigest(self._paths.sessions / ledger)
            for receipt, signed in session:
                run = receipt.run_id
                integrity, fault = self._verify(receipt, signed, digest)
                if self._needs_rows(run, signed.digest, integrity):
                    span = span_of(self._paths, receipt) if integrity == "verified" else None
                    write_run(self._database, receipt, signed.digest, RunSteps(span or ()))
                self._mark(run, integrity, fault, ledger, f"{stamps[run]} {ledger_stamp}")

    def _verify(
        self, receipt: RunReceipt, signed: SignedStatement, digest: PrefixDigest
    ) -> tuple[str, str | None]:
        """Return a run's `integrity` and `integrity_fault`."""
        try:
            ledger = verify_ledger(self._paths, receipt, digest)
            faults = ReceiptVerdict([*verify_signature(self._paths, signed, ""), ledger]).faults
        except (QuireError, OSError) as error:
            return "failed", error_sentence(error)
        if faults:
            return "failed", " ".join(faults)
        return "verified" if ledger.holds else "no_ledger", None

    def _needs_rows(self, run: str, digest: str, integrity: str) -> bool:
        """Tell whether to write a run anew. Rows from sound files outlast damage to those files."""
        query = "SELECT receipt_digest, integrity FROM runs WHERE run_id = ?"
        stored, before = self._database.execute(query, (run,)).fetchone() or (None, None)
        return stored != digest or (integrity == "verified" and before != "verified")

    def _add_placeholder(self, run: str, receipt: Path) -> None:
        """List a run by its id and the time of its file, unless a sound receipt was read before."""
        sealed = "SELECT 1 FROM runs WHERE run_id = ? AND receipt_digest NOT NULL"
        if self._database.execute(sealed, (run,)).fetchone():
            return
        delete_run(self._database, run)
        at = timestamp(datetime.fromtimestamp(receipt.lstat().st_mtime, UTC))
        insert = "INSERT INTO runs (run_id, started_at) VALUES (?, ?)"
        self._database.execute(insert, (run, at))

    def _mark(self, run: str, integrity: str, fault: str | None, ledger: str, stamp: str) -> None:
        update = "UPDATE runs SET integrity = ?, integrity_fault = ? WHERE run_id = ?"
        self._database.execute(update, (integrity, fault, run))
        self._database.execute("REPLACE INTO sources VALUES (?, ?, ?)", (run, ledger, stamp))
