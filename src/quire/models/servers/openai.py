"""The list at /models, with the fields that each kind of server adds to it."""

import math
from typing import Any

from quire.models.catalog import ServedModel
from quire.models.server_api import (
    ServerApi,
    ServerConnection,
    at,
    count,
    flag,
    has,
    is_name,
    rows,
    size,
    words,
)
from quire.settings.schema import Pricing

_WINDOWS = (
    "max_model_len",  # vLLM and SGLang
    "max_input_tokens",  # Anthropic
    "context_window",  # Groq
    "context_length",  # OpenRouter
    "max_context_length",  # Mistral
)


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    if connection.target.runtime.lower() == "openrouter":
        await connection.ask("key")  # its list is public, and would pass a wrong key
    return [described(row) for row in await listing(connection)]


async def listing(
    connection: ServerConnection, path: str = "models", **query: str
) -> list[dict[str, Any]]:
    match await connection.ask(path, None, **query):
        case {"data": list(data)}:
            return list(rows(data, "id").values())
        case {"object": "list", "data": None}:  # Ollama with no models
            return []
        case _:
            raise connection.stranger()


def described(row: dict[str, Any]) -> ServedModel:
    name, can, owner = row["id"], row.get("capabilities"), row.get("owned_by")
    short = name.removeprefix("models/") if owner == "google" else name
    return ServedModel(
        short or name,
        window=size(at(row, "meta", "n_ctx"), *map(row.get, _WINDOWS)),
        trained_window=size(at(row, "meta", "n_ctx_train")),
        loaded=True if size(row.get("max_model_len")) else None,
        vision=flag(
            at(can, "vision"),
            at(can, "image_input", "supported"),
            has(at(row, "architecture", "input_modalities"), "image"),
        ),
        max_output=size(
            row.get("max_completion_tokens"),
            at(row, "top_provider", "max_completion_tokens"),
            row.get("max_tokens"),
        ),
        pricing=_pricing(row.get("pricing")),
        aliases=words(row.get("aliases")) + (() if short == name else (name,)),
        owner=owner if is_name(owner) else None,
        parameters=count(at(row, "meta", "n_params")),
    )


def _pricing(prices: Any) -> Pricing | None:
    """OpenRouter gives dollars a token, as text, and -1 for a price that varies."""
    keys = ("prompt", "completion", "input_cache_read", "input_cache_write")
    prompt, output, read, write = (_per_million(at(prices, key)) for key in keys)
    return None if prompt is None or output is None else Pricing(prompt, output, read, write)


def _per_million(text: Any) -> float | None:
    try:
        price = round(float(text) * 1e6, 9)
    except (TypeError, ValueError, OverflowError):
        return None
    return price if 0 <= price < math.inf else None


API = ServerApi(list_models, owners=("vllm", "sglang"))
