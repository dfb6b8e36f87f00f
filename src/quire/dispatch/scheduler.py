"""The one scheduler: it runs each step of a plan once those before it are over."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from quire.core.errors import QuireError


class Scheduled(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def after(self) -> Sequence[str]: ...


_S = TypeVar("_S", bound=Scheduled)
_T = TypeVar("_T")


async def run_steps(
    steps: Sequence[_S], width: int, perform: Callable[[_S], Awaitable[None]]
) -> None:
    """Run at most `width` steps at a time. Every step is over before an error is raised.

    A step that is waited for and is not among these counts as over.
    """
    free, tasks = asyncio.Semaphore(width), dict[str, asyncio.Task[None]]()

    async def when_due(step: _S) -> None:
        for earlier in filter(None, map(tasks.get, step.after)):
            await earlier
        async with free:
            await perform(step)

    for step in steps:
        tasks[step.id] = asyncio.create_task(when_due(step))
    for ended in await asyncio.gather(*tasks.values(), return_exceptions=True):
        if isinstance(ended, BaseException):
            raise ended


async def unless(
    cancelled: asyncio.Event, work: Coroutine[Any, Any, _T], seconds: float | None = None
) -> _T:
    """Wait for something that is not a worker, and so has no other way to be stopped."""
    task, stop = asyncio.create_task(work), asyncio.create_task(cancelled.wait())
    await asyncio.wait([task, stop], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()
    if task.cancel():
        await asyncio.wait([task])
        raise QuireError("it was cancelled." if cancelled.is_set() else "the set-up timed out.")
    return task.result()
