"""Worker slots: the table that all Quires of one state folder share, and reservations in it."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, lru_cache, partial
from typing import TypeVar

import msgspec

from quire.core.errors import QuireError
from quire.core.process import ignore
from quire.core.records import Record, new_id, to_json
from quire.core.text import format_count, format_duration
from quire.core.work import Origin
from quire.dispatch.slot_editor import NoFreeSlotError, SlotEditor
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.owners import is_alive_here, is_elsewhere, this_process
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1
LEASE_SECONDS = 30
DRAIN_SECONDS = 3_600

AUTO_SLOTS = 4
MAX_QUEUED = 256

_T = TypeVar("_T")
_CANCEL_POLL_SECONDS = 0.5
_OWNER_POLL_SECONDS = 0.25
_JOB_DAYS = 30


class SlotClaim(msgspec.Struct, rename="camel"):
    """A plan's claim on slots, which waits in the queue until it `is_granted`.

    `owner` names a host and a process. `leases` has the node of each running assignment, and
    `queued` the sessions whose commands wait in a scheduler's queue. `run` is the id of the batch
    or the contract's run that it is for.
    """

    id: str
    owner: str
    origin: Origin
    slots: int
    heartbeat_at: datetime
    is_granted: bool = False
    leases: dict[str, str] = {}
    queued: tuple[str, ...] = ()
    run: str = ""


class Drain(Record, frozen=True):
    """A request that no new worker start, until it expires."""

    requested_by_pid: int
    requested_at: datetime
    expires_at: datetime


class AttachedJob(Record, frozen=True):
    """A scheduler's job that is of use only while its `owner` lives."""

    owner: str
    node: str
    submitted_at: datetime


class SlotTable(msgspec.Struct, rename="camel", dict=True):
    """The stored table of claims, in the order of their arrival.

    `cancels` has, by claim, the assignments or the run that its owner is asked to cancel. `jobs`
    are by name, and stay when their owner dies, so that they can be cancelled.
    """

    version: int = FORMAT_VERSION
    draining: Drain | None = None
    holds: dict[str, SlotClaim] = {}
    cancels: dict[str, list[str]] = {}
    jobs: dict[str, AttachedJob] = {}

    @property
    def granted(self) -> list[SlotClaim]:
        return [claim for claim in self.holds.values() if claim.is_granted]

    @property
    def queue(self) -> list[SlotClaim]:
        """The claims that wait, with the user's before the model's."""
        waiting = (claim for claim in self.holds.values() if not claim.is_granted)
        return sorted(waiting, key=lambda claim: claim.origin != "user")

    @cached_property
    def load(self) -> Counter[str]:
        """The number of workers on each node. The methods below keep it up to date."""
        return Counter(node for claim in self.holds.values() for node in claim.leases.values())

    def put(self, claim: SlotClaim) -> None:
        """Add a claim, or replace the stored copy of it."""
        if (stored := self.holds.get(claim.id)) is not claim:
            if claim.leases != (before := stored.leases if stored else {}):
                self.load.update(claim.leases.values())
                self.load.subtract(before.values())
            self.holds[claim.id] = claim

    def remove(self, claim: SlotClaim) -> None:
        self.load.subtract(claim.leases.values())
        self.cancels.pop(claim.id, None)
        del self.holds[claim.id]

    def drop_lapsed(self, own: SlotClaim) -> None:
        """Remove the claims that no longer count. One's `own` goes to the end of the queue."""
        while self._lapsed:
            self.remove(self._lapsed.pop())
        self.put(own)

    @cached_property
    def _lapsed(self) -> list[SlotClaim]:
        """Found once for each reading, by what was learned of the owners in this interval."""
        interval = int(time.monotonic() / _OWNER_POLL_SECONDS)
        return _lapsed_claims(self.holds.values(), partial(_is_alive_during, interval))

    def add_lease(self, claim: SlotClaim, assignment: str, node: str) -> None:
        self.load[node] += 1
        claim.leases[assignment] = node

    def end_lease(self, claim: SlotClaim, assignment: str) -> None:
        if assignment in claim.leases:
            self.load[claim.leases[assignment]] -= 1
            del claim.leases[assignment]

    def require_open(self) -> None:
        if self.draining:
            raise QuireError("The fleet is draining, so nothing starts. Run `quire fleet resume`.")


def heartbeat_seconds() -> float:
    return LEASE_SECONDS / 6


def utc_now() -> datetime:
    return datetime.now(UTC)


