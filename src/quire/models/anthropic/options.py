"""What each generation of models accepts by way of thinking and sampling."""

import re
from typing import Self

from quire.core.records import Record
from quire.models.chat.wire import Json
from quire.models.route import Route

# As in claude-opus-4-6, claude-3-7-sonnet-20250219 and anthropic/claude-sonnet-4.5.
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_NEWEST = (99, 0)
_BUDGETS = {
    "minimal": 1_024,
    "low": 2_048,
    "medium": 8_192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 65_536,
}


class ModelTraits(Record, frozen=True):
    """The rules that one model keeps. Any model but Claude keeps none of them.

    `adaptive` takes an effort for a budget. `modern` also takes `xhigh`, hides its thinking
    unless asked and refuses sampling. `bound` accepts thinking only after an unchanged prefix.
    """

    claude: bool = False
    may_think: bool = True
    adaptive: bool = False
    modern: bool = False
    always_thinks: bool = False
    bound: bool = False

    @classmethod
    def of(cls, route: Route) -> Self:
        """Judge by the name. On a cloud API, a name with no version is taken for the newest."""
        found = _VERSION.search(route.info.name.lower())
        if not found and not route.runtime.is_cloud:
            return cls()
        version = (int(found[1]), int(found[2] or 0)) if found else _NEWEST
        return cls(
            claude=True,
            may_think=version >= (3, 7),
            adaptive=version >= (4, 6),
            modern=version >= (4, 7),
            always_thinks=version >= (5, 0),
            bound=version >= (5, 1),
        )


def thinking_options(route: Route, traits: ModelTraits, max_tokens: int) -> Json:
    """Return the options that turn thinking on, which are none if it is off or has no room."""
    level = route.thinking
    if not traits.may_think or (level in ("off", "default") and not traits.always_thinks):
        return {}
    if level == "default":
        return {"thinking": {"type": "adaptive", "display": "summarized"}}
    if traits.adaptive:
        nearest = {"off": "low", "minimal": "low", "xhigh": "xhigh" if traits.modern else "high"}
        shown = {"display": "summarized"} if traits.modern else {}
        return {
            "thinking": {"type": "adaptive", **shown},
            "output_config": {"effort": nearest.get(level, level)},
        }
    # A change of budget costs the cache, so it falls by halves and not with each step's cap.
    budget = _BUDGETS[level]
    while budget > max_tokens * 3 // 4:
        budget //= 2
    if budget < _BUDGETS["minimal"]:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def sampling_options(route: Route, traits: ModelTraits, thinks: bool) -> Json:
    """Return the sampling flags, without those that the model would refuse."""
    asked = route.sampling
    if not traits.claude:
        return dict(asked)
    if thinks or traits.modern:
        return {}
    chosen: Json = {"top_k": asked["top_k"]} if asked.get("top_k", 0) > 0 else {}
    if "temperature" in asked:
        chosen["temperature"] = min(asked["temperature"], 1)
    elif "top_p" in asked:
        chosen["top_p"] = asked["top_p"]
    return chosen
