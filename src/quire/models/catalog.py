"""Facts about models: what a server reports of one, and what is known without asking.

Nothing here uses the network.
"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quire.core.errors import UsageError
from quire.core.records import MAX_COUNT, Record
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import did_you_mean
from quire.models.runtimes import RUNTIMES, runtime_id
from quire.settings.paths import Paths
from quire.settings.schema import Positive, Pricing, Section
from quire.storage.documents import read_mapping
from quire.storage.value_cache import cached_value

VERSION = 1
LLAMA_SWAP = "llama-swap"
"""The `owner` of the models that llama-swap serves."""

# genai-prices has no output caps and does not say which models see. The first match counts.
_FAMILIES = (
    (("*claude-3-haiku*", "*claude-3-opus*", "gpt-4-turbo*", "gpt-4o-2024-05-13"), 4_096, True),
    (("gpt-3.5*", "gpt-4", "gpt-4-*"), 4_096, None),
    (("*claude-[a-z]*-[4-9]*",), 32_000, True),
    (("gpt-4o*", "gpt-5*-chat*"), 16_384, True),
    (("gpt-4.1*", "gpt-5*", "o1", "o3", "o4-mini*", "gemini-2.5-*", "gemini-3*"), 32_768, True),
)


class ServedModel(Record, frozen=True):
    """What a server reports of one model. None means that it did not say; sizes are in tokens.

    Whether it calls tools is left to the target's `capabilities.tools`. Servers judge that by a
    label or a template, and a model that they pass over may still write calls as text.
    """

    name: str
    window: int | None = None
    """What one request can really use now."""
    trained_window: int | None = None
    loaded: bool | None = None
    vision: bool | None = None
    expected_window: int | None = None
    """For a model that is not loaded: what its command line asks for, or what it last had."""
    max_output: int | None = None
    pricing: Pricing | None = None
    aliases: tuple[str, ...] = ()
    any_name: bool = False
    """Its server answers with this model whatever name is asked for."""
    owner: str | None = None
    parameters: int | None = None
    pinned: bool = False
    capacity: int | None = None
    """How many models its server keeps loaded at once."""
    instances: tuple[str, ...] = ()
    """The ids of its loaded copies, where the server unloads by those."""

    def matches_name(self, name: str) -> bool:
        return self.any_name or name == self.name or name in self.aliases


class CatalogEntry(Record, frozen=True):
    """What is known of a model offline. None means unknown, and `origin` names the sources."""

    window: int | None = None
    max_output: int | None = None
    vision: bool | None = None
    pricing: Pricing | None = None
    origin: str = "unknown"
    has_varying_price: bool = False
    """Whether `pricing` is only the start, and `published_pricing` has that of each request."""


class _Override(Section, frozen=True):
    name: str
    runtime: str | None = None
    context_window: Positive | None = None
    max_tokens: Positive | None = None
    vision: bool | None = None
    pricing: Pricing | None = None


class _CatalogFile(Section, frozen=True):
    version: Positive = VERSION
    models: list[_Override] = []


def look_up_model(paths: Paths, runtime: str, model: str) -> CatalogEntry:
    """Return a model's entry, each fact from the strongest source that has it.

    A faulty override file raises `UsageError`.
    """
    runtime = runtime_id(runtime)
    model = model.lower()
    is_cloud = runtime in RUNTIMES and RUNTIMES[runtime].is_cloud
    sources = list(_override_entries(paths, runtime, model))[::-1]
    if is_cloud:
        sources += [*_published_entries(paths, runtime, model), *_family_entries(model)]
    priced = next((s for s in sources if s.pricing and is_cloud), CatalogEntry())
    return CatalogEntry(
        next((s.window for s in sources if s.window), None),
        next((s.max_output for s in sources if s.max_output), None),
        next((s.vision for s in sources if s.vision is not None), None),
        priced.pricing,
        ", ".join(dict.fromkeys(s.origin for s in sources)) or "unknown",
        priced.has_varying_price,
    )


def published_pricing(runtime: str, model: str, prompt_tokens: int) -> Pricing | None:
    """Return what a cloud model costs at this hour, for a prompt of this length."""
    from quire.models.published_prices import pricing_at

    known = _published_model(runtime_id(runtime), model.lower())
    return pricing_at(known, datetime.now(UTC), prompt_tokens) if known else None


def _override_entries(paths: Paths, runtime: str, model: str) -> Iterator[CatalogEntry]:
    """Yield the matching entries of the user's catalog files, the weakest first."""
    extra = filter(None, os.environ.get("QUIRE_MODEL_CATALOG_DIRS", "").split(os.pathsep))
    for folder in (paths.config / "model-catalog.d", *(Path(each).expanduser() for each in extra)):
        for file in sorted(folder.glob("[!.]*")):
            for row in _read_overrides(file) if file.suffix.lower() in (".yaml", ".yml") else ():
                is_named = row.name.lower() == model or fnmatchcase(model, row.name.lower())
                if is_named and runtime_id(row.runtime or runtime) == runtime:
                    yield CatalogEntry(
                        row.context_window, row.max_tokens, row.vision, row.pricing, str(file)
                    )


def _read_overrides(file: Path) -> list[_Override]:
    values = read_mapping(file, newest=VERSION)
    try:
        rows: list[_Override] = convert_user_input(values, _CatalogFile).models
    except SchemaError as error:
        raise UsageError(f"{file}: {error}") from None
    for row in rows:
        if row.runtime and row.runtime.lower() not in RUNTIMES:
            hint = did_you_mean(row.runtime, RUNTIMES)
            raise UsageError(f"{file}: there is no runtime `{row.runtime}`. {hint}")
    return rows


def _published_entries(paths: Paths, runtime: str, model: str) -> list[CatalogEntry]:
    """Return the entry of genai-prices, whose list is read only once for each model."""

    def look_up() -> list[CatalogEntry]:
        if not (known := _published_model(runtime, model)):
            return []
        pricing, highest = (published_pricing(runtime, model, size) for size in (0, MAX_COUNT))
        varies = isinstance(known.get("prices"), list) or pricing != highest
        window = known.get("context_window")
        return [CatalogEntry(window, None, None, pricing, "genai-prices", varies)]

    price_list = _price_list()
    installed = f"{price_list} {price_list.stat().st_ctime_ns}".encode()
    name = f"{runtime} {model}"
    return cached_value(paths.start_cache, name, installed, look_up, list[CatalogEntry])


def _price_list() -> Path:
    package = find_spec("genai_prices")
    assert package
    return Path(str(package.origin)).with_name("data.py")


@cache
def _published_model(runtime: str, model: str) -> dict[str, Any] | None:
    from quire.models.published_prices import find_model, read_providers

    return find_model(read_providers(_price_list()), runtime, model)


def _family_entries(model: str) -> Iterator[CatalogEntry]:
    for patterns, max_output, vision in _FAMILIES:
        if any(fnmatchcase(model, pattern) for pattern in patterns):
            yield CatalogEntry(max_output=max_output, vision=vision, origin="built in")
            return
