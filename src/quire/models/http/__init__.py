"""HTTP to one model server, with the user's proxy and certificate settings."""

import re

from quire.models.http.exchange import HttpClient, Url

_SIMPLE = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(?!.*/\.)/[\w/.~%?&=+-]*", re.ASCII
)
"""A url with no password, and nothing that must be encoded or shortened."""


def create_client(url: Url) -> HttpClient:
    """Return the client that loads sooner, if it can do all that this url needs."""
    if url.is_direct and _SIMPLE.fullmatch(str(url)):
        from quire.models.http.direct import DirectClient

        return DirectClient(url)
    from quire.models.http.general import HttpxClient

    return HttpxClient(url)