def _stored_table(paths: Paths) -> SlotTable:
    """Return the slot table without what has expired, but with the claims that have lapsed."""
    remedy = "No worker starts until you delete it"
    try:
        table = read_stored(paths.admission, SlotTable, newest=FORMAT_VERSION, remedy=remedy)
    except FileNotFoundError:
        return SlotTable()
    oldest = utc_now() - timedelta(days=_JOB_DAYS)
    table.jobs = {name: job for name, job in table.jobs.items() if job.submitted_at > oldest}
    table.cancels = {name: ids for name, ids in table.cancels.items() if name in table.holds}
    if table.draining and table.draining.expires_at < utc_now():
        table.draining = None
    return table


def read_slot_table(paths: Paths) -> SlotTable:
    """Return the slot table, without the claims and the drain that have expired."""
    table = _stored_table(paths)
    for claim in _lapsed_claims(table.holds.values(), is_alive_here):
        table.remove(claim)
    return table


@lru_cache(maxsize=MAX_QUEUED)
def _is_alive_during(interval: int, owner: str) -> bool:
    """Ask after an owner once in an interval, since that costs more than the rest of a change."""
    return is_alive_here(owner)


def _lapsed_claims(
    claims: Collection[SlotClaim], is_alive: Callable[[str], bool]
) -> list[SlotClaim]:
    """Return the claims that no longer count.

    A process on another host is known only by its heartbeats. A suspended one here keeps its
    slots, since its workers go on, but loses its place in the queue.
    """
    owners = {claim.owner for claim in claims}
    remote = set(filter(is_elsewhere, owners))
    running = set(filter(is_alive, owners - remote))
    possible = remote | running
    oldest = utc_now() - timedelta(seconds=LEASE_SECONDS)
    return [
        claim
        for claim in claims
        if not (claim.heartbeat_at > oldest and claim.owner in possible)
        and not (claim.is_granted and claim.owner in running)
    ]


@contextmanager
def edit_slot_table(
    paths: Paths, read: Callable[[Paths], SlotTable] = read_slot_table
) -> Iterator[SlotTable]:
    """Yield the slot table under its lock, and save it if it was changed."""
    with ExitStack() as after_lock, file_lock(paths.admission):
        before = to_json(table := read(paths))
        yield table
        if (after := to_json(table)) != before:
            # Freeing the old file waits for the disk. While it is open, that is put off.
            with suppress(FileNotFoundError):
                after_lock.enter_context(paths.admission.open("rb", buffering=0))
            save_atomically(paths.admission, after, sync=False)


@cache
def _editor(paths: Paths) -> SlotEditor[SlotTable]:
    """Return the editor, whose changes drop the lapsed claims only if those are in their way."""
    peek = partial(_stored_table, paths)
    return SlotEditor(paths.admission, peek, partial(edit_slot_table, paths, _stored_table))


def set_draining(paths: Paths, *, draining: bool) -> SlotTable:
    expiry = utc_now() + timedelta(seconds=DRAIN_SECONDS)
    with edit_slot_table(paths) as table:
        table.draining = Drain(os.getpid(), utc_now(), expiry) if draining else None
    return table


@asynccontextmanager
async def noting_job(paths: Paths, node: str, name: str) -> AsyncIterator[None]:
    """Keep a record of the job of this name, if there is one, for as long as it may exist."""

    async def note(change: Callable[[SlotTable], object]) -> None:
        with suppress(QuireError, OSError):
            await asyncio.shield(_editor(paths).submit(change))

    if not name:
        yield
        return
    try:
        job = AttachedJob(this_process(), node, utc_now())
        await note(lambda table: table.jobs.update({name: job}))
        yield
    finally:
        await note(lambda table: table.jobs.pop(name, None))


def capacity_of(settings: Settings) -> int:
    wanted = settings.budget.concurrency
    return AUTO_SLOTS if wanted == "auto" else wanted


class _WatchedLoad(Counter[str]):
    """A copy of the nodes' load that notes which nodes are `asked` about."""

    def __init__(self, load: Counter[str]) -> None:
        super().__init__(load)
        self.asked: set[str] = set()

    def __getitem__(self, node: str) -> int:
        self.asked.add(node)
        return super().__getitem__(node)


