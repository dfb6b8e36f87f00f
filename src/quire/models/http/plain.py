"""HTTP with no TLS and no proxy, as most users' own servers speak it.

httpx2 would do, but loading it adds a quarter to the time before a first request.
"""

import asyncio
import select
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import h11

from quire.models.http.exchange import (
    CONNECT_SECONDS,
    FORBIDDEN_HEADER,
    ConnectError,
    HttpError,
    HttpResponse,
    ProtocolError,
    Url,
    merge_headers,
)

_READ_BYTES = 64 * 1024
_IDLE_SECONDS = 60


class PlainClient:
    """The `HttpClient` on h11, with a pool of connections."""

    def __init__(self, url: Url) -> None:
        self._address = url.hostname or "", url.port or 80
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()

    @asynccontextmanager
    async def request(
        self, url: Url, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator[HttpResponse]:
        while self._idle and self._idle[-1].is_stale:
            self._idle.pop().close()
        connection = self._idle.pop() if self._idle else await self._connect()
        self._busy.add(connection)
        try:
            response = await connection.exchange(url, headers, body)
            if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
                raise HttpError("the answer is compressed, against the request's wish")
            yield response
        finally:
            self._busy.remove(connection)
            if connection.prepare_reuse():
                self._idle.append(connection)
            else:
                connection.close()

    async def aclose(self) -> None:
        for connection in (*self._idle, *self._busy):
            connection.close()

    async def _connect(self) -> "_Connection":
        loop = asyncio.get_running_loop()
        reader = _ResponseReader()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                transport, _ = await loop.create_connection(
                    lambda: asyncio.StreamReaderProtocol(reader), *self._address
                )
        except TimeoutError:
            raise ConnectError("it did not answer") from None
        except (OSError, UnicodeError) as error:
            raise ConnectError(str(error)) from error
        _keep_alive(transport.get_extra_info("socket"))
        return _Connection(reader, transport)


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
        self._state = h11.Connection(h11.CLIENT, max_incomplete_event_size=100 * 1024)

    @property
    def is_stale(self) -> bool:
        """Whether the server has hung up, or has sent data unasked, as it may before it does."""
        has_unread = self._reader.unread or self._state.trailing_data[0]
        if has_unread or self._reader.at_eof() or self._transport.is_closing():
            return True
        poller = select.poll()  # the loop may have been too busy to look
        poller.register(self._transport.get_extra_info("socket"), select.POLLIN)
        return bool(poller.poll(0))

    async def exchange(
        self, url: Url, headers: Mapping[str, str], body: bytes | None
    ) -> HttpResponse:
        method = "GET" if body is None else "POST"
        length = {} if body is None else {"Content-Length": str(len(body))}
        target = f"{url.path}?{url.query}" if url.query else url.path
        defaults = {"Host": url.server, "Accept": "*/*"}
        needed = {"Accept-Encoding": "identity"}
        fields = list(merge_headers(defaults, headers, needed, length).items())
        with _translating_errors():
            head = h11.Request(method=method, target=target, headers=fields)
            for event in (head, h11.Data(body or b""), h11.EndOfMessage()):
                self._transport.write(self._state.send(event))
        while not isinstance(answer := await self._next_event(), h11.Response):
            pass  # such as `100 Continue`
        given = {name.decode(): value.decode("latin-1") for name, value in answer.headers}
        return HttpResponse(answer.status_code, given, self._body())

    def prepare_reuse(self) -> bool:
        """Get ready for another exchange, and return whether the last ended cleanly enough."""
        is_sent = not self._transport.get_write_buffer_size()
        if is_reusable := is_sent and self._state.our_state is self._state.their_state is h11.DONE:
            self._state.start_next_cycle()
        return is_reusable

    def close(self) -> None:
        self._transport.abort()

    async def _body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next_event(), h11.Data):
            yield bytes(event.data)

    async def _next_event(self) -> object:
        with _translating_errors():
            while (event := self._state.next_event()) is h11.NEED_DATA:
                data = await self._reader.read_chunk()
                if not data and self._state.their_state is h11.SEND_RESPONSE:
                    raise ProtocolError("the server closed it without an answer")
                self._state.receive_data(data)
        return event


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except h11.LocalProtocolError:
        raise ProtocolError(FORBIDDEN_HEADER) from None
    except h11.RemoteProtocolError as error:
        raise ProtocolError(str(error)) from error
