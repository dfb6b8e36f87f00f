"""The one scheduler: it runs each step of a plan once those before it are over."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from quire.fleet.plan import Plan, Step


class Slots:
    """How many workers may run at once. A plan takes its share before it starts, and keeps it."""

    def __init__(self) -> None:
        self._taken, self._freed = 0, asyncio.Condition()

    @asynccontextmanager
    async def reserved(self, wanted: int, capacity: int) -> AsyncIterator[int]:
        async with self._freed:
            await self._freed.wait_for(lambda: self._taken < capacity)
            count = min(wanted, capacity - self._taken)
            self._taken += count
        try:
            yield count
        finally:
            self._taken -= count
            async with self._freed:
                self._freed.notify_all()


async def run_plan(plan: Plan, width: int, perform: Callable[[Step], Awaitable[None]]) -> None:
    """Run at most `width` steps at a time. Every step is over before an error is raised."""
    free, tasks = asyncio.Semaphore(width), dict[str, asyncio.Task[None]]()

    async def when_due(step: Step) -> None:
        for name in step.after:
            await tasks[name]
        async with free:
            await perform(step)

    for step in plan.steps:
        tasks[step.id] = asyncio.create_task(when_due(step))
    for ended in await asyncio.gather(*tasks.values(), return_exceptions=True):
        if isinstance(ended, BaseException):
            raise ended
