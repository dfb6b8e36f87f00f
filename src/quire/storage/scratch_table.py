"""Numbered items in a temporary file, found by position or by key."""

import os
import pickle
import sqlite3
import threading
import weakref
from collections.abc import Mapping
from hashlib import blake2b
from typing import Generic, TypeVar

from quire.core.errors import QuireError

_K = TypeVar("_K", str, int)
_V = TypeVar("_V")

_HASH_BITS = 2**18
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS items (position INTEGER PRIMARY KEY, key TEXT UNIQUE, item, seal)"
)


class ScratchTable(Generic[_K, _V]):
    """A table of pickled items in a temporary SQLite file.

    SQLite unlinks the file as it makes it, so nothing is left behind, even by a kill. In that
    instant a sandboxed command could open it, so only rows with a valid keyed hash are unpickled.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        # A larger cache keeps committed rows off the disk, and a full disk then loses them.
        self._database.execute("PRAGMA cache_size = 1")
        self._secret = os.urandom(32)
        self._lock = threading.Lock()
        self._hashes = bytearray(_HASH_BITS // 8)
        """A bit for the hash of each key, which spares most searches for a key that is new."""

    def write(self, start: int, items: Mapping[_K, _V]) -> bool:
        """Put items at the positions from `start` on. If they do not fit, nothing changes."""
        for key in items:
            byte, bit = divmod(hash(key) % _HASH_BITS, 8)
            self._hashes[byte] |= 1 << bit
        rows = (
            (position, repr(item[0]), pickled := pickle.dumps(item), self._sign(pickled))
            for position, item in enumerate(items.items(), start)
        )
        try:
            with self._lock, self._database:
                self._database.execute(_SCHEMA)
                self._database.executemany("REPLACE INTO items VALUES (?, ?, ?, ?)", rows)
        except sqlite3.OperationalError:
            return False
        return True

    def read(self, start: int, count: int) -> list[tuple[_K, _V]]:
        rows = self._select("position >= ? ORDER BY position LIMIT ?", start, count)
        return [item for _, item in rows]

    def find(self, key: _K) -> tuple[int, _V] | None:
        """Return a key's position and value."""
        byte, bit = divmod(hash(key) % _HASH_BITS, 8)
        if self._hashes[byte] & 1 << bit:
            for position, (_, value) in self._select("key = ?", repr(key)):
                return position, value
        return None

    def _select(self, condition: str, *values: object) -> list[tuple[int, tuple[_K, _V]]]:
        query = f"SELECT position, item, seal FROM items WHERE {condition}"
        try:
            with self._lock:
                rows = self._database.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise _read_error(str(error)) from None
        if any(signature != self._sign(pickled) for _, pickled, signature in rows):
            raise _read_error("something else has changed it")
        return [(position, pickle.loads(pickled)) for position, pickled, _ in rows]

    def _sign(self, pickled: bytes) -> bytes:
        return blake2b(pickled, key=self._secret, digest_size=16).digest()


def _read_error(cause: str) -> QuireError:
    return QuireError(
        f"A temporary file cannot be read back: {cause}. The session is intact. Set TMPDIR to "
        "a folder of your own with room, and go on with `--continue`."
    )
