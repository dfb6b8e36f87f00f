"""Keeping a command that is on its node's network to the nodes of its own job."""

import errno
import os
import re
import socket
from collections.abc import Collection, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from quire.core.records import Record
from quire.workspace.interception.operations import read_memory
from quire.workspace.interception.seccomp import NotificationListener, PausedCall

_LISTENING = re.compile(r"(?m)^ *\d+: \w+:(\w+) \w+:\w+ 0A ")
_ABSTRACT = re.compile(rb"(?m)^(?:\S+ +){7}@(.*)$")
_FIRST_OPEN_PORT = 1024
_TYPE_BITS = 0xF
_MAX_ADDRESS = 128


class Peer(Record, frozen=True):
    """A node's addresses, and the ports of the servers there that are not the job's own."""

    addresses: frozenset[str]
    closed_ports: frozenset[int]


def this_peer() -> Peer:
    """Describe this node. Every server that is listening now counts as somebody else's."""
    import psutil

    entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
    addresses = (e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6))
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return Peer(
        frozenset(each.partition("%")[0] for each in addresses),
        frozenset(int(port, 16) for port in _LISTENING.findall(tables)),
    )


class PeerGuard:
    """Answers a command's socket calls. It is called from the supervisor's thread.

    The command gets TCP to its peers and nothing else. As with paths, an address is read from the
    caller's memory, so a program that is written to race the check can pass it.
    """

    def __init__(self, own: Peer) -> None:
        self.own = own
        self._closed: dict[IPv4Address | IPv6Address, Collection[int]] = {}
        names = _ABSTRACT.findall(Path("/proc/net/unix").read_bytes())
        self._abstract = {name.rstrip(b"@") for name in names}
        self.admit([])

    def admit(self, peers: Iterable[Peer]) -> None:
        """Open the way to these nodes. An address that this node has too means this node."""
        self._closed = self._closed | {
            ip_address(address): peer.closed_ports
            for peer in (*peers, self.own)
            for address in peer.addresses
        }

    def answer(self, listener: NotificationListener, call: PausedCall) -> None:
        try:
            if call.syscall.kind == "socket":
                self._answer_socket(listener, call)
            else:
                listener.answer(call, self._refusal(call))
        except OSError as error:
            listener.answer(call, error.errno or errno.EPERM)

    def _answer_socket(self, listener: NotificationListener, call: PausedCall) -> None:
        family, flags, protocol = (each & 0xFFFFFFFF for each in call.arguments[:3])
        kind = flags & _TYPE_BITS
        is_internet = family in (socket.AF_INET, socket.AF_INET6)
        if is_internet and kind == socket.SOCK_DGRAM:
            # MPI asks one of these for the interfaces, which a TCP socket can tell it as well.
            with socket.socket(family) as substitute:
                substitute.setblocking(not flags & os.O_NONBLOCK)
                listener.answer_with(call, substitute.fileno(), flags & os.O_CLOEXEC)
            return
        is_tcp = is_internet and kind == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP)
        is_local = family in (socket.AF_UNIX, socket.AF_NETLINK)
        listener.answer(call, 0 if is_tcp or is_local else errno.EAFNOSUPPORT)

    def _refusal(self, call: PausedCall) -> int:
        """Return the error number with which a call must fail, or 0."""
        if call.syscall.kind not in ("connect", "bind"):
            return errno.EOPNOTSUPP
        size = min(call.arguments[2] & 0xFFFFFFFF, _MAX_ADDRESS)
        raw = read_memory(call.thread, call.arguments[1], size).ljust(_MAX_ADDRESS, b"\0")
        family = int.from_bytes(raw[:2], "little")
        is_bind = call.syscall.kind == "bind"
        if family == socket.AF_UNIX and not (is_bind or raw[2]):
            name = raw[3:].replace(b"\0", b"@").rstrip(b"@")
            return errno.ECONNREFUSED if name in self._abstract else 0
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        port = int.from_bytes(raw[2:4])
        if is_bind:  # its server may have ended, but the peers would still be refused there
            return errno.EADDRINUSE if port in self.own.closed_ports else 0
        address = ip_address(raw[4:8] if family == socket.AF_INET else raw[8:24])
        address = getattr(address, "ipv4_mapped", None) or address
        is_own = address.is_loopback or address.is_unspecified
        closed = self.own.closed_ports if is_own else self._closed.get(address)
        if closed is None:
            return errno.ENETUNREACH
        return errno.ECONNREFUSED if port < _FIRST_OPEN_PORT or port in closed else 0
