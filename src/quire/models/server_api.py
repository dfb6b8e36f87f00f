"""The parts from which a module in `servers` is built.

They are the `ServerApi` that it declares, the connection on which it asks, and readers for JSON of
unknown shape, to which a field of the wrong type counts as absent.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from quire.core.errors import ModelError
from quire.core.text import MB
from quire.models.catalog import ServedModel
from quire.models.failures import (
    GATEWAY_REMEDY,
    UnreachableError,
    is_from_gateway,
    key_remedy,
    unreachable,
)
from quire.models.http import client_for
from quire.models.http.exchange import (
    FROM_QUIRE,
    WITH_JSON,
    HttpClient,
    HttpError,
    ProtocolError,
    merged,
)
from quire.models.http.url import Url, api_root
from quire.models.route import address_of, sendable
from quire.models.runtimes import RUNTIMES, Runtime
from quire.settings.schema import Target

_MOST_BYTES = 32 * MB
_ENDINGS = ("/messages", "/v1", "/chat", "/api")

_MOST = 2**31


class ServerConnection:
    """A path that starts with a slash is under the server's root, and any other under its API's."""

    def __init__(
        self, target: Target, root: Url, client: HttpClient, headers: dict[str, str]
    ) -> None:
        self.target, self._root, self._client, self._headers = target, root, client, headers
        self.where = f"`{target.id}` at {root.server}"

    async def ask(self, path: str, body: object = None, **query: str) -> Any:
        """Return the JSON at a path, or None if the server has none. A `body` is posted."""
        status, text = await self._exchange(path, body, query)
        self._check_key(status, text)
        if status == 429 or status >= 500:
            busy = ModelError(
                f"Target {self.where} answered {status}, so it may be busy or still loading. "
                "Wait, then run `quire targets --probe`.",
                transient=True,
            )
            busy.status = status
            busy.said = text.decode(errors="replace").lower()
            raise busy
        try:
            return json.loads(text) if status == 200 else None
        except (ValueError, RecursionError):
            return None

    async def order(self, path: str, body: object) -> None:
        """Post a command, or raise if it is refused."""
        status, text = await self._exchange(path, body, {})
        self._check_key(status, text)
        if status >= 300:
            raise ModelError(
                f"Target {self.where} answered {status} to {path}. "
                f"See what it has loaded with `quire models --target {self.target.id}`."
            )

    def stranger(self) -> ModelError:
        return ModelError(
            f"Target {self.where} does not answer as a model server of the runtime "
            f"`{self.target.runtime}`. Correct its settings, then run `quire targets --probe`."
        )

    def _check_key(self, status: int, text: bytes) -> None:
        if status != 200 and is_from_gateway(status, text.decode(errors="replace").lower()):
            raise ModelError(f"Target {self.where} answered {status}. {GATEWAY_REMEDY}")
        # Google refuses a key with 400.
        if status in (401, 403) or (status == 400 and b"api key" in text.lower()):
            raise ModelError(
                f"Target {self.where} wants a valid key ({status}). {key_remedy(self.target.id)}"
            )

    async def _exchange(self, path: str, body: object, query: dict[str, str]) -> tuple[int, bytes]:
        base = self._root.path
        for ending in _ENDINGS if path.startswith("/") else ():
            base = base.removesuffix(ending)
        url, text = self._root.at(f"{base}/{path.lstrip('/')}", **query), bytearray()
        sent = None if body is None else json.dumps(body).encode()
        headers = merged(WITH_JSON if sent else {}, self._headers)
        async with self._client.request(url, headers, sent) as response:
            async for piece in response.body:
                text += piece
                if len(text) > _MOST_BYTES:
                    raise self.stranger()
        return response.status, bytes(text)


def bearer_auth(_runtime: Runtime, key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, slots=True)
class ServerApi:
    """How to talk to one kind of server. Each module in `servers` has one, named `API`."""

    list_models: Callable[[ServerConnection], Awaitable[list[ServedModel]]]
    """Lists the chat models. It must neither load a model nor cost a completion."""
    unload: Callable[[ServerConnection, ServedModel], Awaitable[None]] | None = None
    """Asks the server to unload a model. None means that the server cannot."""
    owners: tuple[str, ...] = ()
    """Discovery recognises the server if its `/v1/models` has one of these as an `owned_by`."""
    probes: tuple[tuple[str, str], ...] = ()
    """Failing that, by a path and a field: the JSON at the path has a list in that field."""
    auth_headers: Callable[[Runtime, str | None], dict[str, str]] = bearer_auth


def load_api(runtime: Runtime) -> ServerApi:
    """Import the module in `servers` that a runtime names as its `server`, and return its API."""
    api: ServerApi = import_module(f"quire.models.servers.{runtime.server}").API
    return api


@asynccontextmanager
async def open_connection(
    target: Target, key: str | None, seconds: float
) -> AsyncIterator[ServerConnection]:
    """Yield a connection on which everything must be over within `seconds`."""
    root = api_root(address_of(target), target.id)
    runtime = RUNTIMES[target.runtime]
    auth = load_api(runtime).auth_headers(runtime, sendable(target, key))
    headers = merged(FROM_QUIRE, auth, target.auth.headers)
    async with aclosing(client_for(root)) as client:
        connection = ServerConnection(target, root, client, headers)
        try:
            async with asyncio.timeout(seconds):
                yield connection
        except TimeoutError:
            raise UnreachableError(
                unreachable(connection.where, f"no answer in {seconds:g} s")
            ) from None
        except ProtocolError:  # its words may quote what was sent or received
            raise connection.stranger() from None
        except HttpError as error:
            cause = str(error).rstrip(".")
            raise UnreachableError(unreachable(connection.where, cause)) from None


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def size(*candidates: Any) -> int | None:
    """Return the first that is a plausible count."""
    return next((each for each in candidates if type(each) is int and 0 < each < _MOST), None)


def count(value: Any) -> int | None:
    """Return a positive whole number of any size."""
    return value if type(value) is int and value > 0 else None


def flag(*candidates: Any) -> bool | None:
    return next((each for each in candidates if isinstance(each, bool)), None)


def words(value: Any) -> tuple[str, ...]:
    return tuple(filter(is_name, value)) if isinstance(value, list) else ()


def has(value: Any, word: str) -> bool | None:
    """Tell whether a list holds a word, or None if there is no list."""
    return word in value if isinstance(value, list) else None


def rows(value: Any, key: str) -> dict[str, dict[str, Any]]:
    """Index a list of objects by the name that each has under `key`."""
    listed = value if isinstance(value, list) else ()
    return {row[key]: row for row in listed if is_name(at(row, key))}


def is_name(value: Any) -> bool:
    """Names are shown in a terminal, so one that holds a control character is none."""
    return isinstance(value, str) and value != "" and value.isprintable()
