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
from quire.dispatch import admission
from quire.dispatch.admission import SlotClaim, SlotTable, amended, moment
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.storage.owners import this_process

AUTO_SLOTS = 4
MAX_QUEUED = 256

_T = TypeVar("_T")
_LONGEST_PAUSE_SECONDS = 0.25
_CLERK = ThreadPoolExecutor(1)
"""One thread, so that a release always comes after the change whose wait was cancelled."""


def capacity_of(settings: Settings) -> int:
    wanted = settings.budget.concurrency
    return AUTO_SLOTS if wanted == "auto" else wanted


class Reservation:
    """It takes all of its slots at once, so a plan that has begun never waits behind another.

    Work that `is_exempt` takes none: a command, or what may wait for hours in Slurm's queue.
    """

    def __init__(
        self, paths: Paths, settings: Settings, origin: Origin, width: int, is_exempt: bool = False
    ) -> None:
        self._paths, self._capacity = paths, capacity_of(settings)
        self._patience = settings.fleet.queue_timeout_ms / 1000
        self.width = width if is_exempt else min(width, self._capacity)
        self._hold = SlotClaim(
            new_id(), this_process(), origin, 0 if is_exempt else self.width, moment()
        )

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Raise `QuireError` if the fleet drains, or the queue is full or too slow."""
        beating = asyncio.create_task(self._beat())
        try:
            await self._amend(self._require_room)
            deadline = time.monotonic() + self._patience
            await self._until(lambda book: self._grant(book, deadline))
            yield
        finally:
            beating.cancel()
            await self._tidy(lambda book: book.holds.pop(self._hold.id))

    @asynccontextmanager
    async def lease(
        self, assignment: str, place: Callable[[Counter[str]], str | None]
    ) -> AsyncIterator[str]:
        """Yield the node that `place` picks by the load of each, and wait while it picks none."""

        def take(book: SlotTable) -> str | None:
            book.require_open()
            if node := place(book.load):
                self._hold.leases[assignment] = node
            return node

        try:
            yield await self._until(take)
        finally:
            await self._tidy(lambda _: self._hold.leases.pop(assignment, None))

    async def narrow(self, steps_left: int) -> None:
        """Give back the slots that the plan can no longer use."""
        if steps_left < self._hold.slots:
            self._hold.slots = steps_left
            await self._tidy(ignore)

    def note_queued(self, *sessions: str) -> None:
        """Tell other Quires whose commands wait in Slurm's queue."""
        noted = self._amend(lambda _: setattr(self._hold, "queued", sessions))
        noted.add_done_callback(asyncio.Future.exception)

    def _require_room(self, book: SlotTable) -> None:
        if len(book.queue) > MAX_QUEUED:
            raise QuireError(f"{MAX_QUEUED} plans already wait for slots. Try again later.")

    def _grant(self, book: SlotTable, deadline: float) -> bool:
        book.require_open()
        free = self._capacity - sum(hold.slots for hold in book.granted)
        is_next = book.queue[0] is self._hold and self.width <= free
        self._hold.is_granted = is_next or not self._hold.slots
        if not self._hold.is_granted and time.monotonic() > deadline:
            raise QuireError(
                f"{counted(self.width, 'slot')} of {self._capacity} did not come free in "
                f"{duration(self._patience)}. `quire fleet status` shows what runs. Try later, "
                "or raise budget.concurrency or fleet.queueTimeoutMs."
            )
        return self._hold.is_granted

    async def _until(self, attempt: Callable[[SlotTable], _T | None]) -> _T:
        pause = 0.01
        while not (result := await self._amend(attempt)):
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        return result

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(admission.LEASE_SECONDS / 6)
            await self._tidy(lambda _: setattr(self._hold, "heartbeat_at", moment()))

    async def _tidy(self, change: Callable[[SlotTable], object]) -> None:
        with suppress(QuireError, OSError):  # then it is mended by the next change, or lapses
            await asyncio.shield(self._amend(change))

    def _amend(self, change: Callable[[SlotTable], _T]) -> asyncio.Future[_T]:
        """Each change also writes the hold again, in case it had lapsed."""

        def amend() -> _T:
            with amended(self._paths) as book:
                book.holds[self._hold.id] = self._hold
                return change(book)

        return asyncio.get_running_loop().run_in_executor(_CLERK, amend)
