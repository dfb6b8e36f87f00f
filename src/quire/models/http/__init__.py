"""HTTP to one model server, with the user's proxy and certificate settings."""

import os
import re
from collections.abc import Mapping

from quire.core.version import VERSION
from quire.models.http.exchange import Client
from quire.models.http.url import Url

_PLAIN = re.compile(r"http://[\w.:\[\]-]+/[!-~]*", re.ASCII)
"""No TLS, no password, and nothing that must be encoded."""
_PROXY_VARIABLES = ("http_proxy", "all_proxy")


def client_for(url: Url, headers: Mapping[str, str]) -> Client:
    """Of two `headers` that differ only in letter case, the later is sent."""
    given = {name.title(): value for name, value in headers.items()}
    given = {"User-Agent": f"quire/{VERSION}", "Content-Type": "application/json"} | given
    has_proxy = any(v for name, v in os.environ.items() if name.lower() in _PROXY_VARIABLES)
    if _PLAIN.fullmatch(str(url)) and (url.is_loopback or not has_proxy):
        from quire.models.http.plain import PlainClient

        return PlainClient(url, given)
    from quire.models.http.general import GeneralClient

    return GeneralClient(url, given)
