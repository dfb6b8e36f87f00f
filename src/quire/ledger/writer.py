"""Appending to a ledger."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from quire.core.errors import QuireError, explain
from quire.core.records import new_id, now, to_json
from quire.ledger.entries import Branched, Linked
from quire.ledger.reader import LedgerReader, Place
from quire.storage.lock import WriterLock

_E = TypeVar("_E", bound=Linked)


class LedgerError(QuireError):
    """An entry could not be saved. Those before it are intact."""


class Ledger(LedgerReader):
    """The one writer of a session. An entry is with the kernel before `append` returns."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as opening:
            self._file = os.open(path, os.O_RDWR | os.O_APPEND)
            opening.callback(os.close, self._file)
            opening.callback(WriterLock(self._file, path.parent).release)
            super().__init__(path)
            self._held = opening.pop_all()

    def append(self, entry: _E) -> _E:
        """Add an entry at the end of the active branch and return it with its id."""
        return self._write(entry, self.leaf)

    def copy(self, entry: _E) -> _E:
        """Add an entry of another ledger under its own id, by which later ones refer to it."""
        return self._write(entry, self.leaf, entry.id)

    def branch_from(self, entry_id: str) -> None:
        """Make an earlier entry the end of the active branch. Nothing is removed."""
        self._write(Branched(left=self.leaf), self.lineage(entry_id)[-1])

    def sync(self) -> None:
        """Make what is written survive a loss of power."""
        try:
            os.fsync(self._file)
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._held.close()

    def _write(self, entry: _E, parent: str | None, entry_id: str = "") -> _E:
        while not entry_id or entry_id in self.places:
            entry_id = new_id()
        entry = replace(entry, id=entry_id, parent=parent, at=now())
        line = to_json(entry) + b"\n"
        try:
            offset = self._fresh_line()
            unwritten = memoryview(line)
            while unwritten:
                unwritten = unwritten[os.write(self._file, unwritten) :]
        except OSError as error:
            raise self._failure(error) from None
        self.places[entry_id] = Place(parent, offset, len(line))
        self.leaf = entry_id
        return entry

    def _fresh_line(self) -> int:
        """Close off a torn last line, and return where the next one starts."""
        end = os.lseek(self._file, 0, os.SEEK_END)
        if os.pread(self._file, 1, end - 1) == b"\n":
            return end
        return end + os.write(self._file, b"\n")

    def _failure(self, error: OSError) -> LedgerError:
        return LedgerError(
            f"Cannot save to {self.path}: {explain(error)}. Earlier entries are intact. "
            f"Make room, then go on with `quire run --session {self.header.id}`."
        )
