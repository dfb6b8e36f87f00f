"""Sending a request and following its stream."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import msgspec

from quire.core.errors import ModelError, UsageError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.core.records import to_json
from quire.models.adapt.tuning import Tuning
from quire.models.anthropic.events import MessagesEvent
from quire.models.anthropic.reply import MessagesReplyBuilder
from quire.models.anthropic.request import EncodedRequest, MessagesRequestWriter
from quire.models.chat.endpoint import Endpoint
from quire.models.chat.wire import Json
from quire.models.failures import refusal
from quire.models.http.exchange import merged
from quire.models.http.url import api_root
from quire.models.route import Route
from quire.settings.schema import Retry

if TYPE_CHECKING:
    from quire.models.anthropic.bedrock import Bedrock

# A later version refuses sampling.
_API_VERSION = "2023-06-01"
_REFUSED_THINKING = re.compile(
    r"Invalid `\w+` in `(redacted_)?thinking` block|thinking` blocks .{0,60}cannot be modified"
)


class MessagesClient:
    """The `ModelClient` of the Messages protocol."""

    def __init__(self, route: Route, patience: Retry) -> None:
        self._route = route
        self._source: DirectApi | Bedrock
        if route.runtime.id == "bedrock":
            self._source = _bedrock(route, patience)
        else:
            self._source = DirectApi(route, patience)
        self._writer = MessagesRequestWriter(route)

    async def aclose(self) -> None:
        await self._source.aclose()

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

    async def _follow(
        self, written: EncodedRequest, emit: Callable[[Delta], None]
    ) -> AssistantMessage:
        builder = MessagesReplyBuilder(self._route, written.digest, emit)
        return await self._source.link.follow(self._events(written), builder)

    async def _events(self, written: EncodedRequest) -> AsyncGenerator[MessagesEvent | None]:
        async with aclosing(self._source.events(written.body)) as events:
            async for event in events:
                self._writer.accepted(written)
                yield event
                if event and event.type == "message_stop":
                    yield None


class DirectApi:
    """Anthropic's API, or a server that imitates it."""

    def __init__(self, route: Route, patience: Retry) -> None:
        root = api_root(route.url, route.info.target)
        base = root.path.removesuffix("/messages").removesuffix("/v1")
        own = {"anthropic-version": _API_VERSION}
        if route.key:
            own["X-Api-Key"] = route.key
        if route.key and not route.runtime.is_cloud:  # some servers read only this one
            own["Authorization"] = f"Bearer {route.key}"
        url, headers = root.at(f"{base}/v1/messages"), merged(own, route.headers)
        self._route = route
        self._endpoint = Endpoint(route, url, headers, patience, "a stream of Messages events")
        self.link = self._endpoint.link

    def events(self, body: Json) -> AsyncGenerator[MessagesEvent | None]:
        return self._endpoint.events(to_json(body), self._event, must_stream=True)

    async def aclose(self) -> None:
        await self._endpoint.client.aclose()

    def _event(self, name: str, fields: Any) -> MessagesEvent:
        if name == "error" or (isinstance(fields, dict) and fields.get("type") == "error"):
            raise refusal(self._route, None, fields, {})
        return msgspec.convert(fields, MessagesEvent, strict=False)


def _bedrock(route: Route, patience: Retry) -> "Bedrock":
    try:
        from quire.models.anthropic.bedrock import Bedrock
    except ImportError:
        raise UsageError(
            f"Target `{route.info.target}` needs the `bedrock` extra. "
            'In a checkout of Quire, run: pip install ".[bedrock]"'
        ) from None
    return Bedrock(route, patience)
