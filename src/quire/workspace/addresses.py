"""The rule for which network addresses may be reached. Nothing here resolves or connects."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from quire.core.errors import UsageError
from quire.core.patterns import lazy_pattern

SETTING = "web.allowPrivate"

Address = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
# Clouds serve their own hosts from these, which `ipaddress` may call global or merely private.
_CLOUD_NETWORKS = tuple(
    map(ip_network, ("192.0.0.0/24", "168.63.129.16", "100.100.100.200", "fd00:ec2::/32"))
)
_DOMAIN = lazy_pattern(r"(?:[\w-]+\.)+[a-z][\w-]*")
_LOCAL_DOMAINS = (".localhost", ".localdomain", ".local", ".internal", ".lan", ".home.arpa")


def parse_address(host: str) -> Address | None:
    """Return the address that a host spells, in decimal, octal, hex or short form too."""
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host.removesuffix(".")))
    return None


def private_kind(address: Address) -> str | None:
    """Return why an address is not on the public internet, or None if it is."""
    address = _embedded_ipv4(address)
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    kinds = {
        "unspecified": address.is_unspecified,
        "loopback": address.is_loopback,
        "link-local": address.is_link_local,
        "multicast": address.is_multicast,
        "reserved": address.is_reserved or any(address in network for network in _CLOUD_NETWORKS),
        "private": site_local or not address.is_global,
    }
    return next((kind for kind, holds in kinds.items() if holds), None)


def _embedded_ipv4(address: Address) -> Address:
    """Return the IPv4 address that an IPv6 one stands for, if there is one."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


class AddressRule:
    """A rule that allows public addresses, and the hosts and ranges that the user lists."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if set(entry) & set("/:* "):
                    raise UsageError(
                        f"`{SETTING}` holds `{entry}`. Give a host name, an address or a range "
                        "such as 10.0.0.0/8, with no scheme, port or wildcard."
                    ) from None
                self._names.add(_normalise_host(entry))

    def lists(self, host: str) -> bool:
        """Tell whether the user has listed a name, or a range that holds an address."""
        address = parse_address(host)
        is_in_range = address is not None and any(address in each for each in self._networks)
        return is_in_range or _normalise_host(host) in self._names

    def refusal(self, host: str, addresses: Iterable[Address]) -> str | None:
        """Return why a host is refused, if it is. With no addresses, only its name is judged."""
        name = _normalise_host(host)
        found = list(addresses)
        if name in self._names:
            return None
        if not found and (not _DOMAIN.fullmatch(name) or name.endswith(_LOCAL_DOMAINS)):
            return f"{host} is not a public name"
        for address in found:
            listed = any(_embedded_ipv4(address) in net or address in net for net in self._networks)
            if not listed and (kind := private_kind(address)):
                where = host if host == str(address) else f"{host}, at {address},"
                return f"{where} is not a public address ({kind})"
        return None


def _normalise_host(host: str) -> str:
    return host.lower().removesuffix(".")
