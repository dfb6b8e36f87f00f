"""A request and its response, whichever client carries them."""

from collections.abc import AsyncIterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from quire.core.records import Record
from quire.models.http.url import Url

CONNECT_SECONDS = 15
FORBIDDEN_HEADER = "a header holds a character that HTTP forbids"
"""In place of the libraries' words, which quote the header and so perhaps a key."""


class TransportError(Exception):
    """An exchange failed. The message is a clause."""


class ConnectError(TransportError):
    """Nothing was sent."""


class ProtocolError(TransportError):
    """What was to be sent, or what came, is not HTTP."""


class Response(Record, frozen=True):
    """The names of the `headers` are in lower case."""

    status: int
    headers: Mapping[str, str]
    body: AsyncIterable[bytes]

    async def text(self) -> str:
        return b"".join([data async for data in self.body]).decode("utf-8-sig", "replace")


class Client(Protocol):
    """Keeps its connections to one server alive, and follows no redirect."""

    def request(self, url: Url, body: bytes | None) -> AbstractAsyncContextManager[Response]:
        """Post the `body`, or get if there is none. The caller times all but connecting."""

    async def aclose(self) -> None: ...
