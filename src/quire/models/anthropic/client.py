"""The client of the Messages protocol, for Anthropic's API and servers that imitate it."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.core.records import to_json
from quire.models.anthropic.reply import MessagesEvent, MessagesReplyBuilder
from quire.models.anthropic.request import MessagesRequestWriter
from quire.models.encoding import Json
from quire.models.failures import parse_refusal
from quire.models.http.exchange import merge_headers
from quire.models.route import Route
from quire.models.streaming import StreamingClient
from quire.models.tuning import Tuning
from quire.settings.schema import Retry

_API_VERSION = "2023-06-01"  # a later version refuses sampling
_REFUSED_THINKING = re.compile(
    r"Invalid `\w+` in `(redacted_)?thinking` block|thinking` blocks .{0,60}cannot be modified"
)


class MessagesClient(StreamingClient[MessagesEvent]):
    """The client of the Messages protocol."""

    expected = "a stream of Messages events"

    def __init__(self, route: Route, retry: Retry) -> None:
        super().__init__(route, retry)
        self._writer = MessagesRequestWriter(route)

    def options(self, request: Request, tuning: Tuning) -> Json:
        return self._writer.options(request, tuning)

    def _endpoint(self, root: str) -> str:
        return root.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"

    def _headers(self) -> dict[str, str]:
        route = self._route
        headers = {"anthropic-version": _API_VERSION}
        if route.key:
            headers["X-Api-Key"] = route.key
        if route.key and not route.runtime.is_cloud:  # some servers read only this one
            headers["Authorization"] = f"Bearer {route.key}"
        return merge_headers(headers, route.headers)

    async def _send(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        encoded = self._writer.write(request, tuning)
        builder = MessagesReplyBuilder(self._route, encoded.digest, emit)
        try:
            return await self._stream(request, [to_json(encoded.body)], builder)
        finally:
            if builder.has_events:  # the server took the request, so it has cached its prefixes
                self._writer.record_accepted(encoded)

    def _recover(self, request: Request, error: ModelError) -> bool:
        """Withdraw refused thinking, whose signature can be tied to another account."""
        is_about_thinking = bool(_REFUSED_THINKING.search(str(error)))
        return is_about_thinking and self._writer.withdraw_thinking(request)

    def _parse(self, name: str, fields: Any) -> MessagesEvent:
        if name == "error" or (isinstance(fields, dict) and fields.get("type") == "error"):
            raise parse_refusal(self._route, None, fields, {})
        return msgspec.convert(fields, MessagesEvent, strict=False)
