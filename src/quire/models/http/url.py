"""The address of a target."""

import os
import re
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from quire.core.errors import UsageError
from quire.core.proxies import is_loopback

_PROXY_VARIABLES = ("http_proxy", "all_proxy")
_USER = re.compile(r"(?<=://)[^/?#]*(?=@)")


class Url(SplitResult):
    """A parsed url."""

    def __str__(self) -> str:
        return self.geturl()

    @property
    def server(self) -> str:
        """The host and port. Unlike `netloc`, it holds no password."""
        return self.netloc.rpartition("@")[2]

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.hostname or "")

    @property
    def is_plain(self) -> bool:
        """Whether neither TLS nor any proxy variable applies to it."""
        has_proxy = any(v for name, v in os.environ.items() if name.lower() in _PROXY_VARIABLES)
        return self.scheme == "http" and (self.is_loopback or not has_proxy)

    def at(self, path: str, **query: str) -> "Url":
        """Return another path on the same server. The `query` is added to this one's."""
        joined = "&".join(filter(None, (self.query, urlencode(query))))
        return self._replace(path=path, query=joined, fragment="")


def api_root(address: str, target: str) -> Url:
    """Complete an address: the scheme is http and the path /v1 unless others are given."""
    whole = address if "://" in address else f"http://{address}"
    try:  # a bracket in a password would be taken for that of an IPv6 address
        url = Url(*urlsplit(_USER.sub(lambda user: quote(user[0], safe=":%"), whole)))
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:  # its words may quote a password
        is_valid = False
    if not (is_valid and address.isprintable()):
        raise UsageError(
            f"The url of target `{target}` cannot be used: it needs http or https, a host and a "
            "valid port, as in http://127.0.0.1:8080."
        )
    return url.at(url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
