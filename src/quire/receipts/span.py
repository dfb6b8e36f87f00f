"""One run's part of a ledger."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from quire.core.text import KB
from quire.ledger.entries import Entry, TurnClosed, TurnOpened
from quire.ledger.reader import parse_entry, parse_header


class LedgerSpan:
    """Reads in the order of the file, from a run's first entry to its last or to `limit`."""

    def __init__(self, ledger: Path, start: int, limit: int | None = None) -> None:
        self._ledger, self._start, self._limit = ledger, start, limit
        self.end = start
        """Where the entries that have been read end."""
        with ledger.open("rb") as file:
            self.header = parse_header(file.readline(), ledger)

    def lines(self) -> Iterator[tuple[bytes, Entry]]:
        with self._ledger.open("rb") as file:
            at = self.end = file.seek(self._start)
            for line in file:
                at += len(line)
                try:
                    entry = parse_entry(line)
                except (ValueError, RecursionError):  # a crash tore it
                    continue
                is_next_run = isinstance(entry, TurnOpened) and self.end > self._start
                if is_next_run or (self._limit is not None and at > self._limit):
                    return
                self.end = at
                yield line, entry
                if isinstance(entry, TurnClosed):
                    return

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.lines())


class PrefixDigest:
    """The SHA-256 of a file's start. As the file grows, only what is new is read."""

    def __init__(self, path: Path) -> None:
        self._path, self._hash, self._size = path, hashlib.sha256(), 0

    def up_to(self, end: int) -> str:
        if end < self._size:
            self._hash, self._size = hashlib.sha256(), 0
        with self._path.open("rb") as file:
            file.seek(self._size)
            while piece := file.read(min(64 * KB, end - self._size)):
                self._hash.update(piece)
                self._size += len(piece)
        return self._hash.hexdigest()
