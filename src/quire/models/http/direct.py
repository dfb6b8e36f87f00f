"""HTTP straight to a server, with or without TLS.

httpx2 would do, but loading it adds half to the time before a first request.
"""

import asyncio
import os
import re
import select
import socket
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from quire.core.errors import UsageError
from quire.models.http.exchange import (
    CONNECT_SECONDS,
    FORBIDDEN_HEADER,
    Body,
    ConnectError,
    HttpError,
    HttpResponse,
    ProtocolError,
    Url,
    merge_headers,
)
from quire.models.http.response_parser import ResponseParser

_READ_BYTES = 64 * 1024
_IDLE_SECONDS = 60
_NEXT_ADDRESS_SECONDS = 0.25
_MAX_COOKIES = 50
_URL_SIGNS = "/%?&=+:@,;!$'()*[]"
_HEADER = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+: [\t -~]*")


class DirectClient:
    """The `HttpClient` that needs no proxy. It keeps a pool of connections, and cookies."""

    def __init__(self, url: Url) -> None:
        self._address = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        self._tls = _tls_context() if url.scheme == "https" else None
        self._cookies: dict[str, str] = {}
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()

    @asynccontextmanager
    async def request(
        self, url: Url, headers: Mapping[str, str], body: Body | None
    ) -> AsyncIterator[HttpResponse]:
        cookie = "; ".join(self._cookies.values())
        head = _head("GET" if body is None else "POST", url, cookie, *headers.items())
        head += b"\r\n" if body is None else b"Content-Length: %d\r\n\r\n" % sum(map(len, body))
        while True:
            connection = self._take_idle() or await self._connect()
            self._busy.add(connection)
            try:
                if answer := await connection.exchange(head, body):
                    given = dict(answer.headers)
                    given.pop("content-encoding", None)
                    if "set-cookie" in given:
                        self._keep_cookies(v for k, v in answer.headers if k == "set-cookie")
                    yield HttpResponse(answer.status, given, connection.body())
                    return
            finally:
                self._give_back(connection)

    async def aclose(self) -> None:
        for connection in (*self._idle, *self._busy):
            connection.close()

    def _take_idle(self) -> "_Connection | None":
        while self._idle and self._idle[-1].is_stale:
            self._idle.pop().close()
        return self._idle.pop() if self._idle else None

    def _give_back(self, connection: "_Connection") -> None:
        self._busy.remove(connection)
        if connection.is_reusable:
            self._idle.append(connection)
        else:
            connection.close()

    def _keep_cookies(self, given: Iterable[str]) -> None:
        """Keep what lets a load balancer send each request to the server that has its cache."""
        for cookie, _, attributes in (each.partition(";") for each in given):
            name, _, value = cookie.strip().partition("=")
            self._cookies.pop(name, None)
            is_kept = value and not re.search(r"(?i)max-age=(0|-)", attributes)
            if (
                is_kept
                and _HEADER.fullmatch(f"Cookie: {cookie}")
                and len(self._cookies) < _MAX_COOKIES
            ):
                self._cookies[name] = f"{name}={value}"

    async def _connect(self) -> "_Connection":
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await loop.create_connection(
                    _Connection,
                    *self._address,
                    ssl=self._tls,
                    # An IPv6 address may lead nowhere, and in silence.
                    happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS if self._tls else None,
                )
        except TimeoutError:
            raise ConnectError("it did not answer") from None
        except (OSError, UnicodeError) as error:
            raise ConnectError(str(error) or "it hung up") from error
        return connection


