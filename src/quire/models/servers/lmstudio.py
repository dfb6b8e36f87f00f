"""LM Studio's own API: version 1 since its release 0.4, and version 0 before."""

from typing import Any

from quire.models.catalog import ServedModel
from quire.models.json_fields import dig, first_bool, first_size, index_rows
from quire.models.server_api import ServerApi, ServerConnection
from quire.models.servers.openai import fetch_rows


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = dig(await connection.request_json("/api/v1/models"), "models")
    if isinstance(listed, list):
        return [_parse_v1(row) for row in index_rows(listed, "key").values() if _is_chat_model(row)]
    rows = await fetch_rows(connection, "/api/v0/models")
    return [_parse_v0(row) for row in rows if _is_chat_model(row)]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    for each in model.instances or (model.name,):
        await connection.post_command("/api/v1/models/unload", {"instance_id": each})


def _is_chat_model(row: dict[str, Any]) -> bool:
    return row.get("type") not in ("embedding", "embeddings")


def _parse_v1(row: dict[str, Any]) -> ServedModel:
    instances = index_rows(row.get("loaded_instances"), "id")
    windows = (first_size(dig(each, "config", "context_length")) for each in instances.values())
    return ServedModel(
        row["key"],
        window=min(filter(None, windows), default=None),
        trained_window=first_size(row.get("max_context_length")),
        loaded=bool(instances),
        vision=first_bool(dig(row, "capabilities", "vision")),
        aliases=tuple(instances),
        instances=tuple(instances),
    )


def _parse_v0(row: dict[str, Any]) -> ServedModel:
    return ServedModel(
        row["id"],
        window=first_size(row.get("loaded_context_length")),
        trained_window=first_size(row.get("max_context_length")),
        loaded=row.get("state") == "loaded",
        vision=row.get("type") == "vlm",
    )


API = ServerApi(
    list_models, unload, probes=(("/api/v1/models", "models"), ("/api/v0/models", "data"))
)
