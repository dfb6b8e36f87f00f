"""The clients of the chat protocols, and how they ask a server to render its chat template."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.events import Delta, Retracted
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.client import Tuning
from quire.models.chat.reply import ChatReplyBuilder, Chunk
from quire.models.chat.request import ChatRequestWriter, OllamaRequestWriter
from quire.models.encoding import Json
from quire.models.failures import refusal
from quire.models.http.exchange import FROM_QUIRE, HttpError, merged
from quire.models.route import Route
from quire.models.server_api import ServerConnection, at, rows
from quire.models.streaming import StreamingClient
from quire.settings.schema import Retry, Target

_RENDER_SECONDS = 300  # a router loads the model first

Renderer = Callable[[dict[str, Any]], Awaitable[str]]
"""Gives the prompt for a request's body, which is empty if the template fails."""


class ChatClient(StreamingClient[Chunk]):
    """The client of the OpenAI Chat Completions protocol."""

    expected = "a chat completion"
    must_stream = False
    writer_type = ChatRequestWriter

    def __init__(self, route: Route, patience: Retry) -> None:
        super().__init__(route, patience)
        self._writer = self.writer_type(route)
        self._renderer: Renderer | None = None

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        if self._route.runtime.dialect.none_hides_tools and not request.may_call:
            reply = await super().reply(replace(request, may_call=True), emit, tuning)
            if not reply.calls:
                return reply
            emit(Retracted())
        return await super().reply(request, emit, tuning)

    async def rendered(self, request: Request, tuning: Tuning) -> str | None:
        info, runtime = self._route.info, self._route.runtime
        if runtime.is_cloud:
            return None
        headers = merged(FROM_QUIRE, self._route.bearer_headers)
        connection = ServerConnection(
            Target(info.target, runtime.id), self._root, self._http, headers
        )
        body = json.loads(self.writer_type(self._route).body(request, tuning))
        try:
            async with asyncio.timeout(_RENDER_SECONDS):
                self._renderer = self._renderer or await renderer_of(
                    connection, runtime.id, info.name
                )
                return await self._renderer(body) if self._renderer else None
        except (TimeoutError, HttpError):
            raise ModelError(f"Target `{info.target}` did not render a prompt.") from None

    def _endpoint(self, root: str) -> str:
        return f"{root}/chat/completions"

    async def _send(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        tools = [tool.name for tool in request.prompt.tools]
        builder = ChatReplyBuilder(self._route, self._writer.wire, emit, tools)
        return await self._stream(self._writer.body(request, tuning), builder)

    def _parse(self, name: str, fields: Any) -> Chunk:
        has_error = isinstance(fields, dict) and (
            fields.get("error") or fields.get("object") == "error"
        )
        if has_error or name == "error":
            raise refusal(self._route, None, fields, {})
        return msgspec.convert(self._as_chunk(fields), Chunk, strict=False)

    def _as_chunk(self, fields: Any) -> Any:
        """Put one event in the shape of a `Chunk`."""
        return fields


class OllamaClient(ChatClient):
    """The client of Ollama's own protocol.

    Ollama's OpenAI route cannot set the window, and cuts prompts without saying so.
    """

    writer_type = OllamaRequestWriter

    def _endpoint(self, root: str) -> str:
        return root.removesuffix("/v1").removesuffix("/chat").removesuffix("/api") + "/api/chat"

    def _as_chunk(self, fields: Any) -> Any:
        match fields:
            case {"message": dict(message), "done": done}:
                finish = fields.get("done_reason") or "stop" if done else None
                prompt = fields.get("prompt_eval_count")
                output = fields.get("eval_count")
                usage = {"prompt_tokens": prompt, "completion_tokens": output} if done else None
                return {"choices": [{"delta": message, "finish_reason": finish}], "usage": usage}
            case _:
                raise ValueError("not a chat chunk")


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
