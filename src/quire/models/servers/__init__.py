"""Surveying servers for their models, unloading models, and discovering local servers.

Each module in this package is one server API: it defines `API`, a `server_api.ServerApi`. A row of
`runtimes` names the module as its `server`, and it is imported when first needed. Nothing here
costs a completion or loads a model.
"""

import asyncio
import hashlib
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from quire.core.errors import ModelError, UsageError
from quire.core.records import Record, to_json
from quire.models.catalog import ServedModel
from quire.models.json_fields import dig
from quire.models.route import server_name
from quire.models.runtimes import RUNTIMES, Runtime, runtime_id
from quire.models.server_api import ServerConnection, load_api, open_connection
from quire.settings.paths import Paths
from quire.settings.schema import Target
from quire.storage.saving import save_atomically

__all__ = ["ServedModel", "cache_age", "can_unload", "discover", "last_survey", "survey", "unload"]

_UNLOAD_SECONDS = 60
_GENERIC_RUNTIME = "openai-compat"

VERSION = 1


async def survey(
    target: Target, paths: Paths, key: str | None, *, seconds: float = 10
) -> list[ServedModel]:
    """Return the models that a target serves and cache them, or raise `ModelError`."""
    runtime = RUNTIMES[target.runtime]
    if runtime.server is None:
        return []
    async with open_connection(target, key, seconds) as connection:
        models = await load_api(runtime).list_models(connection)
    return _save_models(target, paths, models)


def can_unload(target: Target) -> bool:
    runtime = RUNTIMES[target.runtime]
    return runtime.server is not None and load_api(runtime).unload is not None


async def unload(target: Target, key: str | None, models: Sequence[ServedModel]) -> None:
    """Unload models, and wait for them to go: until then the server would evict by its own rule."""
    api = load_api(RUNTIMES[target.runtime])
    assert api.unload, "the caller checks can_unload"
    names = {model.name for model in models}
    async with open_connection(target, key, _UNLOAD_SECONDS) as connection:
        for model in models:
            await api.unload(connection, model)
        while any(each.loaded and each.name in names for each in await api.list_models(connection)):
            await asyncio.sleep(0.1)


class _CachedModels(Record, frozen=True):
    version: int
    models: list[ServedModel]


def last_survey(target: Target, paths: Paths) -> list[ServedModel] | None:
    """Return the last survey of a server, however old, or None if none can be read."""
    try:
        cached = msgspec.json.decode(_cache_file(target, paths).read_bytes(), type=_CachedModels)
    except (OSError, ValueError, msgspec.DecodeError, UsageError):
        return None
    return cached.models if cached.version == VERSION else None


def cache_age(target: Target, paths: Paths) -> float:
    """Return the seconds since a server's models were cached."""
    try:
        return time.time() - _cache_file(target, paths).stat().st_mtime
    except OSError:
        return math.inf


def _save_models(target: Target, paths: Paths, models: list[ServedModel]) -> list[ServedModel]:
    """Cache a server's models. One that is no longer loaded keeps the window that it had."""
    windows = {m.name: m.window or m.expected_window for m in last_survey(target, paths) or ()}
    models = [
        replace(m, expected_window=m.expected_window or windows.get(m.name)) if not m.window else m
        for m in models
    ]
    file = _cache_file(target, paths)
    with suppress(OSError):  # a full or read-only disk costs only the next start some time
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_atomically(file, to_json(_CachedModels(VERSION, models)), sync=False)
    return models


def _cache_file(target: Target, paths: Paths) -> Path:
    """Return a server's cache file. It is named by a digest, since a url can hold a password."""
    server = f"{runtime_id(target.runtime)} {server_name(target)}"
    return paths.cache / "servers" / f"{hashlib.sha256(server.encode()).hexdigest()[:16]}.json"


async def discover(
    paths: Paths, *, addresses: Iterable[str] | None = None, seconds: float = 1
) -> list[tuple[Target, list[ServedModel]]]:
    """Find the model servers at each `host:port`, by default those of the local runtimes.

    All are tried at once, with no key. A server is recognised by its answers, not by its port.
    """
    addresses = _default_addresses() if addresses is None else addresses
    found = await asyncio.gather(*(_probe(address, paths, seconds) for address in addresses))
    named: dict[str, tuple[Target, list[ServedModel]]] = {}
    for target, served in filter(None, found):
        if target.id in named:  # there is a server at each of its runtime's default ports
            target = replace(target, id=_id_with_port(target.runtime, target.url or ""))
        named[target.id] = target, served
    return list(named.values())


async def _probe(
    address: str, paths: Paths, seconds: float
) -> tuple[Target, list[ServedModel]] | None:
    found = None
    generic = _target_at(address, RUNTIMES[_GENERIC_RUNTIME])
    with suppress(ModelError, TimeoutError):
        async with asyncio.timeout(seconds):
            async with open_connection(generic, None, seconds) as connection:
                listed = await load_api(RUNTIMES[_GENERIC_RUNTIME]).list_models(connection)
                target = _target_at(address, await _identify(connection, listed))
            found = target, listed  # this stands if the details are slow or need a key
            found = target, await survey(target, paths, None)
    return found


async def _identify(connection: ServerConnection, listed: list[ServedModel]) -> Runtime:
    """Return the runtime of a server, by the owners of its models or else by probing it."""
    runtimes = [runtime for runtime in _local_runtimes() if runtime.server]
    for model in listed:
        if matches := {r.id: r for r in runtimes if model.owner in load_api(r).owners}:
            # Runtimes can share an API, as vLLM and SGLang do. The owner then names the runtime.
            return matches.get(model.owner or "") or next(iter(matches.values()))
    for runtime in reversed(runtimes):  # a server may imitate an earlier row, as Lemonade does
        for path, field in load_api(runtime).probes:
            with suppress(ModelError):
                if isinstance(dig(await connection.request_json(path), field), list):
                    return runtime
    return RUNTIMES[_GENERIC_RUNTIME]


def _local_runtimes() -> list[Runtime]:
    return [runtime for runtime in RUNTIMES.values() if runtime.url and not runtime.is_cloud]


def _default_addresses() -> dict[str, str]:
    """Map each default `host:port` to the id of its runtime."""
    return {
        url.partition("/")[0]: runtime.id
        for runtime in _local_runtimes()
        for url in (runtime.former_url, runtime.url)
        if url
    }


def _target_at(address: str, runtime: Runtime) -> Target:
    is_default = _default_addresses().get(address) == runtime.id
    name = runtime.id if is_default else _id_with_port(runtime.id, address)
    _, slash, path = (runtime.url or "").partition("/")
    return Target(name, runtime.id, f"http://{address}{slash}{path}")


def _id_with_port(runtime: str, address: str) -> str:
    return f"{runtime}-{address.rpartition(':')[2]}"
