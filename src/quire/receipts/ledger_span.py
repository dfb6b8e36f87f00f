"""A run's part of a ledger file, and the digest of the file up to its end."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from quire.core.text import KB
from quire.ledger.entries import Entry, TurnClosed, TurnOpened
from quire.ledger.reader import parse_entry, parse_header


class LedgerSpan:
    """One run's entries, in file order, from byte `start` to the run's end or to `limit`."""

    def __init__(self, ledger: Path, start: int, limit: int | None = None) -> None:
        self._ledger = ledger
        self._start = start
        self._limit = limit
        self._is_closed = False
        self.end = start
        """Where the entries that have been read end."""
        with ledger.open("rb") as file:
            self.header = parse_header(file.readline(), ledger)

    def lines(self) -> Iterator[tuple[bytes, Entry]]:
        return self._lines_between(self._start, self._limit)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.lines())

    def unread(self, limit: int | None = None) -> Iterator[Entry]:
        """Yield the entries after `end`. While the ledger is written, `limit` must end a line."""
        rest = () if self._is_closed else self._lines_between(self.end, limit)
        return (entry for _, entry in rest)

    def _lines_between(self, start: int, limit: int | None) -> Iterator[tuple[bytes, Entry]]:
        with self._ledger.open("rb", 64 * KB) as file:
            at = self.end = file.seek(start)
            for line in file:
                at += len(line)
                if limit is not None and at > limit:
                    return
                try:
                    entry = parse_entry(line)
                except (ValueError, RecursionError):  # a crash tore it
                    continue
                if isinstance(entry, TurnOpened) and self.end > self._start:
                    return
                self.end = at
                self._is_closed = isinstance(entry, TurnClosed)
                yield line, entry
                if self._is_closed:
                    return


class PrefixDigest:
    """The SHA-256 of a file's start. As the file grows, only what is new is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._hash = hashlib.sha256()
        self._size = 0

    def up_to(self, end: int) -> str:
        if end < self._size:
            self._hash = hashlib.sha256()
            self._size = 0
        with self._path.open("rb") as file:
            file.seek(self._size)
            while piece := file.read(min(64 * KB, end - self._size)):
                self._hash.update(piece)
                self._size += len(piece)
        return self._hash.hexdigest()
