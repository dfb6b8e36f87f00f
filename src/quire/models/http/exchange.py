"""The HTTP client interface, with its urls, responses and errors."""

import os
import re
import sys
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.version import VERSION
from quire.settings.proxies import is_loopback

_USER = re.compile(r"(?<=://)[^/?#]*(?=@)")

CONNECT_SECONDS = 15
USER_AGENT = {"User-Agent": f"quire/{VERSION}"}
JSON_CONTENT = {"Content-Type": "application/json"}
FORBIDDEN_HEADER = "a header holds a character that HTTP forbids"
"""The message for a bad header. The libraries' own quote it, and so perhaps a key."""

Body = Sequence[bytes]
"""A request's body in pieces, so that a long conversation is not copied for each request."""


class Url(SplitResult):
    """A parsed url."""

    def __str__(self) -> str:
        return self.geturl()

    @property
    def server(self) -> str:
        """The host and port. Unlike `netloc`, it holds no password."""
        return self.netloc.rpartition("@")[2]

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.hostname or "")

    @property
    def is_direct(self) -> bool:
        """Whether no proxy could apply to it. macOS may have one in its own settings."""
        names = (f"{self.scheme}_proxy", "all_proxy")
        has_proxy = any(value for name, value in os.environ.items() if name.lower() in names)
        has_proxy |= sys.platform == "darwin" and self.scheme == "https"
        return self.is_loopback or not has_proxy

    def at(self, path: str, **query: str) -> "Url":
        """Return another path on the same server. The `query` is added to this one's."""
        joined = "&".join(filter(None, (self.query, urlencode(query))))
        return self._replace(path=path, query=joined, fragment="")


def api_root(address: str, target: str) -> Url:
    """Complete an address: the scheme is http and the path /v1 unless others are given."""
    whole = address if "://" in address else f"http://{address}"
    try:  # a bracket in a password would be taken for that of an IPv6 address
        url = Url(*urlsplit(_USER.sub(lambda user: quote(user[0], safe=":%"), whole)))
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:  # its words may quote a password
        is_valid = False
    if not (is_valid and address.isprintable()):
        raise UsageError(
            f"The url of target `{target}` cannot be used: it needs http or https, a host and a "
            "valid port, as in http://127.0.0.1:8080."
        )
    return url.at(url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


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
        self, url: Url, headers: Mapping[str, str], body: Body | None
    ) -> AbstractAsyncContextManager[HttpResponse]:
        """Post the `body`, or get if there is none. The caller times all but connecting."""

    async def aclose(self) -> None: ...


def merge_headers(*layers: Mapping[str, str]) -> dict[str, str]:
    """Combine headers. One replaces an earlier one of its name in any letter case."""
    return dict({item[0].lower(): item for layer in layers for item in layer.items()}.values())
