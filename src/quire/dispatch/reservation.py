"""One plan's slots: queued for, held with heartbeats, and lent to its workers."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from quire.core.errors import QuireError
from quire.core.process import ignore
from quire.core.records import new_id
from quire.core.text import counted, duration
from quire.core.work import Origin
from quire.dispatch.admission import (
    SlotClaim,
    SlotTable,
    edit_slot_table,
    heartbeat_seconds,
    utc_now,
)
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.owners import this_process

AUTO_SLOTS = 4
MAX_QUEUED = 256

_T = TypeVar("_T")
_LONGEST_PAUSE_SECONDS = 0.25
_TABLE_THREAD = ThreadPoolExecutor(1)
"""The one thread that changes the table, so a release follows a change that was cancelled."""


def capacity_of(settings: Settings) -> int:
    wanted = settings.budget.concurrency
    return AUTO_SLOTS if wanted == "auto" else wanted


class Reservation:
    """A plan's slots, which it queues for, holds with heartbeats and lends to its workers.

    It takes them all at once, so a plan that has begun never waits behind another. Work that
    `is_exempt` takes none: a command, or what may wait for hours in a scheduler's queue.
    """

    def __init__(
        self, paths: Paths, settings: Settings, origin: Origin, width: int, is_exempt: bool = False
    ) -> None:
        self._paths = paths
        self._capacity = capacity_of(settings)
        self._queue_timeout = settings.fleet.queue_timeout_ms / 1000
        self.width = width if is_exempt else min(width, self._capacity)
        self._claim = SlotClaim(
            new_id(), this_process(), origin, 0 if is_exempt else self.width, utc_now()
        )

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Wait for the slots and hold them.

        Raise `QuireError` if the fleet is draining, or the queue is full or too slow.
        """
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            await self._update(self._require_room)
            deadline = time.monotonic() + self._queue_timeout
            await self._poll(lambda table: self._grant(table, deadline))
            yield
        finally:
            heartbeats.cancel()
            await self._update_quietly(lambda table: table.holds.pop(self._claim.id))

    @asynccontextmanager
    async def lease(
        self, assignment: str, place: Callable[[Counter[str]], str | None]
    ) -> AsyncIterator[str]:
        """Yield the node that `place` picks by the load of each, and wait while it picks none."""

        def take(table: SlotTable) -> str | None:
            table.require_open()
            if node := place(table.load):
                self._claim.leases[assignment] = node
            return node

        try:
            yield await self._poll(take)
        finally:
            await self._update_quietly(lambda _: self._claim.leases.pop(assignment, None))

    async def narrow(self, steps_left: int) -> None:
        """Give back the slots that the plan can no longer use."""
        if steps_left < self._claim.slots:
            self._claim.slots = steps_left
            await self._update_quietly(ignore)

    def note_queued(self, *sessions: str) -> None:
        """Tell other Quires which sessions have a command in a scheduler's queue."""
        noted = self._update(lambda _: setattr(self._claim, "queued", sessions))
        noted.add_done_callback(asyncio.Future.exception)

    def _require_room(self, table: SlotTable) -> None:
        if len(table.queue) > MAX_QUEUED:
            raise QuireError(f"{MAX_QUEUED} plans already wait for slots. Try again later.")

    def _grant(self, table: SlotTable, deadline: float) -> bool:
        table.require_open()
        free = self._capacity - sum(claim.slots for claim in table.granted)
        is_next = table.queue[0] is self._claim and self.width <= free
        self._claim.is_granted = is_next or not self._claim.slots
        if not self._claim.is_granted and time.monotonic() > deadline:
            raise QuireError(
                f"{counted(self.width, 'slot')} of {self._capacity} did not come free in "
                f"{duration(self._queue_timeout)}. `quire fleet status` shows what runs. "
                "Try later, or raise budget.concurrency or fleet.queueTimeoutMs."
            )
        return self._claim.is_granted

    async def _poll(self, attempt: Callable[[SlotTable], _T | None]) -> _T:
        pause = 0.01
        while not (result := await self._update(attempt)):
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)
        return result

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(heartbeat_seconds())
            await self._update_quietly(lambda _: setattr(self._claim, "heartbeat_at", utc_now()))

    async def _update_quietly(self, change: Callable[[SlotTable], object]) -> None:
        with suppress(QuireError, OSError):  # the next change repairs it, or it expires
            await asyncio.shield(self._update(change))

    def _update(self, change: Callable[[SlotTable], _T]) -> asyncio.Future[_T]:
        """Change the table in its thread, and write this claim again in case it had expired."""

        def update() -> _T:
            with edit_slot_table(self._paths) as table:
                table.holds[self._claim.id] = self._claim
                return change(table)

        return asyncio.get_running_loop().run_in_executor(_TABLE_THREAD, update)
