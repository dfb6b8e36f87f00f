"""The reading of the trace, by queries that SQLite keeps read-only."""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.receipts.trace import TraceRow, require_version
from quire.storage.databases import open_database

MAX_ROWS = 1_000_000
MAX_SECONDS = 60

_READ_ACTIONS = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)

_ADDED_IN_VERSION_2 = {
    "runs": "cost_estimated parent_run_id worker_outcome check_status integrity integrity_fault",
    "phases": "cost_estimated",
    "events": "cost_estimated text exit_code summary error caveat",
}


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

    def runs(self, limit: int) -> list[TraceRow]:
        return self.query("SELECT * FROM runs ORDER BY started_at DESC LIMIT ?", limit)

    def workers(self, run: str) -> list[TraceRow]:
        """Return the runs that a run dispatched, oldest first, with their `error` and `attempt`."""
        return self.query(
            """SELECT runs.*, error, attempt FROM runs LEFT JOIN phases USING (run_id)
            WHERE parent_run_id = ? ORDER BY runs.started_at""",
            run,
        )

    def run(self, name: str) -> TraceRow:
        """Return the run whose id is or starts with `name`."""
        start = name.strip().lower()
        found = self.query("SELECT * FROM runs WHERE instr(run_id, ?) = 1 LIMIT 2", start)
        if len(found) != 1 or not start:
            fits = "fits several runs" if found else "names no run"
            raise UsageError(f"`{name}` {fits}. `quire trace runs` lists them.")
        return found[0]

    def rows_of_run(self, table: str, run: str, after: int = -1, limit: int = -1) -> list[TraceRow]:
        """Return a run's `phases`, `events` or `processes`, in order."""
        ordered = f"SELECT * FROM {table} WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
        return self.query(ordered, run, after, limit)

    def _connect(self) -> sqlite3.Connection:
        database = open_database(self.path, read_only=True)
        try:
            if require_version(database, self.path, oldest=1) == 1:
                _add_missing_columns(database)
        except BaseException:
            database.close()
            raise
        # Opening it read-only would still allow ATTACH and VACUUM INTO, which make other files.
        database.set_authorizer(_authorise)
        return database


def _add_missing_columns(database: sqlite3.Connection) -> None:
    """Put views before the tables of an old trace, in which the newer columns are null."""
    for table, columns in _ADDED_IN_VERSION_2.items():
        nulls = ", ".join(f"NULL AS {column}" for column in columns.split())
        database.execute(f"CREATE TEMP VIEW {table} AS SELECT *, {nulls} FROM main.{table}")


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
