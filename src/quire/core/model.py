"""The `Model` protocol, with the request and the description of a model that it uses."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from quire.core.events import Delta
from quire.core.messages import AssistantMessage, Message, Usage
from quire.core.records import Count, Record

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max", "default"]
"""`default` leaves it to the model."""
WindowOrigin = Literal["configured", "discovered", "catalog", "runtime-default"]


class ToolSpec(Record, frozen=True):
    """A tool's name, description and JSON schema, as they are sent to the model."""

    name: str
    description: str
    parameters: dict[str, Any]


class Prompt(Record, frozen=True):
    """The fixed start of every request in a session."""

    system: str
    tools: tuple[ToolSpec, ...]


class ModelInfo(Record, frozen=True):
    """A model's identity and limits. Sizes are in tokens.

    A `small` model has too few parameters to find its own way through a task.
    """

    target: str
    name: str
    window: Count
    max_output: int
    vision: bool = False
    window_origin: WindowOrigin | None = None
    runtime: str | None = None
    small: bool = False


class RequestBudget(Protocol):
    """What limits the cost of requests, and hears of those that gave no reply to keep."""

    def check(self) -> None:
        """Raise `CostCeilingError` if no further request may be sent."""

    def discard(self, usage: Usage | None, *, was_cancelled: bool = False) -> None:
        """Count a request that was paid for, and whose reply is lost or will not be used."""


class Request(Record, frozen=True):
    """One model step. With `may_call` off the tools stay in the prompt, which keeps it cached.

    As far as the server can enforce it, the reply has a call if it `must_call`, and its text fits
    the JSON `schema`. With `in_prose`, it is held to no form even where calls go as text.
    """

    prompt: Prompt
    messages: Sequence[Message]
    max_tokens: int
    blobs: Path
    may_call: bool = True
    must_call: bool = False
    in_prose: bool = False
    schema: dict[str, Any] | None = None
    budget: RequestBudget | None = None


class Model(Protocol):
    """Anything that can answer a request."""

    @property
    def info(self) -> ModelInfo: ...

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        """Stream one reply through `emit` and return it whole, or raise `ModelError`."""
