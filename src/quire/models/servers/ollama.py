"""Ollama: /api/tags lists the models, /api/ps the loaded ones, and /api/show describes one."""

import asyncio
from typing import Any

from quire.core.errors import ModelError
from quire.models.catalog import ServedModel
from quire.models.server_api import ServerApi, ServerConnection, at, count, has, rows, size


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    listed = at(await connection.ask("/api/tags"), "models")
    if not isinstance(listed, list):
        raise connection.stranger()
    running = rows(at(await connection.ask("/api/ps"), "models"), "name")
    names = list(rows(listed, "name"))
    shown = await asyncio.gather(*(_shown(connection, name) for name in names))
    return [
        _described(name, details, running.get(name))
        for name, details in zip(names, shown, strict=True)
        if not has(at(details, "capabilities"), "embedding")
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.order("/api/generate", {"model": model.name, "keep_alive": 0})


async def _shown(connection: ServerConnection, name: str) -> Any:
    try:
        return await connection.ask("/api/show", {"model": name})
    except ModelError:  # one damaged model must not hide the rest
        return None


def _described(name: str, details: Any, process: dict[str, Any] | None) -> ServedModel:
    facts, can = at(details, "model_info"), at(details, "capabilities")
    return ServedModel(
        name,
        window=size(at(process, "context_length")),
        trained_window=size(at(facts, f"{at(facts, 'general.architecture')}.context_length")),
        loaded=process is not None,
        vision=has(can, "vision"),
        parameters=count(at(facts, "general.parameter_count")),
        aliases=(name.removesuffix(":latest"),) if name.endswith(":latest") else (),
    )


API = ServerApi(list_models, unload, probes=(("/api/tags", "models"),))
