"""An httpx2 transport through one proxy, whose failures name that proxy."""

import asyncio
from typing import Any

import httpx2

from quire.settings.proxies import Proxy

_HANDSHAKE_SECONDS = 15
_SOCKS_HANDSHAKE = "socks.setup_socks5_connection"


def create_transport(proxy: Proxy | None) -> httpx2.AsyncHTTPTransport:
    """Return a transport that reads no proxy variable by itself."""
    return _ProxyTransport(proxy) if proxy else httpx2.AsyncHTTPTransport()


class _ProxyTransport(httpx2.AsyncHTTPTransport):
    """A transport that raises `ProxyError` for failures of the proxy, and not of the server."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(proxy=proxy.url)
        self._label = proxy.label

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        handshake = _Handshake()
        request.extensions = {**request.extensions, "trace": handshake.on_trace_event}
        try:
            async with handshake.deadline:
                response = await super().handle_async_request(request)
        except httpx2.ProxyError as error:
            raise httpx2.ProxyError(f"{self._label} refused: {error}") from None
        except Exception as error:
            if handshake.has_failed:
                raise httpx2.ProxyError(f"{self._label} does not answer as SOCKS 5") from None
            is_refused = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            if is_refused and not handshake.is_connected:
                raise httpx2.ProxyError(f"{self._label} cannot be reached") from None
            raise
        if response.status_code == httpx2.codes.PROXY_AUTHENTICATION_REQUIRED:
            await response.aclose()
            raise httpx2.ProxyError(f"{self._label} refused: 407 Proxy Authentication Required")
        return response


class _Handshake:
    """The state of one connection to a proxy, followed through httpcore2's trace events.

    httpcore2 may wait without end for a SOCKS greeting, and leaves the socket open if that fails.
    """

    def __init__(self) -> None:
        self.deadline = asyncio.timeout(None)
        self.is_connected = False
        self.has_failed = False
        self._stream: Any = None

    async def on_trace_event(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            self.is_connected = True
            self._stream = details["return_value"]
        elif event == f"{_SOCKS_HANDSHAKE}.started":
            self.deadline.reschedule(asyncio.get_running_loop().time() + _HANDSHAKE_SECONDS)
        elif event == f"{_SOCKS_HANDSHAKE}.complete":
            self.deadline.reschedule(None)
        elif event == f"{_SOCKS_HANDSHAKE}.failed":
            self.has_failed = True
            await self._stream.aclose()
