"""Choosing between the default ports of a server whose releases differ in them."""

import json
import socket

from quire.models.runtimes import Runtime

_SECONDS = 1
_MOST_BYTES = 1_000_000


def default_address(runtime: Runtime) -> str | None:
    """Return the address for a target that has no url: the default at which a server listens.

    If both listen, the former is kept, unless the program there is not a model server.
    """
    former = runtime.former_url
    if not (runtime.url and former and _listens(former)):
        return runtime.url
    return former if not _listens(runtime.url) or _serves_models(former) else runtime.url


def _listens(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        probe.settimeout(_SECONDS)
        return probe.connect_ex((host, int(port))) == 0


def _serves_models(address: str) -> bool:
    """A server that is loading, or that wants a key, gives an error in place of its list."""
    from http.client import HTTPConnection, HTTPException

    connection = HTTPConnection(address, timeout=_SECONDS)
    try:
        connection.request("GET", "/v1/models")
        with connection.getresponse() as response:
            answer = response.status, json.loads(response.read(_MOST_BYTES))
    except (OSError, HTTPException, ValueError, RecursionError):
        return False
    finally:
        connection.close()
    match answer:
        case (200, {"data": list()}) | (401 | 503, {"error": {"message": _}}):
            return True
    return False
