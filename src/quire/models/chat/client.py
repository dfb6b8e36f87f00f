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
from quire.models.chat.reply import ChatReplyBuilder, Chunk
from quire.models.chat.request import ChatRequestWriter, OllamaRequestWriter
from quire.models.encoding import Json
from quire.models.failures import parse_refusal
from quire.models.http.exchange import USER_AGENT, HttpError, merge_headers
from quire.models.json_fields import dig, index_rows
from quire.models.route import Route
from quire.models.server_api import ServerConnection
from quire.models.streaming import StreamingClient
from quire.models.tuning import Tuning
from quire.settings.schema import Retry, Target

_RENDER_SECONDS = 300  # a router loads the model first

Renderer = Callable[[dict[str, Any]], Awaitable[str]]
"""A function that returns the prompt for a request's body, empty if the template fails."""


class OllamaFoundError(Exception):
    """A reply has the mark of Ollama's OpenAI route, so its prompt may have been cut."""


class ChatClient(StreamingClient[Chunk]):
    """The client of the OpenAI Chat Completions protocol."""

    expected = "a chat completion"
    must_stream = False
    writer_type = ChatRequestWriter

    def __init__(self, route: Route, retry: Retry) -> None:
        super().__init__(route, retry)
        self._writer = self.writer_type(route)
        self._renderer: Renderer | None = None

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        """Stream one reply. If forbidding calls would miss the cache, first try allowing them."""
        if self._route.runtime.dialect.none_hides_tools and not request.may_call:
            reply = await super().reply(replace(request, may_call=True), emit, tuning)
            if not reply.calls:
                return reply
            emit(Retracted())
            if request.budget:
                request.budget.discard(reply.usage)
        return await super().reply(request, emit, tuning)

    async def render_prompt(self, request: Request, tuning: Tuning) -> str | None:
        info = self._route.info
        runtime = self._route.runtime
        if runtime.is_cloud:
            return None
        headers = merge_headers(USER_AGENT, self._route.bearer_headers)
        connection = ServerConnection(
            Target(info.target, runtime.id), self._root, self._http, headers
        )
        body = json.loads(b"".join(self.writer_type(self._route).body(request, tuning)))
        try:
            async with asyncio.timeout(_RENDER_SECONDS):
                self._renderer = self._renderer or await _find_renderer(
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
        return await self._stream(request, self._writer.body(request, tuning), builder)

    def _parse(self, name: str, fields: Any) -> Chunk:
        is_object = isinstance(fields, dict)
        has_error = is_object and (fields.get("error") or fields.get("object") == "error")
        if has_error or name == "error":
            raise parse_refusal(self._route, None, fields, {})
        is_ollama = is_object and fields.get("system_fingerprint") == "fp_ollama"
        if is_ollama and self._route.rejects_ollama:
            raise OllamaFoundError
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


async def _find_renderer(connection: ServerConnection, runtime: str, model: str) -> Renderer | None:
    """Return the way to have this server render a prompt, if it has one.

    Nothing is posted until the server has shown that it is of a kind that renders.
    """
    if runtime in ("vllm", "sglang"):
        rows = index_rows(dig(await connection.request_json("models"), "data"), "id")
        owners = [row.get("owned_by") for row in rows.values()]
        return partial(_render_by_tokens, connection) if runtime in owners else None
    roots = {
        "llamacpp": ("", f"/upstream/{quote(model)}"),  # the second is llama-swap's
        "embedded": ("",),
        "openai-compat": ("",),
    }
    for root in roots.get(runtime, ()):
        if dig(await _try_request(connection, f"{root}/props", None, model=model), "chat_template"):
            return partial(_render_by_template, connection, f"{root}/apply-template")
    return None


async def _render_by_template(connection: ServerConnection, path: str, body: dict[str, Any]) -> str:
    return str(dig(await _try_request(connection, path, body), "prompt") or "")


async def _render_by_tokens(connection: ServerConnection, body: dict[str, Any]) -> str:
    fields = {key: body[key] for key in ("model", "messages", "tools") if key in body}
    if not (tokens := dig(await _try_request(connection, "/tokenize", fields), "tokens")):
        return ""
    encoded = {"model": body["model"], "tokens": tokens}
    answer = await _try_request(connection, "/detokenize", encoded)
    return str(dig(answer, "prompt") or dig(answer, "text") or "")


async def _try_request(connection: ServerConnection, path: str, body: object, **query: str) -> Any:
    """Return the JSON, or None on an error. A server that is still loading raises its 503."""
    try:
        return await connection.request_json(path, body, **query)
    except ModelError as error:
        if error.status == 503:
            raise
        return None
