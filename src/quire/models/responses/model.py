"""Sending a request and following its stream."""

import re
from collections.abc import AsyncGenerator, Callable

import httpx2
import msgspec
import openai

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.chat.link import Link
from quire.models.chat.wire import Json
from quire.models.failures import refusal
from quire.models.http.general import transport_error
from quire.models.http.url import api_root
from quire.models.responses.client import Client
from quire.models.responses.events import Event
from quire.models.responses.reply import ReplyBuilder
from quire.models.responses.request import RequestWriter
from quire.models.route import Route
from quire.settings.schema import Retry

_STATUSES = {429: "rate_limit|insufficient_quota", 400: "invalid|image|policy|mismatch"}


class ResponsesClient:
    """The `ModelClient` of the Responses protocol."""

    def __init__(self, route: Route, patience: Retry) -> None:
        root = api_root(route.url, route.info.target)
        self._route = route
        self._client = Client(route, root)
        self._writer = RequestWriter(route)
        self._link = Link(route, root, patience)

    async def aclose(self) -> None:
        await self._client.close()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    async def rendered(self, request: Request, tuning: Tuning) -> None:
        """No server of this protocol tells."""

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        async def attempt() -> AssistantMessage:
            builder = ReplyBuilder(self._route, emit)
            body = self._writer.body(request, tuning)
            return await self._link.follow(self._events(body, builder), builder)

        try:
            return await attempt()
        except ModelError as error:
            if "invalid_encrypted_content" not in error.said:
                raise
        # It was sealed for another organisation's key.
        self._writer.drop_reasoning(request)
        return await attempt()

    async def _events(self, body: bytes, builder: ReplyBuilder) -> AsyncGenerator[Event | None]:
        try:
            async with await self._client.respond(body) as stream:
                self._link.reached = True
                if "text/event-stream" not in stream.response.headers.get("content-type", ""):
                    raise self._strange(transient=False)
                async for fields in stream:
                    yield self._event(fields)
                    if builder.finished:
                        yield None
        except openai.APIStatusError as error:
            self._link.reached = True
            text, headers = error.response.text, error.response.headers
            raise refusal(self._route, error.status_code, text, headers) from None
        except openai.APIConnectionError as error:
            raise transport_error(error.__cause__ or error) from None
        except httpx2.RequestError as error:
            raise transport_error(error) from None
        except openai.APIError as error:
            raise self._failure(error.body) from None
        except (ValueError, RecursionError):
            raise self._strange(transient=builder.begun) from None

    def _event(self, fields: object) -> Event:
        match fields:
            case {"type": "error"}:
                raise self._failure(fields)
            case {"type": "response.failed", "response": dict(response)}:
                raise self._failure(response.get("error") or "the response failed")
        return msgspec.convert(fields, Event, strict=False)

    def _failure(self, error: object) -> ModelError:
        """An error inside a stream has no status, so its code says whether waiting can help."""
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = next((n for n, signs in _STATUSES.items() if re.search(signs, code)), None)
        return refusal(self._route, status, error, {})

    def _strange(self, *, transient: bool) -> ModelError:
        return ModelError(
            f"Target `{self._route.info.target}` sent something other than a stream of responses. "
            "Check its url.",
            transient=transient,
        )
