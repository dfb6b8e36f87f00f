"""What adapting needs from the client of any protocol."""

from collections.abc import Callable
from typing import Any, Protocol

from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.models.adapt.tuning import Tuning


class ModelClient(Protocol):
    """Sends requests to one model as they are given."""

    def options(self, request: Request, tuning: Tuning) -> dict[str, Any]:
        """Return the fields that it would send, and that a request can do without."""

    async def reply(
        self, request: Request, emit: Callable[[Delta], None], tuning: Tuning
    ) -> AssistantMessage:
        """Stream one reply through `emit` and return it whole, or raise `ModelError`."""

    async def rendered(self, request: Request, tuning: Tuning) -> str | None:
        """Return the prompt that the server makes of a request, or None if it does not tell.

        The prompt is empty if its template fails. A server that is not ready raises `ModelError`.
        """

    async def aclose(self) -> None: ...
