"""Sending a request and following its stream."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import ModelInfo, Request
from quire.core.schema import Schema
from quire.core.text import one_line
from quire.models.chat.chunks import Chunk
from quire.models.chat.framing import pieces_of
from quire.models.chat.link import Link
from quire.models.chat.reply import ReplyBuilder
from quire.models.chat.request import RequestWriter
from quire.models.chat.tuning import Tuner, Tuning, declined
from quire.models.chat.wire import Wire
from quire.models.failures import refusal
from quire.models.http import client_for
from quire.models.http.exchange import FROM_QUIRE, WITH_JSON, merged
from quire.models.http.url import api_root
from quire.models.route import Route
from quire.settings.schema import Retry

_DONE = "[DONE]"


class ChatModel:
    """A `Model` behind one of the chat protocols."""

    def __init__(self, route: Route, wire: Wire, patience: Retry) -> None:
        root = api_root(route.url, route.info.target)
        self._route, self._wire = route, wire
        self._url = root.at(wire.endpoint(root.path))
        self._client = client_for(root)
        self._headers = merged(FROM_QUIRE, WITH_JSON, route.bearer_headers)
        self._writer = RequestWriter(route, wire)
        self._link = Link(route, root, patience)
        self._tuner = Tuner(route)

    @property
    def info(self) -> ModelInfo:
        return self._route.info

    async def aclose(self) -> None:
        await self._client.aclose()

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], schema: Schema | None = None
    ) -> AssistantMessage:
        """With a `schema`, the server constrains the reply's text to fit it."""

        async def attempt(tuning: Tuning) -> AssistantMessage:
            tools = [tool.name for tool in request.prompt.tools]
            builder = ReplyBuilder(self._route, self._wire.NAME, emit, tools)
            body = self._writer.body(request, schema, tuning)
            return await self._link.follow(self._chunks(body, builder), builder)

        return await self._tuner.send(attempt)

    async def _chunks(self, body: bytes, builder: ReplyBuilder) -> AsyncGenerator[Chunk | None]:
        async with self._client.request(self._url, self._headers, body) as response:
            self._link.reached = True
            if not 200 <= response.status < 300:
                text = await response.text()
                raise declined(self._route, response.status, text, response.headers)
            async with aclosing(pieces_of(response)) as pieces:
                async for name, piece in pieces:
                    if name == "error":
                        raise refusal(self._route, None, piece, {})
                    if payload := piece.strip():
                        yield None if payload == _DONE else self._chunk(payload, builder.begun)

    def _chunk(self, payload: str, begun: bool) -> Chunk:
        try:
            # Unlike msgspec, the standard parser accepts half of a surrogate pair.
            fields = json.loads(payload, strict=False)
            if isinstance(fields, dict) and (
                fields.get("error") or fields.get("object") == "error"
            ):
                raise refusal(self._route, None, fields, {})
            return msgspec.convert(self._wire.chunk(fields), Chunk, strict=False)
        except (ValueError, RecursionError):
            raise ModelError(
                f"Target `{self.info.target}` sent something other than a chat completion: "
                f"{one_line(payload, 200)!r}. Check its url.",
                transient=begun,
            ) from None
