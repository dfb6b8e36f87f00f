"""Numbered items in a temporary file, found by position or by key."""

import pickle
import sqlite3
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from quire.core.errors import QuireError

_K = TypeVar("_K", str, int)
_V = TypeVar("_V")

_SCHEMA = "CREATE TABLE IF NOT EXISTS items (position INTEGER PRIMARY KEY, key TEXT UNIQUE, item)"


class ScratchTable(Generic[_K, _V]):
    """SQLite unlinks the file as it makes it, so nothing is left behind, even by a kill."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        # A larger cache keeps committed rows off the disk, and a full disk then loses them.
        self._database.execute("PRAGMA cache_size = 1")
        self._lock = threading.Lock()

    def write(self, start: int, items: Mapping[_K, _V]) -> bool:
        """Put items at the positions from `start` on. If they do not fit, nothing changes."""
        numbered = enumerate(items.items(), start)
        rows = ((position, repr(item[0]), pickle.dumps(item)) for position, item in numbered)
        try:
            with self._lock, self._database:
                self._database.execute(_SCHEMA)
                self._database.executemany("REPLACE INTO items VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError:
            return False
        return True

    def read(self, start: int, count: int) -> list[tuple[_K, _V]]:
        rows = self._select("position >= ? ORDER BY position LIMIT ?", start, count)
        return [pickle.loads(item) for _, item in rows]

    def find(self, key: _K) -> tuple[int, _V] | None:
        """Return a key's position and value."""
        for position, item in self._select("key = ?", repr(key)):
            return position, pickle.loads(item)[1]
        return None

    def _select(self, condition: str, *values: object) -> list[Any]:
        query = f"SELECT position, item FROM items WHERE {condition}"
        try:
            with self._lock:
                return self._database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise QuireError(
                f"A temporary file cannot be read back: {error}. The session is intact. Set "
                "TMPDIR to a folder with room, and go on with `--continue`."
            ) from None
