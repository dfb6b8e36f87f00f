"""Bringing the trace into line with the receipts and the runs in progress."""

import sqlite3
from contextlib import suppress

from quire.core.errors import explain
from quire.receipts.activity import RunSteps
from quire.receipts.archive import RunArchive, span_of
from quire.receipts.envelope import BadReceiptError
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.trace.rows import delete_run, transaction, write_run
from quire.settings.paths import Paths

_LOCK_TIMEOUT_SECONDS = 10


def update_trace(paths: Paths) -> list[str]:
    """Add missing runs to the trace and drop those with no valid receipt. Return any warnings."""
    runs = RunArchive(paths)
    try:
        try:
            _update(runs)
        except sqlite3.DatabaseError as error:
            if not _is_corruption(error):
                raise
            paths.trace.unlink()
            runs.faults.append(f"{paths.trace} was damaged ({error}), and has been rebuilt.")
            _update(runs)
    except (sqlite3.Error, OSError) as error:
        cause = explain(error)
        runs.faults.append(f"{paths.trace} may be out of date, as it cannot be written: {cause}.")
    return list(dict.fromkeys(runs.faults))


def _is_corruption(error: sqlite3.Error) -> bool:
    """Tell whether the file is damaged. A plain error means that a table or column is gone."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _update(runs: RunArchive) -> None:
    paths = runs.paths
    unsealed = runs.unsealed()
    wanted = {row.run_id: row.digest for row in runs.sealed()}
    if not (wanted or unsealed or paths.trace.exists()):
        return
    with transaction(paths.trace, _LOCK_TIMEOUT_SECONDS) as database:
        stored = dict(database.execute("SELECT run_id, receipt_digest FROM runs"))
        for run in stored.keys() - wanted.keys():
            delete_run(database, run)
        for receipt, steps in unsealed:
            if receipt.run_id not in wanted:
                write_run(database, receipt, None, steps)
        for run in (run for run, digest in wanted.items() if stored.get(run) != digest):
            with suppress(BadReceiptError):  # the next listing names it
                receipt, signed = read_receipt(receipt_path(paths, run))
                steps = RunSteps(span_of(paths, receipt) or ())
                write_run(database, receipt, signed.digest, steps)
