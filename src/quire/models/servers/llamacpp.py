"""llama.cpp with one model or as a router, and llama-swap.

A router or llama-swap loads any model that a request names, so no question here names one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from quire.models.catalog import LLAMA_SWAP, ServedModel
from quire.models.server_api import ServerApi, ServerConnection, at, flag, rows, size, words
from quire.models.servers.openai import described, listing

_PINS = frozenset({"pinned:true", "role:scout"})


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = await listing(connection)
    if any(row.get("owned_by") == LLAMA_SWAP for row in listed):
        running = rows(at(await connection.ask("/running"), "running"), "model")
        return [_swapped(row, running.get(row["id"])) for row in listed]
    props = await connection.ask("/props")
    if any(at(row, "status", "value") for row in listed):
        return [_routed(row, size(at(props, "max_instances"))) for row in listed]
    return [_single(described(row), props, len(listed) == 1) for row in listed]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    if model.owner == LLAMA_SWAP:
        await connection.order(f"/api/models/unload/{quote(model.name)}", {})
    else:
        await connection.order("/models/unload", {"model": model.name})


def _single(model: ServedModel, props: Any, is_alone: bool) -> ServedModel:
    return replace(
        model,
        window=size(at(props, "default_generation_settings", "n_ctx"), model.window),
        loaded=True,
        vision=flag(at(props, "modalities", "vision")),
        any_name=is_alone,
    )


def _routed(row: dict[str, Any], capacity: int | None) -> ServedModel:
    return replace(
        described(row),
        loaded=at(row, "status", "value") in ("loaded", "loading", "sleeping"),
        expected_window=_asked_for(words(at(row, "status", "args"))),
        pinned=not _PINS.isdisjoint(words(row.get("tags"))),
        capacity=capacity,
    )


def _swapped(row: dict[str, Any], process: dict[str, Any] | None) -> ServedModel:
    model = described(row)
    return replace(
        model,
        window=_asked_for(str(process.get("cmd")).split()) or model.window if process else None,
        expected_window=model.window,
        loaded=process is not None,
        aliases=model.aliases + words(at(row, "meta", "llamaswap", "aliases")),
        pinned=not _PINS.isdisjoint(words(at(row, "meta", "llamaswap", "tags"))),
    )


def _asked_for(command: Sequence[str]) -> int | None:
    """Read the window from llama-server's arguments. Slots divide it unless they share a cache."""

    def number(*names: str) -> int | None:
        given = [text for name, text in pairwise(command) if name in names]
        return size(*(int(text) for text in reversed(given) if text.isdecimal() and len(text) < 10))

    is_shared = "--kv-unified" in command or "-kvu" in command
    slots = 1 if is_shared else number("--parallel", "-np") or 1
    return size((number("--ctx-size", "-c") or 0) // slots)


API = ServerApi(list_models, unload, owners=("llamacpp", LLAMA_SWAP))
