"""The names by which hosts are allowed: `name`, `*.domain` or an address, with a port or none."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address

from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.core.text import one_line

WEB_PORTS = (80, 443)

_HOST_AND_PORT = lazy_pattern(r"(\[[0-9a-f:.]+\]|[^:]+)(?::([1-9][0-9]{0,4}))?")
_LABEL = r"(?!-)[a-z0-9_-]{1,63}"
_NAME = lazy_pattern(rf"(?:\*\.{_LABEL}\.)?(?:{_LABEL}\.)*{_LABEL}")
# A resolver would take such a name for an address, in octal, hex or short form.
_NUMERIC = lazy_pattern(r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)")
# What ends in `/8` is a range of addresses, and must not be taken for the first of them.
_URL = lazy_pattern(r"(?i)(?![\d.]+/\d+$)(?:[a-z+]+://)?(?:[^/?#\\]*@)?([^/?#]*)(?:[/?#].*)?")
_OTHER_PROTOCOL = lazy_pattern(r"(?i)(?!(?:git\+)?https?:)[\w+]+://|git@")

_GITHUB_FILES = ("raw", "objects", "release-assets")
# The hosts to which a well-known one sends its clients for their downloads.
_COMPANIONS = {
    "pypi.org": ("files.pythonhosted.org",),
    "pypi.python.org": ("pypi.org", "files.pythonhosted.org"),
    "test.pypi.org": ("test-files.pythonhosted.org",),
    "github.com": (
        "codeload.github.com",
        *(f"{name}.githubusercontent.com" for name in _GITHUB_FILES),
    ),
    "crates.io": ("index.crates.io", "static.crates.io"),
    "index.crates.io": ("static.crates.io",),
    "anaconda.org": ("conda.anaconda.org",),
    "npmjs.com": ("registry.npmjs.org",),
    "npmjs.org": ("registry.npmjs.org",),
    "pkg.julialang.org": ("*.pkg.julialang.org", "storage.julialang.net"),
    "proxy.golang.org": ("sum.golang.org",),
    "huggingface.co": ("*.hf.co",),
    "sourceforge.net": ("downloads.sourceforge.net", "*.dl.sourceforge.net"),
    "downloads.sourceforge.net": ("*.dl.sourceforge.net",),
}


class HostPattern(Record, frozen=True):
    """A host, or with `*.` all those below a domain. With no `port`, it means 80 and 443."""

    name: str
    port: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    @property
    def is_wildcard(self) -> bool:
        return self.name.startswith("*.")

    def matches(self, name: str, port: int) -> bool:
        is_below = self.is_wildcard and name.endswith(self.name[1:])
        return port in self.ports and (name == self.name or is_below)

    def without_web_port(self) -> "HostPattern":
        return HostPattern(self.name) if self.port in WEB_PORTS else self


@lru_cache(maxsize=1024)
def parse_host(text: str) -> HostPattern:
    """Return the host that a text names, or raise `ValueError` with what to write instead."""
    plain = text.strip().lower()
    if plain.count(":") > 1 and not plain.startswith("["):
        plain = f"[{plain}]"
    if parts := _HOST_AND_PORT.fullmatch(plain):
        port = int(parts[2]) if parts[2] else None
        with suppress(ValueError):
            if (name := _plain_name(parts[1])) and (port or 0) <= 65535:
                return HostPattern(name, port)
    shown = one_line(text.rpartition("@")[2], 80)  # without a password
    raise ValueError(
        f"`{shown}` is not a host. Give a name or an address with no scheme or path, such as "
        "pypi.org, mirror.example.org:8443 or *.example.org"
    )


def hosts_to_ask_for(given: Iterable[str]) -> tuple[str, ...]:
    """Return hosts or URLs as plain hosts, with those that they cannot work without.

    Raise `ToolError` for what is neither.
    """
    hosts: list[str] = []
    for text in (part.strip() for each in given for part in each.split(",")):
        if _OTHER_PROTOCOL.match(text):
            raise ToolError("Only HTTP and HTTPS pass the sandbox's proxy. Use an https:// URL.")
        url = _URL.fullmatch(text)
        try:
            host = str(parse_host(url[1] if url else text).without_web_port())
        except ValueError as error:
            raise ToolError(f"{error}.") from None
        hosts += [host, *_COMPANIONS.get(host, ())]
    return tuple(dict.fromkeys(hosts))


def is_host_allowed(host: str, allowed: Iterable[str]) -> bool:
    """Tell whether a list of allowed hosts includes all that `host` stands for.

    A wildcard does not include a full name, since only that may lead to a private address.
    """
    try:
        asked = parse_host(host)
    except ValueError:
        return False
    listed = [each for each in valid_hosts(allowed) if each.is_wildcard == asked.is_wildcard]
    return all(any(each.matches(asked.name, port) for each in listed) for port in asked.ports)


def valid_hosts(texts: Iterable[str]) -> list[HostPattern]:
    """Parse hosts, and leave out what is malformed, which therefore allows nothing."""
    hosts = []
    for text in texts:
        with suppress(ValueError):
            hosts.append(parse_host(text))
    return hosts


def _plain_name(text: str) -> str | None:
    if text.startswith("[") and text.endswith("]"):
        return str(IPv6Address(text[1:-1]))
    name = (text if text.isascii() else text.encode("idna").decode()).removesuffix(".")
    if _NUMERIC.fullmatch(name):
        return str(IPv4Address(name))
    return name if len(name) <= 253 and _NAME.fullmatch(name) else None
