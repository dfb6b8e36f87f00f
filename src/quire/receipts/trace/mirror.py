"""Writing runs to the trace. It has a rollback journal, since WAL is unsafe on network mounts."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path

from quire.core.errors import QuireError
from quire.receipts.activity import RunStep
from quire.receipts.receipt import RunReceipt
from quire.receipts.trace.rows import rows_of

SCHEMA_VERSION = 1
TABLES = ("runs", "phases", "events", "envelopes", "gate_results", "agent_sessions", "processes")


@contextmanager
def writing(path: Path, patience: float) -> Iterator[sqlite3.Connection]:
    """Yield a connection for one transaction. It waits `patience` seconds for other users."""
    path.touch(mode=0o600)
    with closing(sqlite3.connect(path, timeout=patience)) as database:
        database.execute("PRAGMA synchronous = OFF")  # what a power cut spoils is rebuilt
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(Path(__file__).with_name("schema.sql").read_text())
        require_known_version(database, path)
        with database:
            yield database


def require_known_version(database: sqlite3.Connection, path: Path) -> None:
    found = database.execute("SELECT value FROM meta WHERE key = 'schema_version'").fetchone()
    if not found or str(found[0]) != str(SCHEMA_VERSION):
        raise QuireError(f"{path} is the trace of another version of Quire. Upgrade, or delete it.")


def forget(database: sqlite3.Connection, run: str) -> None:
    for table in TABLES:
        database.execute(f"DELETE FROM {table} WHERE run_id = ?", (run,))


def mirror(
    database: sqlite3.Connection, run: RunReceipt, digest: str | None, steps: Iterable[RunStep]
) -> None:
    forget(database, run.run_id)
    for table, rows in rows_of(run, digest, steps).items():
        for columns, alike in groupby(rows, key=tuple):
            names, values = ", ".join(columns), ", ?" * len(columns)
            statement = f"INSERT INTO {table} (run_id, {names}) VALUES (?{values})"
            database.executemany(statement, ((run.run_id, *row.values()) for row in alike))


def mirror_quietly(path: Path, run: RunReceipt, digest: str, steps: Iterable[RunStep]) -> None:
    """Add a run if that can be done at once. Otherwise the next reader adds it, or says why not."""
    with suppress(sqlite3.Error, OSError, QuireError, OverflowError), writing(path, 0) as database:
        database.execute("PRAGMA cache_size = -128")  # KB, or it would hold a long run's rows
        mirror(database, run, digest, steps)
