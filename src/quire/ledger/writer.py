"""Appending to a ledger."""

import os
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.records import new_id, now, to_json
from quire.ledger.entries import BaseEntry, Branched
from quire.ledger.reader import EntryLocation, LedgerReader
from quire.storage.json_lines import write_line
from quire.storage.writer_lock import LockedError, WriterLock

_E = TypeVar("_E", bound=BaseEntry)


class LedgerError(QuireError):
    """A failure to save an entry. Those before it are intact."""


class Ledger(LedgerReader):
    """The one writer of a session. An entry is with the kernel before `append` returns."""

    def __init__(self, path: Path) -> None:
        self._written_to = 0
        try:
            self._lock = WriterLock(path)
        except LockedError as error:
            raise _in_use_error(path.parent.name, error) from None
        try:
            super().__init__(path)
        except BaseException:
            self._lock.close()
            raise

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
            os.fsync(self._lock.descriptor)
        except OSError as error:
            raise self._write_error(error) from None

    def close(self) -> None:
        self._lock.close()

    def _write(self, entry: _E, parent: str | None, entry_id: str = "") -> _E:
        while not entry_id or entry_id in self.locations:
            entry_id = new_id()
        entry = replace(entry, id=entry_id, parent=parent, at=now())
        line = to_json(entry)
        try:
            offset = write_line(self._lock.descriptor, line, self._written_to)
        except OSError as error:
            raise self._write_error(error) from None
        self.locations[entry_id] = EntryLocation(parent, offset, len(line) + 1)
        self._written_to = offset + len(line) + 1
        self.leaf = entry_id
        return entry

    def _write_error(self, error: OSError) -> LedgerError:
        return LedgerError(
            f"Cannot save to {self.path}: {describe_error(error)}. Earlier entries are intact. "
            f"Make room, then go on with `quire run --session {self.header.id}`."
        )


def _in_use_error(session: str, error: LockedError) -> UsageError:
    advice = f" If it has ended, delete {error.link}." if error.may_be_stale else ""
    return UsageError(
        f"Session {session} is in use by another Quire (host:process {error.owner}). "
        f"Wait for it, or work on a copy with `quire session fork {session}`.{advice}"
    )
