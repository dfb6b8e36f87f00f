"""The OpenAI-style list at /models, with the fields that each kind of server adds to it."""

import math
from typing import Any

from quire.models.catalog import ServedModel
from quire.models.json_fields import (
    dig,
    first_bool,
    first_size,
    has_item,
    index_rows,
    is_name,
    names_in,
    positive_int,
)
from quire.models.server_api import ServerApi, ServerConnection
from quire.settings.schema import Pricing

_WINDOW_FIELDS = (
    "max_model_len",  # vLLM and SGLang
    "max_input_tokens",  # Anthropic
    "context_window",  # Groq
    "context_length",  # OpenRouter
    "max_context_length",  # Mistral
)


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    if connection.target.runtime.lower() == "openrouter":
        await connection.request_json("key")  # its list is public, and would pass a wrong key
    return [parse_model(row) for row in await fetch_rows(connection)]


async def fetch_rows(
    connection: ServerConnection, path: str = "models", **query: str
) -> list[dict[str, Any]]:
    """Return the rows of an OpenAI-style list of models. Other APIs build on it."""
    match await connection.request_json(path, None, **query):
        case {"data": list(data)}:
            return list(index_rows(data, "id").values())
        case {"object": "list", "data": None}:  # Ollama with no models
            return []
        case _:
            raise connection.wrong_server_error()


def parse_model(row: dict[str, Any]) -> ServedModel:
    name = row["id"]
    capabilities = row.get("capabilities")
    owner = row.get("owned_by")
    short = name.removeprefix("models/") if owner == "google" else name
    return ServedModel(
        short or name,
        window=first_size(dig(row, "meta", "n_ctx"), *map(row.get, _WINDOW_FIELDS)),
        trained_window=first_size(dig(row, "meta", "n_ctx_train")),
        loaded=True if first_size(row.get("max_model_len")) else None,
        vision=first_bool(
            dig(capabilities, "vision"),
            dig(capabilities, "image_input", "supported"),
            has_item(dig(row, "architecture", "input_modalities"), "image"),
        ),
        max_output=first_size(
            row.get("max_completion_tokens"),
            dig(row, "top_provider", "max_completion_tokens"),
            row.get("max_tokens"),
        ),
        pricing=_parse_pricing(row.get("pricing")),
        aliases=names_in(row.get("aliases")) + (() if short == name else (name,)),
        owner=owner if is_name(owner) else None,
        parameters=positive_int(dig(row, "meta", "n_params")),
    )


def _parse_pricing(prices: Any) -> Pricing | None:
    """Read OpenRouter's prices, which are dollars a token, as text, or -1 if they vary."""
    keys = ("prompt", "completion", "input_cache_read", "input_cache_write")
    prompt, output, read, write = (_per_million(dig(prices, key)) for key in keys)
    return None if prompt is None or output is None else Pricing(prompt, output, read, write)


def _per_million(text: Any) -> float | None:
    try:
        price = round(float(text) * 1e6, 9)
    except (TypeError, ValueError, OverflowError):
        return None
    return price if 0 <= price < math.inf else None


API = ServerApi(list_models, owners=("vllm", "sglang"))
