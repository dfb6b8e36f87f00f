"""The API of llama.cpp, with one model or as a router, and of llama-swap.

A router or llama-swap loads any model that a request names, so no question here names one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from quire.models.catalog import LLAMA_SWAP, ServedModel
from quire.models.json_fields import dig, first_bool, first_size, index_rows, names_in
from quire.models.server_api import ServerApi, ServerConnection
from quire.models.servers.openai import fetch_rows, parse_model

_PIN_TAGS = frozenset({"pinned:true", "role:scout"})


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = await fetch_rows(connection)
    if any(row.get("owned_by") == LLAMA_SWAP for row in listed):
        running = index_rows(dig(await connection.request_json("/running"), "running"), "model")
        return [_parse_swapped(row, running.get(row["id"])) for row in listed]
    props = await connection.request_json("/props")
    if any(dig(row, "status", "value") for row in listed):
        return [_parse_routed(row, first_size(dig(props, "max_instances"))) for row in listed]
    return [_parse_single(parse_model(row), props, len(listed) == 1) for row in listed]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    if model.owner == LLAMA_SWAP:
        await connection.post_command(f"/api/models/unload/{quote(model.name)}", {})
    else:
        await connection.post_command("/models/unload", {"model": model.name})


def _parse_single(model: ServedModel, props: Any, is_alone: bool) -> ServedModel:
    return replace(
        model,
        window=first_size(dig(props, "default_generation_settings", "n_ctx"), model.window),
        loaded=True,
        vision=first_bool(dig(props, "modalities", "vision")),
        any_name=is_alone,
    )


def _parse_routed(row: dict[str, Any], capacity: int | None) -> ServedModel:
    return replace(
        parse_model(row),
        loaded=dig(row, "status", "value") in ("loaded", "loading", "sleeping"),
        expected_window=_window_from_args(names_in(dig(row, "status", "args"))),
        pinned=not _PIN_TAGS.isdisjoint(names_in(row.get("tags"))),
        capacity=capacity,
    )


def _parse_swapped(row: dict[str, Any], process: dict[str, Any] | None) -> ServedModel:
    model = parse_model(row)
    return replace(
        model,
        window=_window_from_args(str(process.get("cmd")).split()) or model.window
        if process
        else None,
        expected_window=model.window,
        loaded=process is not None,
        aliases=model.aliases + names_in(dig(row, "meta", "llamaswap", "aliases")),
        pinned=not _PIN_TAGS.isdisjoint(names_in(dig(row, "meta", "llamaswap", "tags"))),
    )


def _window_from_args(command: Sequence[str]) -> int | None:
    """Read the window from llama-server's arguments. Slots divide it unless they share a cache."""

    def number(*names: str) -> int | None:
        given = [text for name, text in pairwise(command) if name in names]
        numbers = (int(text) for text in reversed(given) if text.isdecimal() and len(text) < 10)
        return first_size(*numbers)

    is_shared = "--kv-unified" in command or "-kvu" in command
    slots = 1 if is_shared else number("--parallel", "-np") or 1
    return first_size((number("--ctx-size", "-c") or 0) // slots)


API = ServerApi(list_models, unload, owners=("llamacpp", LLAMA_SWAP))
