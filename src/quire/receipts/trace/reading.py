"""The reading of the trace: bringing it up to date, and queries that SQLite keeps read-only."""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.receipts.trace.rows import Row, require_known_version

MAX_ROWS = 1_000_000
MAX_SECONDS = 60

_READ_ACTIONS = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)


class TraceDatabase(Record, frozen=True):
    """A read-only view of a trace file."""

    path: Path

    def query(self, statement: str, *values: object) -> list[Row]:
        """Run one SELECT. A bad statement raises `UsageError`, and a bad file `QuireError`."""
        try:
            with closing(self._connect()) as database:
                return _execute(database, statement, values)
        except sqlite3.Error as error:
            raise QuireError(
                f"{self.path} cannot be read as a trace ({error}). "
                "Quire's own is rebuilt if you delete it."
            ) from None

    def runs(self, limit: int, offset: int = 0) -> list[Row]:
        newest = "SELECT * FROM runs ORDER BY started_at DESC LIMIT ? OFFSET ?"
        return self.query(newest, limit, offset)

    def run(self, name: str) -> Row:
        """Return the run whose id is or starts with `name`."""
        start = name.strip().lower()
        found = self.query("SELECT * FROM runs WHERE instr(run_id, ?) = 1 LIMIT 2", start)
        if len(found) != 1 or not start:
            fits = "fits several runs" if found else "names no run"
            raise UsageError(f"`{name}` {fits}. `quire trace runs` lists them.")
        return found[0]

    def parts(self, table: str, name: str, after: int = -1) -> list[Row]:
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


def _execute(database: sqlite3.Connection, statement: str, values: Sequence[object]) -> list[Row]:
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
