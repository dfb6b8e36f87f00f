"""Choosing the one proxy that the environment gives for a url."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit

from quire.core.errors import UsageError
from quire.core.patterns import lazy_pattern
from quire.core.records import Record

# Desktops write `socks://` for SOCKS 5.
_SCHEMES = {"socks": "socks5"} | {name: name for name in ("http", "https", "socks5", "socks5h")}
_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_NO_PROXY_ENTRY = lazy_pattern(r"(?:(\w+)://)?(\[.*\]|[^:]*|.*:.*:.*?)(?::(\d{1,5}))?")


class Proxy(Record, frozen=True):
    """A proxy server. The `url` may hold a password, so messages use the `label`."""

    url: str
    label: str


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def proxy_for(address: str) -> Proxy | None:
    """Return the proxy for a url, or None to go direct. Raise `UsageError` if it is unusable."""
    url = urlsplit(address)
    proxies = _read_proxy_variables()
    exceptions = proxies.get("no", "").lower().replace(",", " ").split()
    if is_loopback(url.hostname or "") or any(_is_exempt(entry, url) for entry in exceptions):
        return None
    return _parse_proxy(url.scheme, proxies)


def normalise_proxy_variables() -> None:
    """Leave only usable proxies in the environment, for a library that builds all that it finds."""
    proxies = _read_proxy_variables()
    for name in list(os.environ):
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            del os.environ[name]
    for scheme in ("http", "https"):
        with suppress(UsageError):
            if proxy := _parse_proxy(scheme, proxies):
                os.environ[f"{scheme}_proxy"] = proxy.url


def _read_proxy_variables() -> dict[str, str]:
    from urllib.request import getproxies  # slow to load, and most targets are plain

    return getproxies()


def _parse_proxy(scheme: str, proxies: dict[str, str]) -> Proxy | None:
    kind = scheme if proxies.get(scheme) else "all"
    if not (given := proxies.get(kind, "").strip()):
        return None
    variable = f"{kind}_proxy" if os.environ.get(f"{kind}_proxy") else f"{kind.upper()}_PROXY"
    with suppress(ValueError, KeyError):  # their messages may quote a password
        url = urlsplit(given if "://" in given else f"http://{given}")
        protocol = _SCHEMES[url.scheme]
        if url.hostname and given.isprintable():
            netloc = url.netloc if url.port else f"{url.netloc.rstrip(':')}:{_PORTS[protocol]}"
            label = f"the proxy {netloc.rpartition('@')[2]} ({variable})"
            return Proxy(f"{protocol}://{netloc}", label)
    raise UsageError(
        f"The proxy in {variable} cannot be used. Give it as http://, https://, socks5:// or "
        "socks5h:// with a host and a port, or name the host to be reached in NO_PROXY."
    )


def _is_exempt(entry: str, url: SplitResult) -> bool:
    """Tell whether an entry of NO_PROXY names a url: as a host, a domain, a pattern or a range."""
    if not (parts := _NO_PROXY_ENTRY.fullmatch(entry.rstrip("/"))):
        return False
    scheme, name, port = parts.groups()
    if scheme not in (None, "all", url.scheme):
        return False
    if port and int(port) != (url.port or _PORTS.get(url.scheme)):
        return False
    host = (url.hostname or "").rstrip(".")
    name = name.replace("[", "").replace("]", "").strip(".")
    with suppress(ValueError):
        network = ip_network(name, strict=False)
        return ip_address(host) in network
    return fnmatchcase(host, name) or host.endswith(f".{name}")
