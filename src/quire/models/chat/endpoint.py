"""Posting a request to a model's url and reading the events of its reply, for any protocol."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from quire.core.errors import ModelError
from quire.core.text import one_line
from quire.models.chat.framing import pieces_of
from quire.models.chat.link import ReplyStream
from quire.models.failures import refusal
from quire.models.http import client_for
from quire.models.http.exchange import FROM_QUIRE, WITH_JSON, merged
from quire.models.http.url import Url
from quire.models.route import Route
from quire.settings.schema import Retry

_DONE = "[DONE]"
_Event = TypeVar("_Event")


class Endpoint:
    """The url at which one model answers. `expected` words what it should send, for errors."""

    def __init__(
        self, route: Route, url: Url, headers: Mapping[str, str], patience: Retry, expected: str
    ) -> None:
        self.client = client_for(url)
        self.link = ReplyStream(route, url, patience)
        self._route = route
        self._url = url
        self._headers = merged(FROM_QUIRE, WITH_JSON, headers)
        self._expected = expected

    async def events(
        self, body: bytes, read: Callable[[str, Any], _Event], must_stream: bool = False
    ) -> AsyncGenerator[_Event | None]:
        """Yield what `read` makes of each event's name and JSON, and None at the mark of the end.

        `read` raises `ValueError` for what is not of its protocol.
        """
        async with self.client.request(self._url, self._headers, body) as response:
            self.link.reached = True
            if not 200 <= response.status < 300:
                raise refusal(self._route, response.status, await response.text(), response.headers)
            if must_stream and "stream" not in response.headers.get("content-type", "").lower():
                raise self._unexpected(await response.text(), transient=False)
            has_begun = False
            async with aclosing(pieces_of(response)) as pieces:
                async for name, piece in pieces:
                    if payload := piece.strip():
                        yield (
                            None if payload == _DONE else self._read(read, name, payload, has_begun)
                        )
                        has_begun = True

    def _read(
        self, read: Callable[[str, Any], _Event], name: str, payload: str, has_begun: bool
    ) -> _Event:
        try:
            # Unlike msgspec, the standard parser accepts half of a surrogate pair.
            fields = json.loads(payload, strict=False)
        except (ValueError, RecursionError):
            fields = payload
        try:
            return read(name, fields)
        except (ValueError, RecursionError):
            raise self._unexpected(payload, transient=has_begun) from None

    def _unexpected(self, text: str, *, transient: bool) -> ModelError:
        for secret in self._route.secrets:
            text = text.replace(secret, "[hidden]")
        return ModelError(
            f"Target `{self._route.info.target}` sent something other than {self._expected}: "
            f"{one_line(text, 200)!r}. Check its url and runtime.",
            transient=transient,
        )
