"""The windows and prices of cloud models, as the package genai-prices lists them.

Importing that package loads pydantic and an HTTP client, and takes nearly as long as all the rest
of a start. So only its list is run, with `dict` in place of each of its classes.
"""

import builtins
import re
from datetime import datetime
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from quire.settings.schema import Pricing

Listed = dict[str, Any]
"""A provider, a model or a part of one, with the fields that genai-prices gives it."""

_PROVIDERS = {"bedrock": "aws"}


def read_providers(price_list: Path) -> dict[str, Listed]:
    code = SourceFileLoader("data", str(price_list)).get_code("data")
    assert code
    names = (name for name in code.co_names if name[0].isupper() and name != "Decimal")
    classes = SimpleNamespace(**dict.fromkeys(names, dict))

    def load(name: str, *rest: Any) -> object:
        return classes if name == "types" else __import__(name, *rest)

    scope: dict[str, Any] = {"__builtins__": vars(builtins) | {"__import__": load}}
    exec(code, scope)
    return {provider["id"]: provider for provider in scope["providers"]}


def find_model(providers: dict[str, Listed], runtime: str, model: str) -> Listed | None:
    """Return the first entry that matches a model's name, else the name with dashes in its date."""
    own = providers.get(_PROVIDERS.get(runtime, runtime), {})
    sellers = own, *(providers.get(name, {}) for name in own.get("fallback_model_providers", ()))
    listed = [each for seller in sellers for each in seller.get("models", ())]
    names = model, re.sub(r"-(20\d\d)(\d\d)(\d\d)(?![^-:])", r"-\1-\2-\3", model)
    return next((each for name in names for each in listed if _matches(each["match"], name)), None)


def _matches(rule: Listed, name: str) -> bool:
    [(kind, value)] = rule.items()
    match kind:
        case "or_" | "and_":
            return (any if kind == "or_" else all)(_matches(each, name) for each in value)
        case "regex":
            return bool(re.search(value, name))
        case "contains":
            return value.lower() in name
        case "starts_with":
            return name.startswith(value.lower())
        case "ends_with":
            return name.endswith(value.lower())
    return kind == "equals" and name == value.lower()


def pricing_at(model: Listed, now: datetime, prompt_tokens: int) -> Pricing | None:
    """Return a model's prices at a time in UTC. Of several sets, the last that applies holds."""
    prices = model.get("prices") or {}
    if isinstance(prices, list):
        applying = [each for each in prices if _applies(each.get("constraint") or {}, now)]
        prices = (applying or prices[:1])[-1]["prices"]
    kinds = ("input", "output", "cache_read", "cache_write")
    prompt, output, read, write = (_rate(prices.get(f"{k}_mtok"), prompt_tokens) for k in kinds)
    return None if prompt is None or output is None else Pricing(prompt, output, read, write)


def _applies(constraint: Listed, now: datetime) -> bool:
    match constraint:
        case {"start_date": day}:
            return bool(now.date() >= day)
        case {"start_time": start, "end_time": end} if start <= end:
            return bool(start <= now.timetz() < end)
        case {"start_time": start, "end_time": end}:
            return not end <= now.timetz() < start
    return not constraint


def _rate(price: Any, prompt_tokens: int) -> float | None:
    """Return a price as a number. The highest tier that a prompt reaches holds for all tokens."""
    if isinstance(price, dict):
        reached = {t["start"]: t["price"] for t in price["tiers"] if prompt_tokens > t["start"]}
        price = reached[max(reached)] if reached else price["base"]
    return None if price is None else float(price)
