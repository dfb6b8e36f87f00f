"""The book of who may run workers, which every Quire with the same state folder shares."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import msgspec

from quire.core.errors import QuireError
from quire.core.records import Record, to_json
from quire.core.work import Origin
from quire.settings.paths import Paths
from quire.storage.owners import is_alive_here, is_elsewhere
from quire.storage.saving import locked, save
from quire.storage.stored import read_stored

FORMAT_VERSION = 1
LEASE_SECONDS = 30
DRAIN_SECONDS = 3_600


class SlotClaim(msgspec.Struct, rename="camel"):
    """A plan's slots, which it waits for until it `is_granted`.

    The `owner` names a host and a process. `leases` has the node of each assignment at work.
    """

    id: str
    owner: str
    origin: Origin
    slots: int
    heartbeat_at: datetime
    is_granted: bool = False
    leases: dict[str, str] = {}
    queued: tuple[str, ...] = ()

    @property
    def is_live(self) -> bool:
        """A process elsewhere is known only by its heartbeats.

        One here that is suspended keeps its slots, as its workers go on, but not its turn.
        """
        is_beating = moment() - self.heartbeat_at < timedelta(seconds=LEASE_SECONDS)
        if is_elsewhere(self.owner):
            return is_beating
        return (is_beating or self.is_granted) and is_alive_here(self.owner)


class Drain(Record, frozen=True):
    requested_by_pid: int
    requested_at: datetime
    expires_at: datetime


class SlotTable(msgspec.Struct, rename="camel"):
    """The holds are in the order of their arrival."""

    version: int = FORMAT_VERSION
    draining: Drain | None = None
    holds: dict[str, SlotClaim] = {}

    @property
    def granted(self) -> list[SlotClaim]:
        return [hold for hold in self.holds.values() if hold.is_granted]

    @property
    def queue(self) -> list[SlotClaim]:
        """What a person asked for goes before what a model did."""
        waiting = (hold for hold in self.holds.values() if not hold.is_granted)
        return sorted(waiting, key=lambda hold: hold.origin != "user")

    @property
    def load(self) -> Counter[str]:
        """The number of workers on each node."""
        return Counter(node for hold in self.holds.values() for node in hold.leases.values())

    def require_open(self) -> None:
        if self.draining:
            raise QuireError("The fleet is draining, so nothing starts. Run `quire fleet resume`.")


def moment() -> datetime:
    return datetime.now(UTC)


def read_book(paths: Paths) -> SlotTable:
    """Return the book without what has lapsed."""
    remedy = "No worker starts until you delete it"
    try:
        book = read_stored(paths.admission, SlotTable, newest=FORMAT_VERSION, remedy=remedy)
    except FileNotFoundError:
        return SlotTable()
    book.holds = {name: hold for name, hold in book.holds.items() if hold.is_live}
    if book.draining and book.draining.expires_at < moment():
        book.draining = None
    return book


@contextmanager
def amended(paths: Paths) -> Iterator[SlotTable]:
    with locked(paths.admission):
        before = to_json(book := read_book(paths))
        yield book
        if (after := to_json(book)) != before:
            save(paths.admission, after, sync=False)


def set_draining(paths: Paths, *, draining: bool) -> SlotTable:
    lapse = moment() + timedelta(seconds=DRAIN_SECONDS)
    with amended(paths) as book:
        book.draining = Drain(os.getpid(), moment(), lapse) if draining else None
    return book
