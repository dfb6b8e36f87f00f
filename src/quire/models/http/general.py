"""HTTP through httpx2, which can do TLS, proxies and passwords."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from http.cookiejar import Cookie, CookieJar, DefaultCookiePolicy
from urllib.parse import urlsplit
from urllib.request import Request

import httpx2

from quire.core.errors import UsageError
from quire.models.http.direct import DirectClient
from quire.models.http.exchange import (
    CONNECT_SECONDS,
    FORBIDDEN_HEADER,
    Body,
    ConnectError,
    HttpError,
    HttpResponse,
    ProtocolError,
    Url,
)
from quire.settings.proxies import Proxy, proxy_for
from quire.settings.proxy_transport import create_transport


class HttpxClient:
    """The `HttpClient` on httpx2."""

    def __init__(self, url: Url) -> None:
        self.httpx = create_httpx_client(url)

    @asynccontextmanager
    async def request(
        self, url: Url, headers: Mapping[str, str], body: Body | None
    ) -> AsyncIterator[HttpResponse]:
        method = "GET" if body is None else "POST"
        content = None if body is None else b"".join(body)
        sending = self.httpx.stream(method, str(url), content=content, headers=headers)
        try:
            async with sending as response:
                yield HttpResponse(response.status_code, response.headers, response.aiter_bytes())
        except httpx2.RequestError as error:
            raise transport_error(error) from None

    async def aclose(self) -> None:
        await self.httpx.aclose()


def create_httpx_client(url: Url) -> httpx2.AsyncClient:
    """Return an httpx2 client. Loopback goes direct, and other hosts follow the proxy variables."""
    try:
        root = httpx2.URL(str(url))
    except httpx2.InvalidURL:
        raise UsageError(f"`{url.server}` is not a valid host. Correct the target's url.") from None
    proxy = proxy_for(str(url))
    transport: httpx2.AsyncBaseTransport
    try:
        is_plain = url.scheme == "http" and not proxy
        transport = _PlainTransport(root) if is_plain else create_transport(proxy)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        # The error's own text can quote the proxy's url, with its password.
        cause = error if isinstance(error, OSError) else type(error).__name__
        raise UsageError(
            f"Cannot set up a connection: {cause}. Check SSL_CERT_FILE and the proxy variables."
        ) from None
    is_forwarded = url.scheme == "http" and proxy is not None and proxy.url.startswith("http")
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        transport=transport,  # naming one keeps httpx2 from building every proxy that is set
        cookies=CookieJar(_AsciiCookiePolicy()),
        event_hooks={
            "response": [partial(_check_forbidden, proxy)] if proxy and is_forwarded else []
        },
    )


async def _check_forbidden(proxy: Proxy, response: httpx2.Response) -> None:
    """Raise if a 403 is the proxy's, as it may be without a tunnel. A model server's is JSON."""
    if response.status_code != httpx2.codes.FORBIDDEN:
        return
    headers = response.headers
    is_marked = "x-squid-error" in headers or "error=" in headers.get("proxy-status", "")
    if is_marked or "json" not in headers.get("content-type", "").lower():
        raise httpx2.ProxyError(f"{proxy.label} refused: 403 Forbidden")


def transport_error(error: BaseException) -> HttpError:
    """Translate an error of httpx2, or whatever else Bedrock's SDK met as it sent a request."""
    cause = str(error) or type(error).__name__
    match error:
        case HttpError():
            return error
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            return ConnectError(cause)
        case httpx2.LocalProtocolError():
            return ProtocolError(FORBIDDEN_HEADER)
        case httpx2.ProtocolError():
            return ProtocolError(cause)
    return HttpError(cause)


class _AsciiCookiePolicy(DefaultCookiePolicy):
    """Policy that takes only ASCII cookies. Any other makes httpx2 fail every later request."""

    def set_ok(self, cookie: Cookie, request: Request) -> bool:
        return f"{cookie.name}{cookie.value}".isascii() and super().set_ok(cookie, request)


class _PlainTransport(httpx2.AsyncBaseTransport):
    """An httpx2 transport on `DirectClient`.

    httpx2's own would need a trust store, and would lose a refusal that a reset follows.
    """

    def __init__(self, root: httpx2.URL) -> None:
        self._origin = root.origin
        self._client = DirectClient(Url(*urlsplit(str(root))))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        assert request.url.origin == self._origin, "no redirect is followed"
        url = Url(*urlsplit(str(request.url)))
        stack = AsyncExitStack()
        given = {name.decode(): value.decode() for name, value in request.headers.raw}
        content = await request.aread()
        sending = self._client.request(url, given, [content] if content else None)
        response = await stack.enter_async_context(sending)
        headers = httpx2.Headers(response.headers, encoding="latin-1")
        return httpx2.Response(
            response.status, headers=headers, stream=_ResponseBody(response.body, stack)
        )

    async def aclose(self) -> None:
        await self._client.aclose()


class _ResponseBody(httpx2.AsyncByteStream):
    def __init__(self, pieces: AsyncIterable[bytes], exchange: AsyncExitStack) -> None:
        self._pieces = pieces
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._pieces:
            yield piece

    async def aclose(self) -> None:
        await self._exchange.aclose()
