"""Sending a request and following its stream."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.events import Delta, Retracted
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.chat.chunks import Chunk
from quire.models.chat.endpoint import Endpoint
from quire.models.chat.reply import ChatReplyBuilder
from quire.models.chat.request import ChatRequestWriter
from quire.models.chat.wire import Json, Wire
from quire.models.failures import refusal
from quire.models.http.exchange import FROM_QUIRE, HttpError, merged
from quire.models.http.url import api_root
from quire.models.route import Route
from quire.models.server_api import ServerConnection
from quire.models.servers.rendering import Renderer, renderer_of
from quire.settings.schema import Retry, Target

_RENDER_SECONDS = 300  # a router loads the model first


class ChatClient:
    """The `ModelClient` of one of the chat protocols."""

    def __init__(self, route: Route, wire: Wire, patience: Retry) -> None:
        root = api_root(route.url, route.info.target)
        self._route = route
        self._wire = wire
        self._root = root
        url = root.at(wire.endpoint(root.path))
        self._endpoint = Endpoint(route, url, route.bearer_headers, patience, "a chat completion")
        self._writer = ChatRequestWriter(route, wire)
        self._renderer: Renderer | None = None

    async def aclose(self) -> None:
        await self._endpoint.client.aclose()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._wire.options(self._route, request, tuning)

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        if self._route.runtime.dialect.none_hides_tools and not request.may_call:
            reply = await self._follow(replace(request, may_call=True), emit, tuning)
            if not reply.calls:
                return reply
            emit(Retracted())
        return await self._follow(request, emit, tuning)

    async def rendered(self, request: Request, tuning: Tuning) -> str | None:
        info, runtime = self._route.info, self._route.runtime
        if runtime.is_cloud:
            return None
        headers = merged(FROM_QUIRE, self._route.bearer_headers)
        connection = ServerConnection(
            Target(info.target, runtime.id), self._root, self._endpoint.client, headers
        )
        body = json.loads(ChatRequestWriter(self._route, self._wire).body(request, tuning))
        try:
            async with asyncio.timeout(_RENDER_SECONDS):
                self._renderer = self._renderer or await renderer_of(
                    connection, runtime.id, info.name
                )
                return await self._renderer(body) if self._renderer else None
        except (TimeoutError, HttpError):
            raise ModelError(f"Target `{info.target}` did not render a prompt.") from None

    async def _follow(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        tools = [tool.name for tool in request.prompt.tools]
        builder = ChatReplyBuilder(self._route, self._wire.NAME, emit, tools)
        body = self._writer.body(request, tuning)
        return await self._endpoint.link.follow(self._endpoint.events(body, self._chunk), builder)

    def _chunk(self, name: str, fields: Any) -> Chunk:
        has_error = isinstance(fields, dict) and (
            fields.get("error") or fields.get("object") == "error"
        )
        if has_error or name == "error":
            raise refusal(self._route, None, fields, {})
        return msgspec.convert(self._wire.chunk(fields), Chunk, strict=False)
