"""Bringing the trace into line with the receipts and the runs in progress."""

import sqlite3
from contextlib import suppress

from quire.core.errors import explain
from quire.receipts.activity import RunSteps
from quire.receipts.archive import RunArchive, span_of
from quire.receipts.envelope import BadReceiptError
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.trace.mirror import forget, mirror, writing
from quire.settings.paths import Paths

_PATIENCE_SECONDS = 10


def update_trace(paths: Paths) -> list[str]:
    """Add what it lacks and drop what has no sound receipt. Return what the user should know."""
    runs = RunArchive(paths)
    try:
        try:
            _update(runs)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            paths.trace.unlink()
            runs.faults.append(f"{paths.trace} was damaged ({error}), and has been rebuilt.")
            _update(runs)
    except (sqlite3.Error, OSError) as error:
        cause = explain(error)
        runs.faults.append(f"{paths.trace} may be out of date, as it cannot be written: {cause}.")
    return list(dict.fromkeys(runs.faults))


def is_damage(error: sqlite3.Error) -> bool:
    """A statement of Quire's own fails with a plain error only if a table or column is gone."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _update(runs: RunArchive) -> None:
    paths, unsealed = runs.paths, runs.unsealed()
    wanted = {row.run_id: row.digest for row in runs.sealed()}
    if not (wanted or unsealed or paths.trace.exists()):
        return
    with writing(paths.trace, _PATIENCE_SECONDS) as database:
        held = dict(database.execute("SELECT run_id, receipt_digest FROM runs"))
        for run in held.keys() - wanted.keys():
            forget(database, run)
        for receipt, activity in unsealed:
            if receipt.run_id not in wanted:
                mirror(database, receipt, None, activity)
        for run in (run for run, digest in wanted.items() if held.get(run) != digest):
            with suppress(BadReceiptError):  # the next listing names it
                receipt, signed = read_receipt(receipt_path(paths, run))
                steps = RunSteps(span_of(paths, receipt) or ())
                mirror(database, receipt, signed.digest, steps)
