"""Lemonade's API: /models lists what is downloaded, and /health what is loaded."""

from typing import Any

from quire.models.catalog import ServedModel
from quire.models.json_fields import dig, first_size, has_item, index_rows, names_in
from quire.models.server_api import ServerApi, ServerConnection
from quire.models.servers.openai import fetch_rows

_NOT_CHAT = frozenset(
    {"embedding", "embeddings", "reranking", "classification", "classifier"}
    | {"transcription", "tts", "audio-generation", "image", "upscaling", "3d"}
)


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = await fetch_rows(connection)
    health = await connection.request_json("health")
    running = index_rows(dig(health, "all_models_loaded"), "model_name")
    return [
        _parse_model(row, running.get(row["id"]), first_size(dig(health, "max_models", "llm")))
        for row in listed
        if _NOT_CHAT.isdisjoint(names_in(row.get("labels")))
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.post_command("unload", {"model_name": model.name})


def _parse_model(row: dict[str, Any], process: Any, capacity: int | None) -> ServedModel:
    return ServedModel(
        row["id"],
        window=first_size(dig(process, "recipe_options", "ctx_size")),
        trained_window=first_size(row.get("max_context_window")),
        loaded=process is not None,
        vision=has_item(row.get("labels"), "vision"),
        expected_window=_expected_window(row),
        pinned=dig(process, "pinned") is True,
        capacity=capacity,
    )


def _expected_window(row: dict[str, Any]) -> int | None:
    """Return the window that a model will load with.

    A `context_length` as large as the trained window may only mean that none is set.
    """
    length = first_size(row.get("context_length"))
    trained = first_size(row.get("max_context_window"))
    if length and (trained is None or length < trained):
        return length
    return first_size(dig(row, "recipe_options", "ctx_size"))


API = ServerApi(
    list_models, unload, owners=("lemonade",), probes=(("/api/v1/health", "all_models_loaded"),)
)
