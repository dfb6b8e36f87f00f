"""Choosing between the default ports of a server whose releases differ in them."""

import json
import socket

from quire.models.runtimes import Runtime

_PROBE_SECONDS = 1
_MAX_BYTES = 1_000_000


def default_address(runtime: Runtime) -> str | None:
    """Return the address for a target that has no url: the default at which a server listens.

    If both listen, the former is kept, unless the program there is not a model server.
    """
    former = runtime.former_url
    if not (runtime.url and former and _is_listening(former)):
        return runtime.url
    return former if not _is_listening(runtime.url) or _is_model_server(former) else runtime.url


def _is_listening(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        probe.settimeout(_PROBE_SECONDS)
        return probe.connect_ex((host, int(port))) == 0


def _is_model_server(address: str) -> bool:
    """Return whether a model server is there. One that is loading or wants a key counts too."""
    from http.client import HTTPConnection, HTTPException

    connection = HTTPConnection(address, timeout=_PROBE_SECONDS)
    try:
        connection.request("GET", "/v1/models")
        with connection.getresponse() as response:
            answer = response.status, json.loads(response.read(_MAX_BYTES))
    except (OSError, HTTPException, ValueError, RecursionError):
        return False
    finally:
        connection.close()
    match answer:
        case (200, {"data": list()}) | (401 | 503, {"error": {"message": _}}):
            return True
    return False
