"""Finding what the modules of a package define, so that a new one needs no list to join."""

import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

_SOURCE = Path(__file__).parents[2]


def module_names(package: str) -> list[str]:
    """Name the modules of one of Quire's packages, in order, without importing any of them."""
    files = os.listdir(_SOURCE.joinpath(*package.split(".")))  # noqa: PTH208
    stems = (name.removesuffix(".py") for name in files if name.endswith(".py"))
    return sorted(stem for stem in stems if stem.isidentifier() and not stem.startswith("_"))


def definitions(package: str, *kinds: type) -> Iterator[Any]:
    """Import each module of a package, and yield its top-level values of these types, once each."""
    modules = (import_module(f"{package}.{name}") for name in module_names(package))
    values = (value for module in modules for value in vars(module).values())
    yield from {id(value): value for value in values if isinstance(value, kinds)}.values()
