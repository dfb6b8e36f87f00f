"""The time limits on the pauses in a streamed reply."""

import asyncio
from contextlib import aclosing

from quire.models.http import create_client
from quire.models.http.exchange import CONNECT_SECONDS, USER_AGENT, HttpError, Url
from quire.models.route import Route
from quire.settings.schema import Retry

_NOTHING_BEHIND_GATEWAY = (502, 503, 504)
_CLOSING_SECONDS = 0.2


def _may_pause_for_calls(route: Route, retry: Retry) -> bool:
    """Return whether a reply may pause for longer than `streamStallMs` while its server lives.

    Ollama holds back every call until it is whole. Other servers do so for some models, and there a
    limit that the user has set holds. llama.cpp streams its calls, and clouds are fast.
    """
    runtime = route.runtime
    if runtime.wire == "ollama":
        return True
    is_steady = runtime.is_cloud or runtime.server in ("llamacpp", None)
    return not is_steady and retry.stream_stall_ms == Retry().stream_stall_ms


class PauseTimer:
    """Timer of the pauses in one reply, whose `deadline` expires if one is too long.

    A server that is silent may be writing a call, or may be dead.
    """

    def __init__(self, url: Url, retry: Retry, route: Route) -> None:
        self.deadline = asyncio.timeout(retry.first_token_ms / 1000)
        self.is_stall = False
        """Whether the limit in force is `streamStallMs`, and not `firstTokenMs`."""
        self._url = url
        self._stall_seconds = retry.stream_stall_ms / 1000
        self._max_seconds = retry.first_token_ms / 1000
        has_slack = self._max_seconds > self._stall_seconds
        self._may_pause = has_slack and _may_pause_for_calls(route, retry)
        self._clock = asyncio.get_running_loop().time
        self._last_output_at = 0.0
        self._watchdog: asyncio.Task[None] | None = None

    def restart(self, is_finished: bool) -> None:
        """Note that the model has produced something."""
        self._last_output_at = self._clock()
        self.is_stall = is_finished or not self._may_pause
        self._end_in(self._stall_seconds if self.is_stall else self._max_seconds)
        if not self.is_stall and not self._watchdog:
            self._watchdog = asyncio.create_task(self._watch())

    def close(self) -> None:
        """Allow a moment for the body's end, which must be read to use the connection again."""
        self._end_in(_CLOSING_SECONDS)

    def _end_in(self, seconds: float) -> None:
        if not self.deadline.expired():
            self.deadline.reschedule(self._clock() + seconds)

    def stop(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()

    async def _watch(self) -> None:
        """Check that the server is alive whenever a pause has lasted another `streamStallMs`."""
        while True:
            since = self._last_output_at
            left = since + self._stall_seconds - self._clock()
            await asyncio.sleep(left if left > 0 else self._stall_seconds)
            is_dead = since == self._last_output_at and not await _is_alive(self._url)
            if is_dead and since == self._last_output_at:
                self.is_stall = True
                self._end_in(0)


async def _is_alive(url: Url) -> bool:
    """Ask for the server's front page on a new connection, with no key. A 404 is an answer too."""
    try:
        async with (
            asyncio.timeout(CONNECT_SECONDS),
            aclosing(create_client(url)) as client,
            client.request(url.at("/"), USER_AGENT, None) as response,
        ):
            return response.status not in _NOTHING_BEHIND_GATEWAY
    except (TimeoutError, HttpError):
        return False
