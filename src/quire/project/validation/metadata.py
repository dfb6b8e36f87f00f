"""Checking the dimensions and attributes that a contract expects of a file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from quire.core.text import did_you_mean, one_line
from quire.project.validation.contract import Artifact
from quire.project.validation.files import DataContents


def dimension_faults(artifact: Artifact, contents: DataContents) -> Iterator[str]:
    """A name is a dimension or a variable. A bare list is the shape of a table or lone array."""
    wanted = artifact.expected_dimensions
    if wanted is None:
        return
    shapes = {name: each.shape for name, each in contents.variables.items()} | contents.dimensions
    named = [name for name in shapes if name]
    if len(contents.variables) == 1:
        (only,) = contents.variables.values()
        shapes[""] = only.shape
    for name, size in wanted.items() if isinstance(wanted, dict) else [("", wanted)]:
        shape = (size,) if isinstance(size, int) else size
        found = shapes.get(name.lstrip("/"))
        if found is None and not name:
            yield "there is not just one array. Give `expected_dimensions` by name."
        elif found is None:
            advice = did_you_mean(name, named) if named else "Give the shape as a list."
            yield f"there is no dimension or variable `{name}`. {advice}"
        elif found != shape:
            yield f"{f'`{name}`' if name else 'the shape'} is {found}, and {shape} is expected."


def attribute_faults(artifact: Artifact, contents: DataContents) -> Iterator[str]:
    """A key is an attribute of the file, or `owner:name` for one of a variable or group."""
    for key, wanted in artifact.expected_attributes.items():
        is_global = key in contents.attributes.get("", {})
        owner, _, name = ("", "", key) if is_global else key.rpartition(":")
        attributes = contents.attributes.get(owner.lstrip("/"), {})
        if name not in attributes:
            yield f"the attribute `{key}` is missing. {did_you_mean(name, attributes)}"
            continue
        found = [_plain(item) for item in np.ravel(attributes[name])]
        expected = wanted if isinstance(wanted, list) else [wanted]
        # YAML reads 1.8 as a number and 2024-01-31 as a date, where a file may hold text.
        if found != expected and list(map(str, found)) != list(map(str, expected)):
            shown = one_line(", ".join(map(str, found)), 100)
            yield f"the attribute `{key}` is `{shown}`, and `{wanted}` is expected."


def _plain(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, np.floating):
        return float(str(item))  # so that a float32 0.1 is the 0.1 that was written
    return item.item() if isinstance(item, np.generic) else item
