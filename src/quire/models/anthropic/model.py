"""Sending a request and following its stream."""

import re
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

import anthropic
import httpx2
import msgspec

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.anthropic.client import Bedrock, Direct
from quire.models.anthropic.events import Event
from quire.models.anthropic.reply import ReplyBuilder
from quire.models.anthropic.request import RequestWriter, Written
from quire.models.chat.link import Link
from quire.models.chat.wire import Json
from quire.models.failures import refusal
from quire.models.http.general import transport_error
from quire.models.route import Route
from quire.settings.schema import Retry

_REFUSED_THINKING = re.compile(
    r"Invalid `\w+` in `(redacted_)?thinking` block|thinking` blocks .{0,60}cannot be modified"
)


class MessagesClient:
    """The `ModelClient` of the Messages protocol."""

    def __init__(self, route: Route, patience: Retry) -> None:
        self._route = route
        self._client = Bedrock(route) if route.runtime.id == "bedrock" else Direct(route)
        self._writer = RequestWriter(route)
        self._link = Link(route, self._client.url, patience)

    async def aclose(self) -> None:
        await self._client.aclose()

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    async def rendered(self, request: Request, tuning: Tuning) -> None:
        """No server of this protocol tells."""

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        try:
            return await self._follow(self._writer.write(request, tuning), emit)
        except ModelError as error:
            # A signature can be tied to what a ledger does not show, such as the account.
            if not (
                _REFUSED_THINKING.search(str(error)) and self._writer.withdraw_thinking(request)
            ):
                raise
        return await self._follow(self._writer.write(request, tuning), emit)

    async def _follow(self, written: Written, emit: Callable[[Delta], None]) -> AssistantMessage:
        builder = ReplyBuilder(self._route, written.digest, emit)
        return await self._link.follow(self._events(written), builder)

    async def _events(self, written: Written) -> AsyncGenerator[Event | None]:
        begun = False
        try:
            async with await self._client.send(written.body) as stream:
                self._link.reached = True
                self._writer.accepted(written)
                kind = stream.response.headers.get("content-type", "stream")
                if "stream" not in kind.lower():
                    raise self._stranger(transient=False)
                async for fields in stream:
                    yield (event := msgspec.convert(fields, Event, strict=False))
                    begun = True
                    if event.type == "message_stop":
                        yield None
        except anthropic.APIStatusError as error:
            self._link.reached = True
            raise self._refusal(error) from None
        except anthropic.APIConnectionError as error:
            raise transport_error(error.__cause__ or error) from None
        except httpx2.RequestError as error:
            raise transport_error(error) from None
        except self._client.garbled:
            raise self._stranger(transient=begun) from None

    def _refusal(self, error: anthropic.APIStatusError) -> ModelError:
        response, route = error.response, self._route
        if token := error.request.headers.get("x-amz-security-token"):
            # AWS quotes the request when it rejects a signature.
            route = replace(route, headers={**route.headers, "x-amz-security-token": token})
        status = None if response.is_success else response.status_code
        return refusal(route, status, error.body, response.headers)

    def _stranger(self, transient: bool) -> ModelError:
        return ModelError(
            f"Target `{self._route.info.target}` sent something other than a stream of Messages "
            "events. Check its url and runtime.",
            transient=transient,
        )
