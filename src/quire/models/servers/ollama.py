"""Ollama's API: /api/tags lists the models, /api/ps the loaded ones, /api/show describes one."""

import asyncio
from typing import Any

from quire.core.errors import ModelError
from quire.models.catalog import ServedModel
from quire.models.json_fields import dig, first_size, has_item, index_rows, positive_int
from quire.models.server_api import ServerApi, ServerConnection


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = dig(await connection.request_json("/api/tags"), "models")
    if not isinstance(listed, list):
        raise connection.wrong_server_error()
    running = index_rows(dig(await connection.request_json("/api/ps"), "models"), "name")
    names = list(index_rows(listed, "name"))
    all_details = await asyncio.gather(*(_fetch_details(connection, name) for name in names))
    return [
        _parse_model(name, details, running.get(name))
        for name, details in zip(names, all_details, strict=True)
        if not has_item(dig(details, "capabilities"), "embedding")
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.post_command("/api/generate", {"model": model.name, "keep_alive": 0})


async def _fetch_details(connection: ServerConnection, name: str) -> Any:
    try:
        return await connection.request_json("/api/show", {"model": name})
    except ModelError:  # one damaged model must not hide the rest
        return None


def _parse_model(name: str, details: Any, process: dict[str, Any] | None) -> ServedModel:
    info = dig(details, "model_info")
    capabilities = dig(details, "capabilities")
    return ServedModel(
        name,
        window=first_size(dig(process, "context_length")),
        trained_window=first_size(dig(info, f"{dig(info, 'general.architecture')}.context_length")),
        loaded=process is not None,
        vision=has_item(capabilities, "vision"),
        parameters=positive_int(dig(info, "general.parameter_count")),
        aliases=(name.removesuffix(":latest"),) if name.endswith(":latest") else (),
    )


API = ServerApi(list_models, unload, probes=(("/api/tags", "models"),))
