"""The HTTP proxy through which sandboxed commands reach their allowed hosts."""

import asyncio
import re
import socket
from base64 import b64decode
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
from msgspec.structs import replace

from quire.core.hosts import HostPattern, parse_host
from quire.core.text import KB
from quire.workspace.sandbox.upstream import (
    HostConnector,
    ProxyRefusalError,
    Upstream,
    proxy_authorization,
)

_CHUNK_BYTES = 256 * KB
_MAX_HEAD_BYTES = 64 * KB
_MAX_REFUSALS = 10
_IDLE_SECONDS = 60
_LINGER_SECONDS = 10
_HTTP_URL = re.compile(rb"(?i)http://(?:[^/?#]*@)?([^/?#]*)([^#]*).*")
# These are about one connection. h11 frames each body anew, by the headers that are left.
_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te "
    b"upgrade host".split()
)


class HttpProxy:
    """A proxy for CONNECT and for plain HTTP, which judges every request.

    It has the allowed `hosts` for each password, and notes `refusals` by a login's name.
    """

    def __init__(
        self, hosts: Mapping[str, Sequence[HostPattern]], refusals: Mapping[str, list[str]]
    ) -> None:
        self._hosts = hosts
        self._refusals = refusals
        self._connector = HostConnector()

    async def serve(self, connection: socket.socket) -> None:
        """Answer the requests on one connection, and close it."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = _HttpPeer(h11.SERVER, *await asyncio.open_connection(sock=connection))
        try:
            with suppress(OSError, h11.ProtocolError):
                while await self._answer(client):
                    client.http.start_next_cycle()
                await client.finish()
        finally:
            client.writer.transport.abort()

    async def _answer(self, client: "_HttpPeer") -> bool:
        """Answer one request, and tell whether another may follow."""
        refusals: list[str] = []
        try:
            if (request := await _receive_request(client)) is None:
                return False
            allowed, refusals = self._identify(request)
            host, path = _parse_target(request)
            upstream = await self._connector.connect(host, allowed, is_tunnel=path is None)
            try:
                if path is None:
                    await _tunnel(client, upstream)
                else:
                    await _forward(client, request, host, path, upstream)
            finally:
                upstream.writer.transport.abort()
        except ProxyRefusalError as refusal:
            if str(refusal) not in refusals and len(refusals) < _MAX_REFUSALS:
                refusals.append(str(refusal))
            await _refuse(client, refusal)
        return client.http.our_state is client.http.their_state is h11.DONE

    def _identify(self, request: h11.Request) -> tuple[Sequence[HostPattern], list[str]]:
        given = dict(request.headers).get(b"proxy-authorization", b"")
        with suppress(ValueError, KeyError):
            user, _, password = b64decode(given.partition(b" ")[2]).decode().partition(":")
            return self._hosts[password], self._refusals.get(user, [])
        raise ProxyRefusalError(407, "The proxy needs the name and the password in $https_proxy.")


class _HttpPeer:
    """One end of an HTTP connection. Nothing is left in its buffer once `send` returns."""

    def __init__(
        self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, _MAX_HEAD_BYTES)
        self.reader = reader
        self.writer = writer
        writer.transport.set_write_buffer_limits(0)

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(_MAX_HEAD_BYTES))
        return event

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self.writer.drain()

    async def finish(self) -> None:
        """Let the other end close first. A reset could lose the last of what was sent."""
        self.writer.write_eof()
        async with asyncio.timeout(_LINGER_SECONDS):
            while await self.reader.read(_CHUNK_BYTES):
                pass


async def _receive_request(client: _HttpPeer) -> h11.Request | None:
    try:
        async with asyncio.timeout(_IDLE_SECONDS):
            event = await client.receive()
    except h11.RemoteProtocolError as error:
        raise ProxyRefusalError(error.error_status_hint, "The request is malformed.") from None
    return event if isinstance(event, h11.Request) else None


def _parse_target(request: h11.Request) -> tuple[HostPattern, bytes | None]:
    """Return a request's host, with its port, and its path. A tunnel has no path."""
    url = _HTTP_URL.fullmatch(request.target)
    is_tunnel = request.method == b"CONNECT"
    with suppress(ValueError):
        host = parse_host((url[1] if url and not is_tunnel else request.target).decode())
        if is_tunnel and host.port and not host.is_wildcard:
            return host, None
        if url and not host.is_wildcard:
            return replace(host, port=host.port or 80), b"/" + url[2].removeprefix(b"/")
    raise ProxyRefusalError(
        400, "The proxy passes only http:// URLs, and HTTPS by CONNECT, to a well-formed host."
    )


