"""Asking a server for the prompt that its chat template makes of a request."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from quire.core.errors import ModelError
from quire.models.server_api import ServerConnection, at, rows

Renderer = Callable[[dict[str, Any]], Awaitable[str]]
"""Gives the prompt for a request's body, which is empty if the template fails."""


async def renderer_of(connection: ServerConnection, runtime: str, model: str) -> Renderer | None:
    """Nothing is posted until the server has shown that it is of a kind that renders."""
    if runtime in ("vllm", "sglang"):
        owners = [
            row.get("owned_by")
            for row in rows(at(await connection.ask("models"), "data"), "id").values()
        ]
        return partial(_through_tokens, connection) if runtime in owners else None
    roots = {
        "llamacpp": ("", f"/upstream/{quote(model)}"),  # the second is llama-swap's
        "embedded": ("",),
        "openai-compat": ("",),
    }
    for root in roots.get(runtime, ()):
        if at(await _answer(connection, f"{root}/props", None, model=model), "chat_template"):
            return partial(_applied, connection, f"{root}/apply-template")
    return None


async def _applied(connection: ServerConnection, path: str, body: dict[str, Any]) -> str:
    return str(at(await _answer(connection, path, body), "prompt") or "")


async def _through_tokens(connection: ServerConnection, body: dict[str, Any]) -> str:
    asked = {key: body[key] for key in ("model", "messages", "tools") if key in body}
    if not (tokens := at(await _answer(connection, "/tokenize", asked), "tokens")):
        return ""
    answer = await _answer(connection, "/detokenize", {"model": body["model"], "tokens": tokens})
    return str(at(answer, "prompt") or at(answer, "text") or "")


async def _answer(connection: ServerConnection, path: str, body: object, **query: str) -> Any:
    """Only a server that is still loading will answer otherwise later."""
    try:
        return await connection.ask(path, body, **query)
    except ModelError as error:
        if error.status == 503:
            raise
        return None
