"""Lemonade: /models lists what is downloaded, and /health what is loaded."""

from typing import Any

from quire.models.catalog import ServedModel
from quire.models.server_api import ServerApi, ServerConnection, at, has, rows, size, words
from quire.models.servers.openai import listing

_NOT_CHAT = frozenset(
    {"embedding", "embeddings", "reranking", "classification", "classifier"}
    | {"transcription", "tts", "audio-generation", "image", "upscaling", "3d"}
)


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed, health = await listing(connection), await connection.ask("health")
    running = rows(at(health, "all_models_loaded"), "model_name")
    return [
        _described(row, running.get(row["id"]), size(at(health, "max_models", "llm")))
        for row in listed
        if _NOT_CHAT.isdisjoint(words(row.get("labels")))
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.order("unload", {"model_name": model.name})


def _described(row: dict[str, Any], process: Any, capacity: int | None) -> ServedModel:
    return ServedModel(
        row["id"],
        window=size(at(process, "recipe_options", "ctx_size")),
        trained_window=size(row.get("max_context_window")),
        loaded=process is not None,
        vision=has(row.get("labels"), "vision"),
        expected_window=_expected_window(row),
        pinned=at(process, "pinned") is True,
        capacity=capacity,
    )


def _expected_window(row: dict[str, Any]) -> int | None:
    """A `context_length` as large as the trained window may only mean that none is set."""
    length, trained = size(row.get("context_length")), size(row.get("max_context_window"))
    if length and (trained is None or length < trained):
        return length
    return size(at(row, "recipe_options", "ctx_size"))


API = ServerApi(
    list_models, unload, owners=("lemonade",), probes=(("/api/v1/health", "all_models_loaded"),)
)
