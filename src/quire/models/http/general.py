"""HTTP through httpx2, which can do TLS, proxies and passwords."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import httpx2

from quire.core.errors import UsageError
from quire.models.http.exchange import (
    CONNECT_SECONDS,
    FORBIDDEN_HEADER,
    ConnectError,
    ProtocolError,
    Response,
    TransportError,
)
from quire.models.http.url import Url


class GeneralClient:
    def __init__(self, url: Url, headers: Mapping[str, str]) -> None:
        self._client, self._headers = httpx_client(url), headers

    @asynccontextmanager
    async def request(self, url: Url, body: bytes | None) -> AsyncIterator[Response]:
        method = "GET" if body is None else "POST"
        sending = self._client.stream(method, str(url), content=body, headers=self._headers)
        try:
            async with sending as response:
                yield Response(response.status_code, response.headers, response.aiter_bytes())
        except httpx2.RequestError as error:
            raise transport_error(error) from None

    async def aclose(self) -> None:
        await self._client.aclose()


def httpx_client(url: Url) -> httpx2.AsyncClient:
    """Loopback goes direct. Other hosts follow the proxy variables, `NO_PROXY` included."""
    try:
        httpx2.URL(str(url))
    except httpx2.InvalidURL:
        raise UsageError(f"`{url.server}` is not a valid host. Correct the target's url.") from None
    try:
        # Naming a transport is what turns the proxy variables off.
        transport = httpx2.AsyncHTTPTransport() if url.is_loopback else None
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        return httpx2.AsyncClient(timeout=timeout, transport=transport)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        raise UsageError(
            f"Cannot set up a connection: {error}. Check SSL_CERT_FILE and the proxy variables."
        ) from None


def transport_error(error: BaseException) -> TransportError:
    """Translate an error of httpx2, or whatever else an SDK met as it sent a request."""
    cause = str(error) or type(error).__name__
    match error:
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            return ConnectError(cause)
        case httpx2.LocalProtocolError():
            return ProtocolError(FORBIDDEN_HEADER)
        case httpx2.ProtocolError():
            return ProtocolError(cause)
    return TransportError(cause)
