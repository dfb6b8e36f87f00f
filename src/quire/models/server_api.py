"""The interface of a module in `servers`: its `ServerApi`, and the connection that it uses."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from importlib import import_module
from typing import Any

from quire.core.errors import ModelError
from quire.core.records import Record
from quire.core.text import MB
from quire.models.catalog import ServedModel
from quire.models.failures import (
    GATEWAY_REMEDY,
    UnreachableError,
    is_from_gateway,
    key_remedy,
    unreachable_message,
)
from quire.models.http import create_client
from quire.models.http.exchange import (
    JSON_CONTENT,
    USER_AGENT,
    HttpClient,
    HttpError,
    ProtocolError,
    Url,
    api_root,
    merge_headers,
)
from quire.models.route import check_headers, target_address
from quire.models.runtimes import RUNTIMES, Runtime
from quire.settings.schema import Target

_MAX_BYTES = 32 * MB
_API_SUFFIXES = ("/messages", "/v1", "/chat", "/api")


class ServerConnection:
    """A connection for asking one server about its models. Failures raise `ModelError`.

    A path that starts with a slash is under the server's root, and any other under its API's.
    """

    def __init__(
        self, target: Target, root: Url, client: HttpClient, headers: dict[str, str]
    ) -> None:
        self.target = target
        self._root = root
        self._client = client
        self._headers = headers
        self.where = f"`{target.id}` at {root.server}"

    async def request_json(self, path: str, body: object = None, **query: str) -> Any:
        """Return the JSON at a path, or None if the server has none. A `body` is posted."""
        status, text = await self._request(path, body, query)
        self._check_access(status, text)
        if status == 429 or status >= 500:
            busy = ModelError(
                f"Target {self.where} answered {status}, so it may be busy or still loading. "
                "Wait, then run `quire targets --probe`.",
                transient=True,
            )
            busy.status = status
            busy.response_text = text.decode(errors="replace").lower()
            raise busy
        try:
            return json.loads(text) if status == 200 else None
        except (ValueError, RecursionError):
            return None

    async def post_command(self, path: str, body: object) -> None:
        """Post a command, or raise if it is refused."""
        status, text = await self._request(path, body, {})
        self._check_access(status, text)
        if status >= 300:
            raise ModelError(
                f"Target {self.where} answered {status} to {path}. "
                f"See what it has loaded with `quire models --target {self.target.id}`."
            )

    def wrong_server_error(self) -> ModelError:
        """Return the error for an answer that is not of the target's runtime."""
        return ModelError(
            f"Target {self.where} does not answer as a model server of the runtime "
            f"`{self.target.runtime}`. Correct its settings, then run `quire targets --probe`."
        )

    def _check_access(self, status: int, text: bytes) -> None:
        if status != 200 and is_from_gateway(status, text.decode(errors="replace").lower()):
            raise ModelError(f"Target {self.where} answered {status}. {GATEWAY_REMEDY}")
        # Google refuses a key with 400.
        if status in (401, 403) or (status == 400 and b"api key" in text.lower()):
            raise ModelError(
                f"Target {self.where} wants a valid key ({status}). {key_remedy(self.target.id)}"
            )

    async def _request(self, path: str, body: object, query: dict[str, str]) -> tuple[int, bytes]:
        base = self._root.path
        for ending in _API_SUFFIXES if path.startswith("/") else ():
            base = base.removesuffix(ending)
        url = self._root.at(f"{base}/{path.lstrip('/')}", **query)
        text = bytearray()
        sent = None if body is None else [json.dumps(body).encode()]
        headers = merge_headers(JSON_CONTENT if sent else {}, self._headers)
        async with self._client.request(url, headers, sent) as response:
            async for piece in response.body:
                text += piece
                if len(text) > _MAX_BYTES:
                    raise self.wrong_server_error()
        return response.status, bytes(text)


def bearer_auth(_runtime: Runtime, key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


class ServerApi(Record, frozen=True):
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
    root = api_root(target_address(target), target.id)
    runtime = RUNTIMES[target.runtime]
    auth = load_api(runtime).auth_headers(runtime, check_headers(target, key))
    headers = merge_headers(USER_AGENT, auth, target.auth.headers)
    async with aclosing(create_client(root)) as client:
        connection = ServerConnection(target, root, client, headers)
        try:
            async with asyncio.timeout(seconds):
                yield connection
        except TimeoutError:
            raise UnreachableError(
                unreachable_message(connection.where, f"no answer in {seconds:g} s")
            ) from None
        except ProtocolError:  # its words may quote what was sent or received
            raise connection.wrong_server_error() from None
        except HttpError as error:
            cause = str(error).rstrip(".")
            raise UnreachableError(unreachable_message(connection.where, cause)) from None
