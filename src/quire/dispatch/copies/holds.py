"""Who holds each copy of a project on a node. That is kept here, so asking needs no connection."""

import os
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import Record
from quire.storage.owners import is_alive
from quire.storage.saving import file_lock, save_atomically
from quire.workspace.undo.store import decode_record, encode_record

VERSION = 1


class SentTree(Record, frozen=True):
    """A copy on a node as it was sent: its `name` there, its absolute `root`, and the git `tree`.

    `note` says what the user should know of the sending, if anything.
    """

    name: str
    root: str
    tree: str
    holder: str = ""
    note: str = ""


class CopyRecord(Record, frozen=True):
    """What is known here of one copy. It is free if it has no `holder`."""

    version: int
    name: str
    holder: str = ""
    owner: str = ""
    """The process with which the hold ends, if it is not to outlive Quire."""
    tree: str = ""
    sent_at: int = 0
    """In nanoseconds."""
    is_abandoned: bool = False
    """Whether its last holder may have left work in it."""
    brought: dict[str, str] = {}
    """The mode and id of each file as it last came back. Both are empty for a deletion."""
    staying: tuple[str, ...] = ()
    """The new files in it that have turned out to be built, or too large to be source."""


class CopyHolds:
    """The records of a project's copies, a file each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path_of(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def take(self, prefix: str, holder: str, owner: str, lease: float) -> CopyRecord:
        """Hold the first copy that is free, or whose owner has been dead for `lease` seconds."""
        with file_lock(self._folder / "holds"):
            known = map(self._load, (each.stem for each in self._folder.glob(f"{prefix}-*.json")))
            every = (self._load(f"{prefix}-{number}") for number in count(1))
            record = next((each for each in known if each.holder == holder), None) or next(
                each for each in every if not each.holder or self._has_lapsed(each, lease)
            )
            is_abandoned = record.is_abandoned or bool(record.holder)
            return self.save(replace(record, holder=holder, owner=owner, is_abandoned=is_abandoned))

    def held(self, name: str, holder: str) -> CopyRecord | None:
        record = self._load(name)
        return record if record.holder == holder else None

    def free(self, name: str, holder: str, *, is_abandoned: bool = False) -> None:
        with file_lock(self._folder / "holds"):
            if record := self.held(name, holder):
                is_abandoned |= record.is_abandoned
                self.save(replace(record, holder="", owner="", is_abandoned=is_abandoned))

    def save(self, record: CopyRecord) -> CopyRecord:
        save_atomically(self.path_of(record.name), encode_record(record))
        return record

    def _has_lapsed(self, record: CopyRecord, lease: float) -> bool:
        path = self.path_of(record.name)
        is_dead = bool(record.owner) and not is_alive(record.owner, path)
        return is_dead and time.time() - os.lstat(path).st_mtime > lease

    def _load(self, name: str) -> CopyRecord:
        path = self.path_of(name)
        if not path.exists():
            return CopyRecord(VERSION, name)
        with suppress(ValueError):
            record: CopyRecord = decode_record(path.read_bytes(), CopyRecord)
            if record.version <= VERSION:
                return record
        raise QuireError(
            f"{path} is damaged, or was written by a newer Quire. Delete it once no job is using "
            f"the copy {name}."
        )
