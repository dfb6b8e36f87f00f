"""The reading of the trace: bringing it up to date, and queries that SQLite keeps read-only."""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.records import Record
from quire.receipts.activity import RunSteps
from quire.receipts.archive import RunArchive, span_of
from quire.receipts.envelope import BadReceiptError
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.trace import (
    TraceRow,
    delete_run,
    require_known_version,
    transaction,
    write_run,
)
from quire.settings.paths import Paths

MAX_ROWS = 1_000_000
MAX_SECONDS = 60

_READ_ACTIONS = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)

_LOCK_TIMEOUT_SECONDS = 10


class TraceDatabase(Record, frozen=True):
    """A read-only view of a trace file."""

    path: Path

    def query(self, statement: str, *values: object) -> list[TraceRow]:
        """Run one SELECT. A bad statement raises `UsageError`, and a bad file `QuireError`."""
        try:
            with closing(self._connect()) as database:
                return _execute(database, statement, values)
        except sqlite3.Error as error:
            raise QuireError(
                f"{self.path} cannot be read as a trace ({error}). "
                "Quire's own is rebuilt if you delete it."
            ) from None

    def runs(self, limit: int, offset: int = 0) -> list[TraceRow]:
        newest = "SELECT * FROM runs ORDER BY started_at DESC LIMIT ? OFFSET ?"
        return self.query(newest, limit, offset)

    def run(self, name: str) -> TraceRow:
        """Return the run whose id is or starts with `name`."""
        start = name.strip().lower()
        found = self.query("SELECT * FROM runs WHERE instr(run_id, ?) = 1 LIMIT 2", start)
        if len(found) != 1 or not start:
            fits = "fits several runs" if found else "names no run"
            raise UsageError(f"`{name}` {fits}. `quire trace runs` lists them.")
        return found[0]

    def rows_of_run(self, table: str, name: str, after: int = -1) -> list[TraceRow]:
        """Return a run's `phases`, `events` or `processes`, in order."""
        ordered = f"SELECT * FROM {table} WHERE run_id = ? AND seq > ? ORDER BY seq"
        return self.query(ordered, self.run(name)["run_id"], after)

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True)
        try:
            require_known_version(database, self.path)
        except BaseException:
            database.close()
            raise
        # Opening it read-only would still allow ATTACH and VACUUM INTO, which make other files.
        database.set_authorizer(_authorise)
        return database


def _authorise(action: int, subject: str | None, *_: object) -> int:
    """Allow only reads, and the schema update that `json_each` asks for but does not make."""
    declares = (action, subject) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
    return sqlite3.SQLITE_OK if action in _READ_ACTIONS or declares else sqlite3.SQLITE_DENY


def _execute(
    database: sqlite3.Connection, statement: str, values: Sequence[object]
) -> list[TraceRow]:
    deadline = time.monotonic() + MAX_SECONDS
    database.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    try:
        cursor = database.execute(statement, values)
        rows = cursor.fetchmany(MAX_ROWS + 1)
    except (sqlite3.Error, ValueError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_BUSY")):
            raise
        cause = f"it was stopped, as after {MAX_SECONDS} s" if "INTERRUPT" in name else error
        raise UsageError(f"The query failed: {cause}. Give one SELECT or WITH.") from None
    if cursor.description is None:
        raise UsageError("The query is empty. Give one SELECT or WITH.")
    if len(rows) > MAX_ROWS:
        raise UsageError(f"The query gives over {MAX_ROWS:,} rows. Add a LIMIT.")
    names = _unique_names([column[0] for column in cursor.description])
    return [dict(zip(names, row, strict=True)) for row in rows]


def _unique_names(names: list[str]) -> list[str]:
    """Number a name that a join repeats, as SQLite does in a subquery."""
    seen = Counter[str]()
    distinct = []
    for name in names:
        distinct.append(f"{name}:{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct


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
        cause = describe_error(error)
        runs.faults.append(f"{paths.trace} may be out of date, as it cannot be written: {cause}.")
    return list(dict.fromkeys(runs.faults))


def _is_corruption(error: sqlite3.Error) -> bool:
    """Tell whether the file is damaged. A plain error means that a table or column is gone."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _update(runs: RunArchive) -> None:
    paths = runs.paths
    unsealed = runs.unsealed_runs()
    wanted = {row.run_id: row.digest for row in runs.sealed_rows()}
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
