"""The HTTP client interface, with its urls, responses and errors."""

from collections.abc import AsyncIterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from quire.core.records import Record
from quire.core.version import VERSION
from quire.models.http.url import Url

CONNECT_SECONDS = 15
USER_AGENT = {"User-Agent": f"quire/{VERSION}"}
JSON_CONTENT = {"Content-Type": "application/json"}
FORBIDDEN_HEADER = "a header holds a character that HTTP forbids"
"""The message for a bad header. The libraries' own quote it, and so perhaps a key."""


class HttpError(Exception):
    """A failed HTTP exchange. The message is a clause, to be quoted in a sentence."""


class ConnectError(HttpError):
    """A failure to connect, so that nothing was sent."""


class ProtocolError(HttpError):
    """A request or a response that is not valid HTTP."""


class HttpResponse(Record, frozen=True):
    """A response whose body is still to be read. The `headers` have lower-case names."""

    status: int
    headers: Mapping[str, str]
    body: AsyncIterable[bytes]

    async def text(self) -> str:
        return b"".join([data async for data in self.body]).decode("utf-8-sig", "replace")


class HttpClient(Protocol):
    """A client that keeps its connections to one server alive, and follows no redirect."""

    def request(
        self, url: Url, headers: Mapping[str, str], body: bytes | None
    ) -> AbstractAsyncContextManager[HttpResponse]:
        """Post the `body`, or get if there is none. The caller times all but connecting."""

    async def aclose(self) -> None: ...


def merge_headers(*layers: Mapping[str, str]) -> dict[str, str]:
    """Combine headers. One replaces an earlier one of its name in any letter case."""
    return dict({item[0].lower(): item for layer in layers for item in layer.items()}.values())
