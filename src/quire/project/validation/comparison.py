"""Comparison of an output with its reference, in blocks, and with its declared metadata."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product, zip_longest
from typing import Any

import numpy as np

from quire.core.records import Record
from quire.core.text import did_you_mean, format_count, one_line
from quire.project.validation.contract import Artifact
from quire.project.validation.files import (
    Cell,
    DataContents,
    DataFile,
    Shape,
    Slab,
    TableRow,
    Variable,
    is_overflow,
)
from quire.project.validation.tolerances import FaultCounter

BLOCK_SIZE = 2**16
"""The most elements that are held at once."""


class OutputScan(Record, frozen=True):
    """What one pass over an output found. `skipped` names the variables that it passed over."""

    numbers: int
    faults: list[str]
    contents: DataContents
    skipped: list[str] = []


def scan_arrays(
    artifact: Artifact, output: DataFile, reference: DataFile | None, stack: ExitStack
) -> OutputScan:
    """Compare the chosen variables, or else every one that the reference has."""
    contents = output.open(stack)
    out = contents.variables
    ref = reference.open(stack).variables if reference else out
    chosen = [name.lstrip("/") for name in artifact.variables]
    numbers = 0
    faults = []
    skipped = [] if chosen else [name for name in out if name not in ref]
    for name in chosen or ref:
        label = f"`{name}`: " if name else ""
        if name not in out or name not in ref:
            role, names = ("reference", ref) if name in out else ("output", out)
            faults.append(f"`{name}` is missing from the {role}. {did_you_mean(name, names)}")
        elif not chosen and not _is_numeric(ref[name]):
            skipped.append(name)
        elif mismatch := _mismatch(out[name], ref[name]):
            faults.append(label + mismatch)
        else:
            counter = FaultCounter(artifact)
            for slab in slabs(out[name].shape):
                with output.reading():
                    actual = out[name].read(slab)
                    expected = None
                if reference:
                    with reference.reading():
                        expected = ref[name].read(slab)
                counter.add(actual, expected, partial(_index_label, slab))
            numbers += counter.numbers
            faults += [label + fault for fault in counter.faults]
    return OutputScan(numbers, faults, contents, skipped)


def slabs(shape: Shape) -> Iterator[Slab]:
    """Cover an array, in row-major order, with boxes of at most `BLOCK_SIZE` elements."""
    room = BLOCK_SIZE
    axes = list[list[slice]]()
    for size in reversed(shape):
        step = max(1, min(size, room))
        axes.insert(0, [slice(at, min(at + step, size)) for at in range(0, size, step)])
        room //= step
    return product(*axes)


def _index_label(slab: Slab, flat: int) -> str:
    offsets = np.unravel_index(flat, [part.stop - part.start for part in slab])
    return f"index {[part.start + int(at) for part, at in zip(slab, offsets, strict=True)]}"


def _is_numeric(variable: Variable) -> bool:
    return variable.dtype.kind in "biufc"


def _mismatch(out: Variable, ref: Variable) -> str | None:
    if out.shape != ref.shape:
        return f"shape mismatch: {out.shape} where the reference has {ref.shape}."
    odd = [each.dtype for each in (out, ref) if not _is_numeric(each)]
    return f"values of type {odd[0]} cannot be compared as numbers." if odd else None


def scan_table(artifact: Artifact, output: DataFile, reference: DataFile | None) -> OutputScan:
    """Compare two tables row by row: numbers within tolerance, and words exactly."""
    counter = FaultCounter(artifact)
    faults = []
    pending: list[tuple[Cell, Cell, int, int]] = []
    height = ref_height = width = ref_width = 0

    def flush() -> None:
        # Object arrays keep integers that float64 would round.
        block = np.array(pending, dtype=object).reshape(-1, 4)
        expected = block[:, 1] if reference else None
        counter.add(block[:, 0], expected, lambda at: _position(*block[at, 2:]))
        pending.clear()

    for out, ref in zip_longest(output.rows(), reference.rows() if reference else ()):
        ref = ref if reference else out
        if out:
            height, width = height + 1, max(width, len(out.cells))
        if ref:
            ref_height, ref_width = ref_height + 1, max(ref_width, len(ref.cells))
        if out and ref:
            pending += _number_pairs(out, ref, counter)
        if len(pending) >= BLOCK_SIZE:
            flush()
    flush()
    if (shape := (height, width)) != (ref_shape := (ref_height, ref_width)):
        faults.append(f"shape mismatch: {shape} where the reference has {ref_shape}.")
    dimensions: dict[str, Shape] = {"": shape, "rows": (height,), "columns": (width,)}
    return OutputScan(counter.numbers, faults + counter.faults, DataContents(dimensions=dimensions))


def _number_pairs(
    out: TableRow, ref: TableRow, counter: FaultCounter
) -> Iterator[tuple[Cell, Cell, int, int]]:
    """Yield the numbers of two rows with their line and column, and tally whatever else differs."""
    aligned = len(out.cells) == len(ref.cells)
    if not aligned:
        lengths = f"{format_count(len(out.cells), 'cell')} where the reference has {len(ref.cells)}"
        counter.record("rows of another length", f"line {out.line}: {lengths}")
    # A row that cannot be paired is still searched for NaN and asterisks.
    pairs = zip(out.cells, ref.cells if aligned else out.cells, strict=True)
    for column, (actual, expected) in enumerate(pairs, 1):
        if not isinstance(actual, str) and not isinstance(expected, str):
            yield actual, expected, out.line, column
        elif is_overflow(actual):
            counter.record("asterisks for a number too wide to print", _position(out.line, column))
        elif actual != expected:
            words = [one_line(str(cell), 40) for cell in (actual, expected)]
            both = f"`{words[0]}` where the reference has `{words[1]}`"
            counter.record("words that differ", f"{_position(out.line, column)}: {both}")


def _position(line: int, column: int) -> str:
    return f"line {line}, column {column}"


def dimension_faults(artifact: Artifact, contents: DataContents) -> Iterator[str]:
    """Yield each expected shape that differs. A name is that of a dimension or a variable.

    A bare list is the shape of a table or of a lone array.
    """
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
    """Yield each expected attribute that differs. `owner:name` is one of a variable or group."""
    for key, wanted in artifact.expected_attributes.items():
        is_global = key in contents.attributes.get("", {})
        owner, _, name = ("", "", key) if is_global else key.rpartition(":")
        attributes = contents.attributes.get(owner.lstrip("/"), {})
        if name not in attributes:
            yield f"the attribute `{key}` is missing. {did_you_mean(name, attributes)}"
            continue
        found = [_python_value(item) for item in np.ravel(attributes[name])]
        expected = wanted if isinstance(wanted, list) else [wanted]
        # YAML reads 1.8 as a number and 2024-01-31 as a date, where a file may hold text.
        if found != expected and list(map(str, found)) != list(map(str, expected)):
            shown = one_line(", ".join(map(str, found)), 100)
            yield f"the attribute `{key}` is `{shown}`, and `{wanted}` is expected."


def _python_value(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, np.floating):
        return float(str(item))  # so that a float32 0.1 is the 0.1 that was written
    return item.item() if isinstance(item, np.generic) else item
