"""Timing the pauses in a reply. A server that is silent may be writing a call, or may be dead."""

import asyncio
from contextlib import aclosing

from quire.models.http import client_for
from quire.models.http.exchange import CONNECT_SECONDS, FROM_QUIRE, HttpError
from quire.models.http.url import Url
from quire.models.route import Route
from quire.settings.schema import Retry

_NOTHING_BEHIND_GATEWAY = (502, 503, 504)


def may_pause_for_calls(route: Route, patience: Retry) -> bool:
    """Whether a reply may pause for longer than `streamStallMs` while its server is alive.

    Ollama holds back every call until it is whole. Other servers do so for some models, and there
    a limit that the user has set holds. llama.cpp streams its calls, and clouds are fast.
    """
    runtime = route.runtime
    if runtime.wire == "ollama":
        return True
    is_prompt = runtime.is_cloud or runtime.server in ("llamacpp", None)
    return not is_prompt and patience.stream_stall_ms == Retry().stream_stall_ms


class PauseTimer:
    """Times the pauses in one reply, and ends it through the `deadline` if one is too long."""

    def __init__(self, url: Url, patience: Retry, may_pause: bool) -> None:
        self.deadline = asyncio.timeout(patience.first_token_ms / 1000)
        self.is_stall = False
        """Whether the limit in force is `streamStallMs`, and not `firstTokenMs`."""
        self._url = url
        self._stall = patience.stream_stall_ms / 1000
        self._longest = patience.first_token_ms / 1000
        self._may_pause = may_pause and self._longest > self._stall
        self._clock = asyncio.get_running_loop().time
        self._heard_at = 0.0
        self._watching: asyncio.Task[None] | None = None

    def begin_again(self, is_finished: bool) -> None:
        """Note that the model has produced something."""
        self._heard_at = self._clock()
        self.is_stall = is_finished or not self._may_pause
        self.end_in(self._stall if self.is_stall else self._longest)
        if not self.is_stall and not self._watching:
            self._watching = asyncio.create_task(self._watch())

    def end_in(self, seconds: float) -> None:
        if not self.deadline.expired():
            self.deadline.reschedule(self._clock() + seconds)

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        """Ask after the server whenever a pause has lasted for another `streamStallMs`."""
        while True:
            since = self._heard_at
            left = since + self._stall - self._clock()
            await asyncio.sleep(left if left > 0 else self._stall)
            is_dead = since == self._heard_at and not await _is_alive(self._url)
            if is_dead and since == self._heard_at:
                self.is_stall = True
                self.end_in(0)


async def _is_alive(url: Url) -> bool:
    """Ask for the server's front page on a new connection, with no key. A 404 is an answer too."""
    try:
        async with (
            asyncio.timeout(CONNECT_SECONDS),
            aclosing(client_for(url)) as client,
            client.request(url.at("/"), FROM_QUIRE, None) as response,
        ):
            return response.status not in _NOTHING_BEHIND_GATEWAY
    except (TimeoutError, HttpError):
        return False