async def _refuse(client: _HttpPeer, refusal: ProxyRefusalError) -> None:
    body = f"Quire's sandbox: {refusal}\n".encode()
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    if refusal.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        headers.append(("Proxy-Authenticate", 'Basic realm="quire"'))
    reason = f"{HTTPStatus(refusal.status).phrase} (Quire's sandbox)"
    await client.send(h11.Response(status_code=refusal.status, reason=reason, headers=headers))
    await client.send(h11.Data(body), h11.EndOfMessage())


async def _tunnel(client: _HttpPeer, upstream: Upstream) -> None:
    await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
    upstream.writer.write(client.http.trailing_data[0])
    await _exchange(_copy(client.reader, upstream.writer), _copy(upstream.reader, client.writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()


async def _forward(
    client: _HttpPeer, request: h11.Request, host: HostPattern, path: bytes, upstream: Upstream
) -> None:
    """Pass one request on, over a connection of its own, and its response back."""
    server = _HttpPeer(h11.CLIENT, upstream.reader, upstream.writer)
    # The client's own `Host` could name another site at the same address.
    authority = str(host).removesuffix(":80").encode()
    headers = [(b"Host", authority), *_end_to_end(request), (b"Connection", b"close")]
    if upstream.http_proxy:
        path = b"http://" + authority + path
        headers += proxy_authorization(upstream.http_proxy)
    try:
        await server.send(h11.Request(method=request.method, target=path, headers=headers))
        await _exchange(_pass_body(client, server), _pass_response(server, client, upstream))
    except (OSError, h11.ProtocolError):
        if client.http.our_state is not h11.SEND_RESPONSE:
            raise
        raise ProxyRefusalError(502, f"{host} is allowed, but gave no HTTP response.") from None


async def _pass_body(client: _HttpPeer, server: _HttpPeer) -> None:
    """Pass a request's body on, and return if the client leaves."""
    while client.http.their_state is h11.SEND_BODY:
        await server.send(await client.receive())
    if following := await client.reader.read(_MAX_HEAD_BYTES):
        client.http.receive_data(following)
        await asyncio.Future()


async def _pass_response(server: _HttpPeer, client: _HttpPeer, upstream: Upstream) -> None:
    while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        event = await server.receive()
        if isinstance(event, h11.Response | h11.InformationalResponse):
            status = event.status_code
            if upstream.http_proxy and status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                label = upstream.http_proxy.label
                raise ProxyRefusalError(502, f"The password for {label} is missing or wrong.")
            event = type(event)(status_code=status, reason=event.reason, headers=_end_to_end(event))
        await client.send(event)


def _end_to_end(
    head: h11.Request | h11.Response | h11.InformationalResponse,
) -> list[tuple[bytes, bytes]]:
    # With both ways to tell a body's end, the next server might go by the other.
    is_chunked = b"transfer-encoding" in dict(head.headers)
    dropped = _HOP_HEADERS | {b"content-length"} if is_chunked else _HOP_HEADERS
    return [each for each in head.headers.raw_items() if each[0].lower() not in dropped]


async def _exchange(up: Coroutine[Any, Any, None], down: Coroutine[Any, Any, None]) -> None:
    """Run both directions until the server's ends. It has a while longer than the client's."""
    sending = asyncio.create_task(up)
    receiving = asyncio.create_task(down)
    try:
        await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait_for(receiving, _IDLE_SECONDS)
    finally:
        sending.cancel()
        receiving.cancel()
        await asyncio.gather(sending, receiving, return_exceptions=True)
