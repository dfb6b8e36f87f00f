"""A request and its response, whichever client carries them."""

from collections.abc import AsyncIterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from quire.core.records import Record
from quire.core.version import VERSION
from quire.models.http.url import Url

CONNECT_SECONDS = 15
FROM_QUIRE = {"User-Agent": f"quire/{VERSION}"}
WITH_JSON = {"Content-Type": "application/json"}
FORBIDDEN_HEADER = "a header holds a character that HTTP forbids"
"""In place of the libraries' words, which quote the header and so perhaps a key."""


class HttpError(Exception):
    """An exchange failed. The message is a clause."""


class ConnectError(HttpError):
    """Nothing was sent."""


class ProtocolError(HttpError):
    """What was to be sent, or what came, is not HTTP."""


class HttpResponse(Record, frozen=True):
    """The names of the `headers` are in lower case."""

    status: int
    headers: Mapping[str, str]
    body: AsyncIterable[bytes]

    async def text(self) -> str:
        return b"".join([data async for data in self.body]).decode("utf-8-sig", "replace")


class HttpClient(Protocol):
    """Keeps its connections to one server alive, and follows no redirect."""

    def request(
        self, url: Url, headers: Mapping[str, str], body: bytes | None
    ) -> AbstractAsyncContextManager[HttpResponse]:
        """Post the `body`, or get if there is none. The caller times all but connecting."""

    async def aclose(self) -> None: ...


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """Combine headers. One replaces an earlier one of its name in any letter case."""
    return dict({item[0].lower(): item for layer in layers for item in layer.items()}.values())
