"""The options that differ between the models of one server, learnt from what it refuses.

No list of models stays right for long, and a refused request costs nothing.
"""

import re
from collections.abc import Awaitable, Callable, Mapping

from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.messages import AssistantMessage
from quire.core.records import Record
from quire.models.failures import refusal
from quire.models.route import Route
from quire.models.runtimes import EFFORTS

_ABOUT_EFFORT = re.compile(
    "effort|reasoning is mandatory"
    "|thinking level|only works in thinking mode"  # Gemini
    "|think value|not support thinking"  # Ollama
)
_NO_REASON = "request contains an invalid argument"  # some Gemini models, of the effort `none`
_NO_SUCH_FIELD = re.compile("unsupported|not support|unknown|unrecognized|not permitted")


class DeclinedError(ModelError):
    """A refusal that other options might avoid. `said` is its raw body, and is never shown."""

    said = ""


def declined(route: Route, status: int, text: str, headers: Mapping[str, str]) -> ModelError:
    """Interpret a response that is not a success. llama.cpp gives a template's objection as 500."""
    error = refusal(route, status, text, headers)
    if type(error) is not ModelError or status not in (400, 422, 500):
        return error
    mendable = DeclinedError(str(error), transient=error.transient, retry_after=error.retry_after)
    # A model's name can hold the name of an effort.
    mendable.said = re.sub(rf"\b{re.escape(route.info.name)}\b", "", text).lower()
    return mendable


class Tuning(Record, frozen=True):
    """What may still be sent. The best of the `efforts` is first.

    Each of the `extras` is a wire's own option, named by the words with which it is refused.
    """

    efforts: tuple[str, ...]
    sampling: dict[str, float]
    extras: frozenset[str]

    @property
    def effort(self) -> str | None:
        return next(iter(self.efforts), None)

    def after(self, said: str) -> "Tuning":
        """Give up whatever a refusal objects to. A value out of range is the user's to mend."""
        if named := {extra for extra in self.extras if extra in said}:
            return replace(self, extras=self.extras - named)
        if _NO_SUCH_FIELD.search(said) and any(name in said for name in self.sampling):
            kept = {name: value for name, value in self.sampling.items() if name not in said}
            return replace(self, sampling=kept)
        if self.effort == "none" and _NO_REASON in said:
            return replace(self, efforts=self.efforts[1:])
        if not _ABOUT_EFFORT.search(said):
            return self
        # It lists the efforts that it takes, names only ours, or objects to having one at all.
        listed = set(re.findall(r"\w+", said)).intersection(EFFORTS)
        others = (e for e in self.efforts[1:] if e in listed or listed == {self.effort})
        return replace(self, efforts=tuple(others))


class Tuner:
    """Sends a request again with less until it is taken, and remembers what was."""

    def __init__(self, route: Route, *extras: str) -> None:
        named = ((route.runtime.dialect.field_for(f), v) for f, v in route.sampling.items())
        sampling = {name: value for name, value in named if name}
        self._tuning = Tuning(_efforts(route), sampling, frozenset(extras))

    async def send(
        self, attempt: Callable[[Tuning], Awaitable[AssistantMessage]]
    ) -> AssistantMessage:
        tuning = self._tuning
        while True:
            try:
                message = await attempt(tuning)
            except DeclinedError as error:
                refused, tuning = tuning, tuning.after(error.said)
                if tuning == refused:
                    raise
            else:
                self._tuning = tuning
                return message


def _efforts(route: Route) -> tuple[str, ...]:
    """Order the runtime's efforts by nearness to the level, the lower of two first."""
    known = route.runtime.dialect.efforts
    if route.thinking == "off":
        return known if "none" in known else ()
    wanted = EFFORTS.index(route.thinking)
    thinking = (effort for effort in known if effort != "none")
    return tuple(sorted(thinking, key=lambda effort: abs(EFFORTS.index(effort) - wanted)))
