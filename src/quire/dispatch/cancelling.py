"""Giving up the work around a worker, such as a set-up or a transfer, when a run is cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from quire.core.errors import QuireError

_T = TypeVar("_T")


async def unless_cancelled(
    cancelled: asyncio.Event, work: Coroutine[Any, Any, _T], seconds: float | None = None
) -> _T:
    """Await work that is not a worker. Raise `QuireError` on cancellation or a timeout."""
    task = asyncio.create_task(work)
    stop = asyncio.create_task(cancelled.wait())
    await asyncio.wait([task, stop], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()
    if task.cancel():
        await asyncio.wait([task])
        raise QuireError("it was cancelled." if cancelled.is_set() else "the set-up timed out.")
    return task.result()
