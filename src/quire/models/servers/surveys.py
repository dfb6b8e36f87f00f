"""Putting a question to a target in the way that its kind of server understands."""

import asyncio
from collections.abc import Sequence

from quire.models.runtimes import RUNTIMES
from quire.models.served import ServedModel
from quire.models.servers import anthropic, lemonade, llamacpp, lmstudio, ollama, openai
from quire.models.servers.cache import remember
from quire.models.servers.connection import open_connection
from quire.settings.paths import Paths
from quire.settings.schema import Target

_MODELS = {
    "openai": openai.models,
    "anthropic": anthropic.models,
    "llamacpp": llamacpp.models,
    "ollama": ollama.models,
    "lmstudio": lmstudio.models,
    "lemonade": lemonade.models,
}
UNLOADERS = {
    "llamacpp": llamacpp.unload,
    "ollama": ollama.unload,
    "lmstudio": lmstudio.unload,
    "lemonade": lemonade.unload,
}
_UNLOAD_SECONDS = 60


async def survey(
    target: Target, paths: Paths, key: str | None, *, seconds: float = 10
) -> list[ServedModel]:
    """Return the models that a target serves and remember them, or raise `ModelError`."""
    if (kind := RUNTIMES[target.runtime.lower()].server) is None:
        return []
    async with open_connection(target, key, seconds) as connection:
        models = await _MODELS[kind](connection)
    return remember(target, paths, models)


async def unload(target: Target, key: str | None, models: Sequence[ServedModel]) -> None:
    """Return once the models are gone: until then the server would evict by its own rule."""
    kind, names = str(RUNTIMES[target.runtime.lower()].server), {model.name for model in models}
    async with open_connection(target, key, _UNLOAD_SECONDS) as connection:
        for model in models:
            await UNLOADERS[kind](connection, model)
        while any(each.loaded and each.name in names for each in await _MODELS[kind](connection)):
            await asyncio.sleep(0.1)
