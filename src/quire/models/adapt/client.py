"""The interface between adapting and the client of a wire: `ModelClient` and its `Tuning`."""

from collections.abc import Callable
from typing import Any, Protocol

from quire.core.events import Delta
from quire.core.messages import AssistantMessage
from quire.core.model import Request
from quire.core.records import Record
from quire.models.adapt.adaptations import Adaptations, subjects
from quire.models.route import Route
from quire.models.runtimes import EFFORTS


class Tuning(Record, frozen=True):
    """What a wire may send. The best of the `efforts` is first.

    A field in `refused` is named by its key, or by two keys with a dot between them.
    """

    efforts: tuple[str, ...]
    sampling: dict[str, float]
    refused: frozenset[str]

    @property
    def effort(self) -> str | None:
        return next(iter(self.efforts), None)

    def allowed(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options without the refused fields."""
        kept = {key: value for key, value in options.items() if key not in self.refused}
        for outer, _, inner in (field.partition(".") for field in self.refused):
            if inner and outer in kept:
                kept[outer] = {key: value for key, value in kept[outer].items() if key != inner}
        return kept


def tuning_for(route: Route, adaptations: Adaptations) -> Tuning:
    named = ((route.runtime.dialect.field_for(flag), v) for flag, v in route.sampling.items())
    refused_efforts = subjects(adaptations, "without_effort")
    return Tuning(
        efforts=tuple(effort for effort in _efforts(route) if effort not in refused_efforts),
        sampling={name: value for name, value in named if name},
        refused=subjects(adaptations, "without_field"),
    )


def _efforts(route: Route) -> tuple[str, ...]:
    """Order the runtime's efforts by nearness to the level, the lower of two first."""
    known = route.runtime.dialect.efforts
    if route.thinking == "default":
        return ()
    if route.thinking == "off":
        return known if "none" in known else ()
    wanted = EFFORTS.index(route.thinking)
    thinking = (effort for effort in known if effort != "none")
    return tuple(sorted(thinking, key=lambda effort: abs(EFFORTS.index(effort) - wanted)))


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
