"""The optional fields of a request, without those that the server has refused."""

from typing import Any

from quire.core.records import Record
from quire.models.adaptations import Adaptations, subjects_of
from quire.models.route import Route
from quire.models.runtimes import EFFORTS


class Tuning(Record, frozen=True):
    """The optional settings that a wire may send. The best of the `efforts` is first.

    A field in `refused` is named by its key, or by two keys with a dot between them.
    """

    efforts: tuple[str, ...]
    sampling: dict[str, float]
    refused: frozenset[str]

    @property
    def effort(self) -> str | None:
        return next(iter(self.efforts), None)

    def drop_refused(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options without the refused fields."""
        kept = {key: value for key, value in options.items() if key not in self.refused}
        for outer, _, inner in (field.partition(".") for field in self.refused):
            if inner and outer in kept:
                kept[outer] = {key: value for key, value in kept[outer].items() if key != inner}
        return kept


def build_tuning(route: Route, adaptations: Adaptations) -> Tuning:
    named = ((route.runtime.dialect.sampling_field(flag), v) for flag, v in route.sampling.items())
    refused_efforts = subjects_of(adaptations, "without_effort")
    return Tuning(
        efforts=tuple(effort for effort in _rank_efforts(route) if effort not in refused_efforts),
        sampling={name: value for name, value in named if name},
        refused=subjects_of(adaptations, "without_field"),
    )


def _rank_efforts(route: Route) -> tuple[str, ...]:
    """Order the runtime's efforts by nearness to the level, the lower of two first."""
    known = route.runtime.dialect.efforts
    if route.thinking == "default":
        return ()
    if route.thinking == "off":
        return known if "none" in known else ()
    wanted = EFFORTS.index(route.thinking)
    thinking = (effort for effort in known if effort != "none")
    return tuple(sorted(thinking, key=lambda effort: abs(EFFORTS.index(effort) - wanted)))
