"""Sending a request and following its stream."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.chat.endpoint import Endpoint
from quire.models.chat.wire import Json
from quire.models.failures import refusal
from quire.models.http.url import api_root
from quire.models.responses.events import ResponsesEvent
from quire.models.responses.reply import ResponsesReplyBuilder
from quire.models.responses.request import ResponsesRequestWriter
from quire.models.route import Route
from quire.settings.schema import Retry

_STATUSES = {429: "rate_limit|insufficient_quota", 400: "invalid|image|policy|mismatch"}


class ResponsesClient:
    """The `ModelClient` of the Responses protocol."""

    def __init__(self, route: Route, patience: Retry) -> None:
        root = api_root(route.url, route.info.target)
        self._route = route
        url = root.at(f"{root.path.removesuffix('/responses')}/responses")
        self._endpoint = Endpoint(
            route, url, route.bearer_headers, patience, "a stream of responses"
        )
        self._writer = ResponsesRequestWriter(route)

    async def aclose(self) -> None:
        await self._endpoint.client.aclose()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    async def rendered(self, request: Request, tuning: Tuning) -> None:
        """No server of this protocol tells."""

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        async def attempt() -> AssistantMessage:
            builder = ResponsesReplyBuilder(self._route, emit)
            body = self._writer.body(request, tuning)
            return await self._endpoint.link.follow(self._events(body, builder), builder)

        try:
            return await attempt()
        except ModelError as error:
            if "invalid_encrypted_content" not in error.said:
                raise
        # It was sealed for another organisation's key.
        self._writer.drop_reasoning(request)
        return await attempt()

    async def _events(
        self, body: bytes, builder: ResponsesReplyBuilder
    ) -> AsyncGenerator[ResponsesEvent | None]:
        async with aclosing(self._endpoint.events(body, self._event, must_stream=True)) as events:
            async for event in events:
                yield event
                if builder.finished:
                    yield None

    def _event(self, _name: str, fields: object) -> ResponsesEvent:
        match fields:
            case {"error": error} if error:
                raise self._failure(error)
            case {"type": "error"}:
                raise self._failure(fields)
            case {"type": "response.failed", "response": dict(response)}:
                raise self._failure(response.get("error") or "the response failed")
        return msgspec.convert(fields, ResponsesEvent, strict=False)

    def _failure(self, error: object) -> ModelError:
        """An error inside a stream has no status, so its code says whether waiting can help."""
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = next((n for n, signs in _STATUSES.items() if re.search(signs, code)), None)
        return refusal(self._route, status, error, {})
