"""The proxy's way out: judging a host, and connecting to it directly or by the site's proxy."""

import asyncio
import socket
import ssl
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.hosts import HostPattern
from quire.core.records import Record
from quire.settings.proxies import Proxy, proxy_for
from quire.workspace.addresses import Address, AddressRule, parse_address, private_kind

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 3
_LOOK_UP_KEPT_SECONDS = 30
_SOCKS_ADDRESS_BYTES = {1: 4, 4: 16}

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ProxyRefusalError(QuireError):
    """A request that the proxy does not pass on, with the HTTP status that answers it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Upstream(Record, frozen=True):
    """A connection for one request. It leads to the host, unless it has an `http_proxy`."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    http_proxy: Proxy | None = None


class HostConnector:
    """A maker of connections to allowed hosts."""

    def __init__(self) -> None:
        self._look_ups: dict[str, asyncio.Task[list[Address]]] = {}

    async def connect(
        self, host: HostPattern, allowed: Sequence[HostPattern], *, is_tunnel: bool
    ) -> Upstream:
        """Connect to a host's first port, or raise `ProxyRefusalError`."""
        port = host.ports[0]
        # Before any look-up, since a name can itself carry data out.
        if not any(each.matches(host.name, port) for each in allowed):
            raise ProxyRefusalError(403, f"{_shown(host)} is not an allowed host. {_advice(host)}")
        addresses = await self._resolve(host.name)
        try:
            is_local = any(address.is_loopback for address in addresses)
            proxy = None if is_local else proxy_for(f"{'https' if is_tunnel else 'http'}://{host}")
        except UsageError as error:
            raise ProxyRefusalError(502, f"{error} Tell the user.") from None
        if not (addresses or proxy):
            raise ProxyRefusalError(502, f"{host.name} cannot be resolved. Check its spelling.")
        _judge_addresses(host, addresses, allowed)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if proxy:  # its own rules are about names, so it gets the name
                    return await _connect_by_proxy(proxy, host, is_tunnel=is_tunnel)
                return Upstream(*await _connect_directly(addresses, port))
        except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
            way = f" through {proxy.label}" if proxy else ""
            reason = describe_error(error) or "no answer came"
            message = f"{_shown(host)} is allowed, but cannot be reached{way}: {reason}."
            if is_local:
                message += " To reach a server that a command started, ask for no host."
            raise ProxyRefusalError(502, message) from None

    async def _resolve(self, name: str) -> list[Address]:
        """Look a name up once for many connections, since each look-up holds a shared thread."""
        if address := parse_address(name):
            return [address]
        if name not in self._look_ups:
            loop = asyncio.get_running_loop()
            task = self._look_ups[name] = loop.create_task(_look_up(name))
            task.add_done_callback(
                lambda _: loop.call_later(_LOOK_UP_KEPT_SECONDS, self._look_ups.pop, name)
            )
        return await asyncio.shield(self._look_ups[name])


def proxy_authorization(proxy: Proxy) -> list[tuple[bytes, bytes]]:
    """Return the header that carries an HTTP proxy's password, if it has one."""
    url = urlsplit(proxy.url)
    value = b"Basic " + b64encode(b":".join(_credentials(url)))
    return [(b"Proxy-Authorization", value)] if url.username else []


async def _look_up(name: str) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def _judge_addresses(
    host: HostPattern, addresses: Sequence[Address], allowed: Sequence[HostPattern]
) -> None:
    """Refuse what is not public, unless it is named.

    A full name may lead to a private address, as a site's mirror does, and `localhost` to loopback.
    Any other needs the address itself on the list.
    """
    named = [each.name for each in allowed if host.ports[0] in each.ports]
    rule = AddressRule(filter(parse_address, named))
    if host.name in named:
        expected = "loopback" if host.name == "localhost" else "private"
        if not (addresses := [each for each in addresses if private_kind(each) != expected]):
            return
    if refusal := rule.refusal(host.name, addresses):
        kinds = {private_kind(address) for address in addresses}
        advice = "It is open only if the user allows that address itself."
        if kinds <= {None, "private"}:
            advice = f"A wildcard opens only public hosts. {_advice(host)}"
        raise ProxyRefusalError(403, f"{refusal}. {advice}")


def _shown(host: HostPattern) -> str:
    return str(host.without_web_port())


def _advice(host: HostPattern) -> str:
    return f'If the task needs it, repeat the command with options={{"hosts":["{_shown(host)}"]}}.'


async def _connect_directly(addresses: Sequence[Address], port: int) -> Streams:
    """Connect to an address that was judged, because a second look-up could give another."""
    *others, last = map(str, addresses)
    for address in others:
        with suppress(OSError):
            async with asyncio.timeout(_NEXT_ADDRESS_SECONDS):
                return await asyncio.open_connection(address, port)
    return await asyncio.open_connection(last, port)


async def _connect_by_proxy(proxy: Proxy, host: HostPattern, *, is_tunnel: bool) -> Upstream:
    url = urlsplit(proxy.url)
    tls = ssl.create_default_context() if url.scheme == "https" else None
    reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=tls)
    try:
        if url.scheme.startswith("socks"):
            await _open_socks_tunnel(reader, writer, url, host)
        elif is_tunnel:
            await _open_http_tunnel(reader, writer, proxy, host)
        else:  # many proxies give no tunnel to port 80
            return Upstream(reader, writer, proxy)
    except BaseException:
        writer.transport.abort()
        raise
    return Upstream(reader, writer)


async def _open_http_tunnel(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: Proxy, host: HostPattern
) -> None:
    head = [f"CONNECT {host} HTTP/1.1".encode(), f"Host: {host}".encode()]
    head += map(b": ".join, proxy_authorization(proxy))
    writer.write(b"\r\n".join(head) + b"\r\n\r\n")
    answer = await reader.readuntil(b"\r\n\r\n")
    if not (answer.startswith(b"HTTP/1.") and (status := answer[9:12]).isdigit()):
        raise OSError("it does not answer as an HTTP proxy")
    if not status.startswith(b"2"):
        raise OSError(f"it refused, with status {status.decode()}")


async def _open_socks_tunnel(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, url: SplitResult, host: HostPattern
) -> None:
    """Speak SOCKS 5, as RFC 1928 and RFC 1929 give it."""
    writer.write(b"\5\2\0\2" if url.username else b"\5\1\0")
    method = await reader.readexactly(2)
    if method == b"\5\2":
        writer.write(b"\1" + b"".join(map(_with_length, _credentials(url))))
        if (await reader.readexactly(2))[1]:
            raise OSError("it refused the password")
    elif method != b"\5\0":
        raise OSError("it wants a password, or does not answer as SOCKS 5")
    target = b"\3" + _with_length(host.name.encode())
    if address := parse_address(host.name):
        target = (b"\1" if address.version == 4 else b"\4") + address.packed
    writer.write(b"\5\1\0" + target + host.ports[0].to_bytes(2))
    _, failure, _, kind = await reader.readexactly(4)
    if failure:
        raise OSError(f"it refused, with SOCKS code {failure}")
    length = _SOCKS_ADDRESS_BYTES.get(kind) or (await reader.readexactly(1))[0]
    await reader.readexactly(length + 2)


def _credentials(url: SplitResult) -> tuple[bytes, bytes]:
    return unquote_to_bytes(url.username or ""), unquote_to_bytes(url.password or "")


def _with_length(data: bytes) -> bytes:
    return bytes([len(data)]) + data
