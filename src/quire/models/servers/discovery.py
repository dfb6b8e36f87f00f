"""Finding the model servers that run on this machine."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.models.runtimes import RUNTIMES
from quire.models.served import ServedModel
from quire.models.servers.connection import ServerConnection, open_connection
from quire.models.servers.fields import at
from quire.models.servers.openai import described, listing
from quire.models.servers.surveys import survey
from quire.settings.paths import Paths
from quire.settings.schema import Target

_USUAL = {
    url.partition("/")[0]: runtime.id
    for runtime in RUNTIMES.values()
    for url in (runtime.former_url, runtime.url)
    if url and not runtime.is_cloud
}
_OWNERS = {name: name for name in ("llamacpp", "vllm", "sglang", "lemonade")}
_OWNERS["llama-swap"] = "llamacpp"
# Lemonade also imitates Ollama, so it is asked after first.
_SIGNS = (
    ("lemonade", "/api/v1/health", "all_models_loaded"),
    ("lmstudio", "/api/v1/models", "models"),
    ("lmstudio", "/api/v0/models", "data"),
    ("ollama-native", "/api/tags", "models"),
)


async def discover(
    paths: Paths, *, addresses: Iterable[str] = tuple(_USUAL), seconds: float = 1
) -> list[tuple[Target, list[ServedModel]]]:
    """Try each `host:port` at once, with no key. A server is known by its answers, not its port."""
    found = await asyncio.gather(*(_look(address, paths, seconds) for address in addresses))
    named: dict[str, tuple[Target, list[ServedModel]]] = {}
    for target, served in filter(None, found):
        if target.id in named:  # there is a server at each of its runtime's default ports
            target = replace(target, id=_with_port(target.runtime, target.url or ""))
        named[target.id] = target, served
    return list(named.values())


async def _look(
    address: str, paths: Paths, seconds: float
) -> tuple[Target, list[ServedModel]] | None:
    found = None
    with suppress(ModelError, TimeoutError):
        async with asyncio.timeout(seconds):
            async with open_connection(
                _target("openai-compat", address), None, seconds
            ) as connection:
                listed = [described(row) for row in await listing(connection)]
                target = _target(await _runtime(connection, listed), address)
            found = target, listed  # this stands if the details are slow or need a key
            found = target, await survey(target, paths, None)
    return found


async def _runtime(connection: ServerConnection, listed: list[ServedModel]) -> str:
    if known := next((_OWNERS[m.owner] for m in listed if m.owner and m.owner in _OWNERS), None):
        return known
    for runtime, path, field in _SIGNS:
        with suppress(ModelError):
            if isinstance(at(await connection.ask(path), field), list):
                return runtime
    return "openai-compat"


def _with_port(runtime: str, address: str) -> str:
    return f"{runtime}-{address.rpartition(':')[2]}"


def _target(runtime: str, address: str) -> Target:
    name = runtime if _USUAL.get(address) == runtime else _with_port(runtime, address)
    return Target(name, runtime, f"http://{address}{'/api/v1' if runtime == 'lemonade' else ''}")