class Reservation:
    """A plan's slots, which it queues for, holds with heartbeats and lends to its workers.

    It takes them all at once, so a plan that has begun never waits behind another. Work that
    `takes_no_slots` takes none: a command, or what may wait for hours in a scheduler's queue.
    """

    def __init__(
        self,
        paths: Paths,
        settings: Settings,
        origin: Origin,
        width: int,
        takes_no_slots: bool = False,
        run: str = "",
    ) -> None:
        self._paths = paths
        self._capacity = capacity_of(settings)
        self._queue_timeout = settings.fleet.queue_timeout_ms / 1000
        self._has_queued = False
        self.width = width if takes_no_slots else min(width, self._capacity)
        self._claim = SlotClaim(
            new_id(),
            this_process(),
            origin,
            0 if takes_no_slots else self.width,
            utc_now(),
            run=run,
        )

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Wait for the slots and hold them.

        Raise `QuireError` if the fleet is draining, or the queue is full or too slow.
        """
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            deadline = time.monotonic() + self._queue_timeout
            await self._update(lambda table: self._grant(table, deadline))
            yield
        finally:
            heartbeats.cancel()
            await self._update_quietly(lambda table: table.remove(self._claim))

    @asynccontextmanager
    async def lease(
        self, assignment: str, place: Callable[[Counter[str]], str | None]
    ) -> AsyncIterator[str]:
        """Yield the node that `place` picks by the load of each, and wait while it picks none.

        Those that found the same nodes full wait in one line.
        """

        def take(table: SlotTable) -> str:
            table.require_open()
            table.drop_lapsed(self._claim)
            if not (node := place(load := _WatchedLoad(table.load))):
                raise NoFreeSlotError(frozenset(load.asked), lambda later: place(later.load))
            table.add_lease(self._claim, assignment, node)
            return node

        try:
            yield await self._update(take)
        finally:
            self._update_soon(lambda table: table.end_lease(self._claim, assignment))

    async def narrow(self, steps_left: int) -> None:
        """Give back the slots that the plan can no longer use."""
        if steps_left < self._claim.slots:
            self._claim.slots = steps_left
            await self._update_quietly(ignore)

    def note_queued(self, *sessions: str) -> None:
        """Tell other Quires which sessions have a command in a scheduler's queue."""
        self._update_soon(lambda _: setattr(self._claim, "queued", sessions))

    async def watch_cancels(self, cancel: Callable[[str], object]) -> None:
        """Call `cancel` once with each id that `quire fleet cancel` names for this claim."""
        seen: set[str] = set()
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            with suppress(QuireError, OSError):
                table = await asyncio.to_thread(read_slot_table, self._paths)
                for name in set(table.cancels.get(self._claim.id, ())) - seen:
                    seen.add(name)
                    cancel(name)

    def _require_room(self, table: SlotTable) -> None:
        if len(table.queue) > MAX_QUEUED:
            table.remove(self._claim)
            raise QuireError(f"{MAX_QUEUED} plans already wait for slots. Try again later.")

    def _grant(self, table: SlotTable, deadline: float) -> None:
        if is_late := time.monotonic() > deadline:
            _is_alive_during.cache_clear()  # no plan gives up over an owner that has just died
        if self._claim.slots and not self._is_next(table):
            table.drop_lapsed(self._claim)
        if self._claim.slots and not self._has_queued:
            self._require_room(table)
            self._has_queued = True
        table.require_open()
        if not self._claim.slots or self._is_next(table):
            self._claim.is_granted = True
        elif is_late:
            raise QuireError(
                f"{format_count(self.width, 'slot')} of {self._capacity} did not come free in "
                f"{format_duration(self._queue_timeout)}. `quire fleet status` shows what runs. "
                "Try later, or raise budget.concurrency or fleet.queueTimeoutMs."
            )
        else:
            raise NoFreeSlotError(self._claim.origin, self._is_next)

    def _is_next(self, table: SlotTable) -> bool:
        """Tell whether the free slots are enough for this claim and all that wait before it."""
        free = self._capacity - sum(claim.slots for claim in table.granted)
        for claim in table.queue:
            free -= claim.slots
            if free < 0 or claim.id == self._claim.id:
                return free >= 0
        return False

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(heartbeat_seconds())
            await self._update_quietly(lambda _: setattr(self._claim, "heartbeat_at", utc_now()))

    async def _update_quietly(self, change: Callable[[SlotTable], object]) -> None:
        with suppress(QuireError, OSError):  # the next change repairs it, or it expires
            await asyncio.shield(self._update(change))

    def _update_soon(self, change: Callable[[SlotTable], object]) -> None:
        """Make a change without waiting for it, so that it can share a save with the next."""
        self._update(change).add_done_callback(asyncio.Future.exception)

    def _update(self, change: Callable[[SlotTable], _T]) -> asyncio.Future[_T]:
        """Change the table in its thread, and write this claim again in case it had expired."""

        def update(table: SlotTable) -> _T:
            table.put(self._claim)
            return change(table)

        return _editor(self._paths).submit(update)
