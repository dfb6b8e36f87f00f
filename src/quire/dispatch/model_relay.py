"""The two ends of the relay by which a worker uses a model that only its orchestrator reaches."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from quire.agent.budget import check_ceiling
from quire.core.errors import (
    ContextOverflowError,
    CostCeilingError,
    ModelError,
    QuireError,
    describe_error,
)
from quire.core.events import Delta
from quire.core.messages import AssistantMessage, Image, Message, Text, ToolMessage, Usage
from quire.core.model import Model, ModelInfo, Prompt, Request
from quire.dispatch import protocol

_ERRORS: dict[str, type[QuireError]] = {
    "overflow": ContextOverflowError,
    "model": ModelError,
    "ceiling": CostCeilingError,
    "other": QuireError,
}
_COUNTS = ("input", "output", "cache_read", "cache_write", "reasoning")


class RelayedModel:
    """The worker's end: a `Model` that sends each request as it differs from the one before."""

    def __init__(self, info: ModelInfo, send: Callable[[protocol.Output], object]) -> None:
        self.info = info
        self._send = send
        self._number = 0
        self._prompt: Prompt | None = None
        self._messages: list[Message] = []
        self._news: asyncio.Queue[protocol.ModelNews] = asyncio.Queue()

    def receive(self, news: protocol.ModelNews) -> None:
        self._news.put_nowait(news)

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        self._send(self._difference(request))
        while True:
            try:
                news = await self._news.get()
            except asyncio.CancelledError:
                self._send(protocol.ModelCancelled())
                raise
            match news if news.number == self._number else None:
                case protocol.ModelStreamed(delta=delta):
                    emit(delta)
                case protocol.ModelDiscarded(usage=usage) if request.budget:
                    request.budget.discard(usage)
                case protocol.ModelReplied(reply=reply):
                    return reply
                case protocol.ModelFailed() as failed:
                    raise _ERRORS[failed.kind](failed.message, **failed.fields)

    def _difference(self, request: Request) -> protocol.ModelAsked:
        messages = list(request.messages)
        same = [old is new or old == new for old, new in zip(self._messages, messages)]  # noqa: B905
        kept = [*same, False].index(False)
        prompt = None if request.prompt == self._prompt else request.prompt
        self._number += 1
        self._prompt, self._messages = request.prompt, messages
        return protocol.ModelAsked(
            self._number,
            prompt,
            kept,
            tuple(messages[kept:]),
            request.max_tokens,
            request.may_call,
            request.must_call,
            request.in_prose,
            request.schema,
        )


class ModelRelay:
    """The orchestrator's end, which asks the real model and is the `RequestBudget` for it.

    `redact` takes out of tools' results the keys and secrets that the node does not know.
    """

    def __init__(
        self,
        model: Model,
        send: Callable[[protocol.ModelNews], object],
        blobs: Path,
        ceiling_usd: float,
        redact: Callable[[str], str],
    ) -> None:
        self.called: set[str] = set()
        """The tools that the model has called, even if the worker was lost before it said so."""
        self.sent_blobs: set[str] = set()
        """The names of the blobs that the worker has sent, which alone it may have read."""
        self._model = model
        self._send = send
        self._blobs = blobs
        self._ceiling_usd = ceiling_usd
        self._redact = redact
        self._spent = Usage()
        self._number = 0
        self._prompt = Prompt("", ())
        self._messages: list[Message] = []
        self._asking: list[asyncio.Task[None]] = []

    def ask(self, asked: protocol.ModelAsked) -> None:
        self.cancel()
        self._number = asked.number
        self._prompt = asked.prompt or self._prompt
        self._messages = [*self._messages[: asked.kept], *map(self._admit, asked.added)]
        request = Request(
            self._prompt,
            self._messages,
            asked.max_tokens,
            self._blobs,
            asked.may_call,
            asked.must_call,
            asked.in_prose,
            asked.schema,
            budget=self,
        )
        self._asking.append(asyncio.create_task(self._answer(asked.number, request)))

    def cancel(self) -> None:
        self._asking = [task for task in self._asking if task.cancelling() or task.cancel()]

    async def aclose(self) -> None:
        self.cancel()
        await asyncio.gather(*self._asking, return_exceptions=True)

    def check(self) -> None:
        check_ceiling(self._spent, self._ceiling_usd)

    def discard(self, usage: Usage | None, *, was_cancelled: bool = False) -> None:
        self._spent += usage or Usage()
        if not was_cancelled:
            self._send(protocol.ModelDiscarded(self._number, usage))

    def usage_beyond(self, recorded: Usage) -> Usage | None:
        """Return what was paid for and never recorded, as by a worker that was stopped or lost."""
        spent = self._spent
        counts = {name: max(0, getattr(spent, name) - getattr(recorded, name)) for name in _COUNTS}
        cost = spent.cost_usd and max(0, spent.cost_usd - (recorded.cost_usd or 0))
        return replace(spent, **counts, cost_usd=cost) if any(counts.values()) else None

    def _admit(self, message: Message) -> Message:
        known = (
            b for b in message.content if not isinstance(b, Image) or b.blob in self.sent_blobs
        )
        if isinstance(message, ToolMessage):
            known = (Text(self._redact(b.text)) if isinstance(b, Text) else b for b in known)
        return replace(message, content=tuple(known))

    async def _answer(self, number: int, request: Request) -> None:
        def emit(delta: Delta) -> None:
            self._send(protocol.ModelStreamed(number, delta))

        try:
            self.check()
            reply = await self._model.reply(request, emit)
        except Exception as error:  # whatever it is, the worker must not go on waiting
            self._send(_failure(number, error, self._redact(describe_error(error) or repr(error))))
        else:
            self._spent += reply.usage or Usage()
            self.called.update(call.name for call in reply.calls)
            self._send(protocol.ModelReplied(number, reply))


def _failure(number: int, error: Exception, message: str) -> protocol.ModelFailed:
    match error:
        case ContextOverflowError():
            names = ("window", "tokens", "output_too_large", "evidence")
            fields = {name: getattr(error, name) for name in names}
            return protocol.ModelFailed(number, "overflow", message, fields)
        case ModelError():
            fields = {"transient": error.transient, "retry_after": error.retry_after}
            return protocol.ModelFailed(number, "model", message, fields)
        case CostCeilingError():
            return protocol.ModelFailed(number, "ceiling", message)
    return protocol.ModelFailed(number, "other", message)
