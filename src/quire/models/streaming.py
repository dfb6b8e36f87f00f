"""The streaming client that all wires share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any, ClassVar, Generic

import msgspec
from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.events import Delta
from quire.core.messages import AssistantMessage, Usage
from quire.core.model import Request
from quire.core.text import one_line
from quire.models.costs import block_tokens, priced_usage
from quire.models.encoding import LENIENT_JSON, Json, ReplyBuilder, WireEvent
from quire.models.failures import BrokenCallError, parse_refusal, unreachable_message
from quire.models.http import create_client
from quire.models.http.events import EventSplitter, RawEvent
from quire.models.http.exchange import (
    JSON_CONTENT,
    USER_AGENT,
    Body,
    ConnectError,
    HttpClient,
    HttpError,
    api_root,
    merge_headers,
)
from quire.models.pauses import PauseTimer
from quire.models.route import Route
from quire.models.tuning import Tuning
from quire.settings.schema import Retry

_DONE = "[DONE]"


class _SilenceError(ModelError):
    """A request that was given up because the server was silent for too long."""


class StreamingClient(ABC, Generic[WireEvent]):
    """Base of the clients of all wires: posts a request, and reads its stream within time limits.

    A wire gives its endpoint, writes the request, parses each event and builds the reply.
    """

    expected: ClassVar[str]
    """What the server should send, in words for an error."""
    must_stream: ClassVar[bool] = True

    def __init__(self, route: Route, retry: Retry) -> None:
        self._route = route
        self._retry = retry
        self._root = api_root(route.url, route.info.target)
        self._url = self._root.at(self._endpoint(self._root.path))
        self._http = self._open_http()
        self._was_reached = False

    @abstractmethod
    def options(self, request: Request, tuning: Tuning) -> Json:
        """Return the fields that it would send, and that a request can do without."""

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        """Stream one reply through `emit` and return it whole, or raise `ModelError`."""
        try:
            return await self._send(request, emit, tuning)
        except ModelError as error:
            if not self._recover(request, error):
                raise
        return await self._send(request, emit, tuning)

    async def render_prompt(self, request: Request, tuning: Tuning) -> str | None:
        """Return the prompt that the server makes of a request, or None if it does not tell.

        The prompt is empty if its template fails. A server that is not ready raises `ModelError`.
        """
        return None

    async def aclose(self) -> None:
        await self._http.aclose()

    @abstractmethod
    def _endpoint(self, root: str) -> str:
        """Return the path to post to, given the path of the target's url."""

    @abstractmethod
    async def _send(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        """Write the request, and pass it to `_stream` with a new builder."""

    @abstractmethod
    def _parse(self, name: str, fields: Any) -> WireEvent:
        """Convert an event's name and JSON. Raise `ValueError` if it is of another protocol."""

    def _recover(self, request: Request, error: ModelError) -> bool:
        """Mend the cause of a refusal if the wire can, and return whether to send once more."""
        return False

    def _headers(self) -> dict[str, str]:
        return self._route.bearer_headers

    def _open_http(self) -> HttpClient:
        return create_client(self._url)

    async def _stream(
        self, request: Request, body: Body, builder: ReplyBuilder[WireEvent]
    ) -> AssistantMessage:
        """Send a request within its budget, and account for it however it ends."""
        if request.budget:
            request.budget.check()
        try:
            reply = await self._receive(body, builder)
        except (ModelError, asyncio.CancelledError) as error:
            # A server that refuses charges nothing. One that is left at work does.
            was_cancelled = isinstance(error, asyncio.CancelledError)
            was_left = was_cancelled or isinstance(error, _SilenceError)
            was_paid = was_left or builder.has_begun or builder.is_finished or builder.usage
            if request.budget and was_paid and (usage := self._usage(request, builder, 0)):
                request.budget.discard(usage, was_cancelled=was_cancelled)
            raise
        is_cut = reply.stop in ("length", "callCut")  # perhaps by reasoning that is not shown
        output = request.max_tokens if is_cut else sum(map(block_tokens, reply.content))
        return replace(reply, usage=self._usage(request, builder, output))

    def _usage(
        self, request: Request, builder: ReplyBuilder[WireEvent], least_output: float
    ) -> Usage | None:
        output = max(least_output, builder.streamed_tokens)
        return priced_usage(builder.usage, self._route, request, output, builder.is_finished)

    async def _receive(self, body: Body, builder: ReplyBuilder[WireEvent]) -> AssistantMessage:
        """Post a body, and feed the events of its reply to the builder within the time limits."""
        timer = PauseTimer(self._url, self._retry, self._route)
        try:
            async with timer.deadline, aclosing(self._events(body)) as arrivals:
                async for events in arrivals:
                    is_done = _add_events(builder, events)
                    is_done |= builder.has_ended
                    if builder.has_begun and not (is_done and builder.is_finished):
                        timer.restart(builder.is_finished)
                    if is_done:
                        timer.close()
        except BrokenCallError as error:
            return replace(builder.assemble("malformed"), fault=error.fault)
        except TimeoutError:
            if not builder.is_finished:
                raise self._timeout_error(timer.is_stall) from None
        except HttpError as error:
            if not builder.is_finished:
                raise self._connection_error(error) from None
        finally:
            timer.stop()
        return builder.message()

    async def _events(self, body: Body) -> AsyncGenerator[Iterable[WireEvent | None]]:
        """Post a body and yield the events that arrive together, with None for `[DONE]`."""
        headers = merge_headers(USER_AGENT, JSON_CONTENT, self._headers())
        async with self._http.request(self._url, headers, body) as response:
            self._was_reached = True
            if not 200 <= response.status < 300:
                text = await response.text()
                raise parse_refusal(self._route, response.status, text, response.headers)
            kind = response.headers.get("content-type", "")
            if self.must_stream and "stream" not in kind.lower():
                raise self._protocol_error(await response.text(), transient=False)
            splitter = EventSplitter(kind)
            has_begun = False
            async for data in response.body:
                if events := _with_text(splitter.feed(data)):
                    yield self._decode(events, has_begun)
                    has_begun = True
            if events := _with_text(splitter.finish()):
                yield self._decode(events, has_begun)

    def _decode(self, events: list[RawEvent], has_begun: bool) -> Iterator[WireEvent | None]:
        for name, text in events:
            try:
                event = None if text == _DONE else self._parse(name, _json_or_text(text))
            except (ValueError, RecursionError):
                raise self._protocol_error(text, transient=has_begun) from None
            yield event
            has_begun = True

    def _protocol_error(self, text: str | None, *, transient: bool) -> ModelError:
        quoted = "" if text is None else f": {one_line(self._route.redact(text), 200)!r}"
        return ModelError(
            f"Target `{self._route.info.target}` sent something other than {self.expected}"
            f"{quoted}. Check its url and runtime.",
            transient=transient,
        )

    def _timeout_error(self, is_stall: bool) -> ModelError:
        key = "streamStallMs" if is_stall else "firstTokenMs"
        limit = self._retry.stream_stall_ms if is_stall else self._retry.first_token_ms
        return _SilenceError(
            f"Target `{self._route.info.target}` was silent for {limit / 1000:g} s. "
            f"If it is only slow, raise retry.{key}.",
            transient=is_stall,
        )

    def _connection_error(self, error: HttpError) -> ModelError:
        where = f"`{self._route.info.target}` at {self._url.server}"
        cause = str(error).rstrip(".")
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return ModelError(
                f"The certificate of {where} is not trusted: {cause}. "
                "Set SSL_CERT_FILE to your organisation's CA bundle."
            )
        if isinstance(error, ConnectError):
            # A server that has answered before may be restarting. Otherwise, waiting is no use.
            return ModelError(unreachable_message(where, cause), transient=self._was_reached)
        return ModelError(f"The connection to {where} broke: {cause}.", transient=True)


def _with_text(events: list[RawEvent]) -> list[RawEvent]:
    return [(name, text) for name, raw in events if (text := raw.strip())]


def _json_or_text(text: str) -> Any:
    for decode in (msgspec.json.decode, LENIENT_JSON.decode):  # the first is the quicker
        try:
            return decode(text)
        except (ValueError, RecursionError):
            continue
    return text


def _add_events(builder: ReplyBuilder[WireEvent], events: Iterable[WireEvent | None]) -> bool:
    """Give events to a builder, and tell whether the last was `[DONE]`."""
    event = None
    for event in events:
        if event is not None:
            builder.add(event)
    return event is None
