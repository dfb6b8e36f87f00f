"""Waiting for a local server that answers 503 while it loads its model."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from quire.core.errors import ModelError
from quire.core.events import Listener, Progress
from quire.settings.schema import Retry

_T = TypeVar("_T")
_LOADING = r"\b(load|start|initiali[sz]|warm|boot|wak)\w*|not (yet )?ready"
_POLL_SECONDS = 1


async def once_loaded(
    attempt: Callable[[], Awaitable[_T]],
    target: str,
    patience: Retry,
    notify: Listener,
    is_new: bool,
) -> _T:
    """Repeat an attempt until the server is ready, for as long as a first token may take.

    If the server `is_new`, a 503 that gives no reason is also waited for, though not as long.
    """
    started = time.monotonic()
    while True:
        try:
            return await attempt()
        except ModelError as error:
            says_so = re.search(_LOADING, error.said)
            may_be = is_new and error.retry_after is None
            if error.status != 503 or not patience.enabled or not (says_so or may_be):
                raise
            waited = time.monotonic() - started
            key, limit = "maxDelayMs", patience.max_delay_ms
            if says_so:
                key, limit = "firstTokenMs", patience.first_token_ms
            if waited >= limit / 1000:
                raise ModelError(
                    f"{error} It was not ready after {waited:.0f} s. "
                    f"Look at the server's log, or raise retry.{key} to wait longer."
                ) from None
            notify(Progress(f"Waiting for `{target}` to load its model", int(waited), 0))
        await asyncio.sleep(_POLL_SECONDS)
