"""What sets one chat protocol apart from another."""

from collections.abc import Sequence
from typing import Any, Protocol

from quire.core.messages import ToolCall, ToolMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning
from quire.models.route import Route

Json = dict[str, Any]


class Wire(Protocol):
    """A module that spells out one protocol."""

    NAME: str

    def endpoint(self, root: str) -> str:
        """Return the path for a request, given the path of the target's url."""

    def options(self, route: Route, request: Request, tuning: Tuning) -> Json:
        """Return all of a request but its model, messages and tools."""

    def user(self, text: str, pictures: Sequence[tuple[str, str]]) -> Json:
        """Write a user turn. Each picture is a media type and base64 data."""

    def call(self, call: ToolCall) -> Json: ...

    def result(self, message: ToolMessage) -> Json: ...

    def chunk(self, fields: Any) -> Any:
        """Put one piece of a reply in the shape of `chunks.Chunk`."""