def _tls_context() -> ssl.SSLContext:
    try:
        if file := os.environ.get("SSL_CERT_FILE"):
            return ssl.create_default_context(cafile=file)
        if folder := os.environ.get("SSL_CERT_DIR"):
            return ssl.create_default_context(capath=folder)
    except OSError as error:
        raise UsageError(f"Cannot set up a connection: {error}. Check SSL_CERT_FILE.") from None
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@lru_cache(maxsize=4)
def _head(method: str, url: Url, cookie: str, *given: tuple[str, str]) -> bytes:
    """Return a request's head without its length and its end, as it is the same for each step."""
    target = f"{url.path}?{url.query}" if url.query else url.path
    defaults = {"Host": url.server, "Accept": "*/*"} | ({"Cookie": cookie} if cookie else {})
    headers = merge_headers(defaults, dict(given), {"Accept-Encoding": "identity"})
    lines = [f"{k}: {value}" for k, value in headers.items() if k.lower() != "content-length"]
    if not all(map(_HEADER.fullmatch, lines)):
        raise ProtocolError(FORBIDDEN_HEADER)
    return "\r\n".join([f"{method} {quote(target, _URL_SIGNS)} HTTP/1.1", *lines, ""]).encode()


def _keep_alive(connection: socket.socket) -> None:
    """Have the system notice, in a long silence, a host that has gone or has restarted."""
    with suppress(OSError):  # the server may have hung up already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if idle := getattr(socket, "TCP_KEEPIDLE", None):
            connection.setsockopt(socket.IPPROTO_TCP, idle, _IDLE_SECONDS)


class _Connection(asyncio.Protocol):
    """One connection. It keeps what came before a reset, such as the refusal of a large request."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._unread = bytearray()
        self._arrival = asyncio.Event()
        self._reset: Exception | None = None
        self._response: ResponseParser | None = None
        self._has_ended = self._is_closed = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if hasattr(transport, "max_size"):  # at asyncio's own size, each read maps new memory
            transport.max_size = _READ_BYTES
        _keep_alive(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > _READ_BYTES:
            self._transport.pause_reading()
        self._arrival.set()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reset = None if self._has_ended else exc
        self._has_ended = True
        self._arrival.set()

    @property
    def is_stale(self) -> bool:
        """Whether the server has hung up, or has sent data unasked, as it may before it does."""
        if self._unread or self._has_ended or self._transport.is_closing():
            return True
        poller = select.poll()  # the loop may have been too busy to look
        poller.register(self._transport.get_extra_info("socket"), select.POLLIN)
        return bool(poller.poll(0))

    @property
    def is_reusable(self) -> bool:
        """Whether the last exchange ended cleanly enough for another."""
        response = self._response
        is_read = response is not None and response.is_complete and response.keeps_alive
        return is_read and not (
            self._transport.is_closing() or self._transport.get_write_buffer_size()
        )

    async def exchange(self, head: bytes, body: Body | None) -> ResponseParser | None:
        """Send a request, and read the head of its response.

        Return None if the connection had been used before and ends with no answer at all. The
        request may have crossed the server's closing of it: llama.cpp closes after each stream,
        although its headers say that it will not.
        """
        may_have_ended = self._response is not None
        response = self._response = ResponseParser()
        for piece in (head, *(body or ())):
            if not self._transport.is_closing():  # as when the server refuses it at once
                self._transport.write(piece)
        try:
            while not response.status:
                data = await self._read()
                may_have_ended &= not data
                response.feed(data)
        except HttpError:
            if may_have_ended and not self._is_closed:
                return None
            raise
        return response

    async def body(self) -> AsyncIterator[bytes]:
        response = self._response
        assert response
        while response.pieces or not response.is_complete:
            if response.pieces:
                yield response.pieces.popleft()
            else:
                response.feed(await self._read())

    def close(self) -> None:
        self._is_closed = True
        self._transport.abort()

    async def _read(self) -> bytes:
        """Return all that has arrived, or nothing at the connection's end."""
        while not (self._unread or self._has_ended):
            self._arrival.clear()
            await self._arrival.wait()
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > _READ_BYTES and not self._has_ended:
            self._transport.resume_reading()
        if self._reset and not data:
            raise HttpError(str(self._reset))
        return data
