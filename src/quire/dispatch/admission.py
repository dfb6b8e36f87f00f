"""Worker slots: the table that all Quires of one state folder share, and reservations in it."""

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
    """A plan's claim on slots, which waits in the queue until it `is_granted`.

    `owner` names a host and a process. `leases` has the node of each running assignment, and
    `queued` the sessions whose commands wait in a scheduler's queue.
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
        """Whether the claim still counts.

        A process on another host is known only by its heartbeats. A suspended one here keeps its
        slots, since its workers go on, but loses its place in the queue.
        """
        is_beating = utc_now() - self.heartbeat_at < timedelta(seconds=LEASE_SECONDS)
        if is_elsewhere(self.owner):
            return is_beating
        return (is_beating or self.is_granted) and is_alive_here(self.owner)


class Drain(Record, frozen=True):
    """A request that no new worker start, until it expires."""

    requested_by_pid: int
    requested_at: datetime
    expires_at: datetime


class SlotTable(msgspec.Struct, rename="camel"):
    """The stored table of claims, in the order of their arrival."""

    version: int = FORMAT_VERSION
    draining: Drain | None = None
    holds: dict[str, SlotClaim] = {}

    @property
    def granted(self) -> list[SlotClaim]:
        return [claim for claim in self.holds.values() if claim.is_granted]

    @property
    def queue(self) -> list[SlotClaim]:
        """The claims that wait, with the user's before the model's."""
        waiting = (claim for claim in self.holds.values() if not claim.is_granted)
        return sorted(waiting, key=lambda claim: claim.origin != "user")

    @property
    def load(self) -> Counter[str]:
        """The number of workers on each node."""
        return Counter(node for claim in self.holds.values() for node in claim.leases.values())

    def require_open(self) -> None:
        if self.draining:
            raise QuireError("The fleet is draining, so nothing starts. Run `quire fleet resume`.")


def heartbeat_seconds() -> float:
    return LEASE_SECONDS / 6


def utc_now() -> datetime:
    return datetime.now(UTC)


def read_book(paths: Paths) -> SlotTable:
    """Return the slot table, without the claims and the drain that have expired."""
    remedy = "No worker starts until you delete it"
    try:
        table = read_stored(paths.admission, SlotTable, newest=FORMAT_VERSION, remedy=remedy)
    except FileNotFoundError:
        return SlotTable()
    table.holds = {name: claim for name, claim in table.holds.items() if claim.is_live}
    if table.draining and table.draining.expires_at < utc_now():
        table.draining = None
    return table


@contextmanager
def edit_slot_table(paths: Paths) -> Iterator[SlotTable]:
    """Yield the slot table under its lock, and save it if it was changed."""
    with locked(paths.admission):
        before = to_json(table := read_book(paths))
        yield table
        if (after := to_json(table)) != before:
            save(paths.admission, after, sync=False)


def set_draining(paths: Paths, *, draining: bool) -> SlotTable:
    expiry = utc_now() + timedelta(seconds=DRAIN_SECONDS)
    with edit_slot_table(paths) as table:
        table.draining = Drain(os.getpid(), utc_now(), expiry) if draining else None
    return table
