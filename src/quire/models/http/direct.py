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
        sent = {"Cookie": "; ".join(self._cookies.values())} if self._cookies else {}
        head = _head(url, merge_headers(sent, headers), body)
        while True:
            async with self._borrow() as connection:
                if answer := await connection.exchange(head, body):
                    given = dict(answer.headers)
                    given.pop("content-encoding", None)
                    self._keep_cookies(
                        text for name, text in answer.headers if name == "set-cookie"
                    )
                    yield HttpResponse(answer.status, given, connection.body())
                    return

    async def aclose(self) -> None:
        for connection in (*self._idle, *self._busy):
            connection.close()

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator["_Connection"]:
        while self._idle and self._idle[-1].is_stale:
            self._idle.pop().close()
        connection = self._idle.pop() if self._idle else await self._connect()
        self._busy.add(connection)
        try:
            yield connection
        finally:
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
        reader = _ResponseReader()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                transport, _ = await loop.create_connection(
                    lambda: asyncio.StreamReaderProtocol(reader),
                    *self._address,
                    ssl=self._tls,
                    # An IPv6 address may lead nowhere, and in silence.
                    happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS if self._tls else None,
                )
        except TimeoutError:
            raise ConnectError("it did not answer") from None
        except (OSError, UnicodeError) as error:
            raise ConnectError(str(error) or "it hung up") from error
        _keep_alive(transport.get_extra_info("socket"))
        return _Connection(reader, transport)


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


def _head(url: Url, headers: Mapping[str, str], body: Body | None) -> bytes:
    target = f"{url.path}?{url.query}" if url.query else url.path
    defaults = {"Host": url.server, "Accept": "*/*"}
    needed = {"Accept-Encoding": "identity"}
    needed |= {} if body is None else {"Content-Length": str(sum(map(len, body)))}
    lines = [f"{name}: {value}" for name, value in merge_headers(defaults, headers, needed).items()]
    if not all(map(_HEADER.fullmatch, lines)):
        raise ProtocolError(FORBIDDEN_HEADER)
    method = "GET" if body is None else "POST"
    return "\r\n".join([f"{method} {quote(target, _URL_SIGNS)} HTTP/1.1", *lines, "\r\n"]).encode()


def _keep_alive(connection: socket.socket) -> None:
    """Have the system notice, in a long silence, a host that has gone or has restarted."""
    with suppress(OSError):  # the server may have hung up already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if idle := getattr(socket, "TCP_KEEPIDLE", None):
            connection.setsockopt(socket.IPPROTO_TCP, idle, _IDLE_SECONDS)


class _ResponseReader(asyncio.StreamReader):
    """A reader that keeps what came before a reset, such as the refusal of a large request."""

    unread = 0
    _reset: BaseException | None = None

    def feed_data(self, data: Any) -> None:
        self.unread += len(data)
        super().feed_data(data)

    def set_exception(self, exc: BaseException) -> None:
        self._reset = exc
        self.feed_eof()

    async def read_chunk(self) -> bytes:
        data = await self.read(_READ_BYTES)
        self.unread -= len(data)
        if self._reset and not data:
            raise HttpError(str(self._reset))
        return data


class _Connection:
    def __init__(self, reader: _ResponseReader, transport: asyncio.Transport) -> None:
        self._reader = reader
        self._transport = transport
        self._response: ResponseParser | None = None
        self._is_closed = False

    @property
    def is_stale(self) -> bool:
        """Whether the server has hung up, or has sent data unasked, as it may before it does."""
        if self._reader.unread or self._reader.at_eof() or self._transport.is_closing():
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
                data = await self._reader.read_chunk()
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
                response.feed(await self._reader.read_chunk())

    def close(self) -> None:
        self._is_closed = True
        self._transport.abort()
