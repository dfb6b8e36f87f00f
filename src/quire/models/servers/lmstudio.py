"""LM Studio's own API: version 1 since its release 0.4, and version 0 before."""

from typing import Any

from quire.models.catalog import ServedModel
from quire.models.server_api import ServerApi, ServerConnection, at, flag, rows, size
from quire.models.servers.openai import listing


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = at(await connection.ask("/api/v1/models"), "models")
    if isinstance(listed, list):
        return [_current(row) for row in rows(listed, "key").values() if _can_chat(row)]
    return [_older(row) for row in await listing(connection, "/api/v0/models") if _can_chat(row)]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    for instance in model.instances or (model.name,):
        await connection.order("/api/v1/models/unload", {"instance_id": instance})


def _can_chat(row: dict[str, Any]) -> bool:
    return row.get("type") not in ("embedding", "embeddings")


def _current(row: dict[str, Any]) -> ServedModel:
    copies = rows(row.get("loaded_instances"), "id")
    windows = (size(at(copy, "config", "context_length")) for copy in copies.values())
    return ServedModel(
        row["key"],
        window=min(filter(None, windows), default=None),
        trained_window=size(row.get("max_context_length")),
        loaded=bool(copies),
        vision=flag(at(row, "capabilities", "vision")),
        aliases=tuple(copies),
        instances=tuple(copies),
    )


def _older(row: dict[str, Any]) -> ServedModel:
    return ServedModel(
        row["id"],
        window=size(row.get("loaded_context_length")),
        trained_window=size(row.get("max_context_length")),
        loaded=row.get("state") == "loaded",
        vision=row.get("type") == "vlm",
    )


API = ServerApi(
    list_models, unload, probes=(("/api/v1/models", "models"), ("/api/v0/models", "data"))
)
