"""Comparison of an output with its reference, in blocks, and with its declared metadata."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product, zip_longest
from typing import Any

import numpy as np
from msgspec.structs import replace

from quire.core.records import Record
from quire.core.text import did_you_mean, format_count, one_line
from quire.project.validation.cells import Cell, decimal_marks, is_overflow
from quire.project.validation.contract import Artifact
from quire.project.validation.files import DataContents, DataFile, Shape, Slab, Variable
from quire.project.validation.headers import header_faults, split_header
from quire.project.validation.tables import TableRow
from quire.project.validation.tolerances import Difference, FaultCounter, worst_of

BLOCK_SIZE = 2**16
"""The most elements that are held at once."""

_UNCERTAIN = "differing numbers whose comma or point has more than one meaning"
_UNCERTAIN_REMEDY = "Write decimal points and no thousands separators, and name every column"
_JOINED = "differing numbers that may be two fields run together"
_JOINED_REMEDY = "Print a space between fields, and exponents with an E, as ES16.8E3 does"


class OutputScan(Record, frozen=True):
    """What one pass over an output found. `skipped` names the variables that it passed over.

    `worst` is the largest difference between numbers, whether or not it is within tolerance.
    """

    numbers: int
    faults: list[str]
    contents: DataContents
    skipped: list[str] = []
    worst: Difference | None = None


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
    worst = None
    skipped = [] if chosen else [name for name in out if name not in ref]
    for name in chosen or ref:
        label = f"`{name}`: " if name else ""
        if name not in out or name not in ref:
            role, names = ("reference", ref) if name in out else ("output", out)
            faults.append(f"`{name}` is missing from the {role}. {did_you_mean(name, names)}")
        elif not chosen and ref[name].is_label:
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
                if _is_numeric(ref[name]):
                    counter.add(actual, expected, partial(_index_label, slab))
                elif expected is not None:
                    counter.add_exact(actual, expected, partial(_index_label, slab))
            numbers += counter.numbers
            if found := counter.worst:
                worst = worst_of([worst, replace(found, where=label + found.where)])
            faults += [label + fault for fault in counter.faults]
    return OutputScan(numbers, faults, contents, skipped, worst)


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
    if (_is_numeric(out) and _is_numeric(ref)) or out.dtype.kind == ref.dtype.kind:
        return None
    return f"values of type {out.dtype} cannot be compared with those of type {ref.dtype}."


def scan_table(artifact: Artifact, output: DataFile, reference: DataFile | None) -> OutputScan:
    """Compare two texts row by row: numbers within tolerance, and words exactly."""
    counter = FaultCounter(artifact)
    pending: list[tuple[Cell, Cell, TableRow, int]] = []
    height = ref_height = width = ref_width = 0

    def flush() -> None:
        # Object arrays keep the numbers that float64 would round.
        actual, expected = (np.array([each[at] for each in pending], object) for at in (0, 1))
        counter.add(actual, expected if reference else None, lambda at: _position(*pending[at][2:]))
        pending.clear()

    header, rows = split_header(output.rows())
    ref_header, ref_rows = split_header(reference.rows() if reference else iter(()))
    faults = list(header_faults(header, ref_header)) if reference else []
    for out, ref in zip_longest(rows, ref_rows):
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
    contents = DataContents(dimensions={"": shape, "rows": (height,), "columns": (width,)})
    return OutputScan(counter.numbers, faults + counter.faults, contents, worst=counter.worst)


def _number_pairs(
    out: TableRow, ref: TableRow, counter: FaultCounter
) -> Iterator[tuple[Cell, Cell, TableRow, int]]:
    """Yield the numbers of two rows with their row and column, and tally whatever else differs."""
    aligned = len(out.cells) == len(ref.cells)
    if not aligned:
        lengths = f"{format_count(len(out.cells), 'cell')} where the reference has {len(ref.cells)}"
        counter.record("rows of another length", f"line {out.line}: {lengths}")
    _record_doubts(out, ref, counter)
    # A row that cannot be paired is still searched for NaN and asterisks.
    pairs = zip(out.cells, ref.cells if aligned else out.cells, strict=True)
    for column, (actual, expected) in enumerate(pairs, 1):
        if not isinstance(actual, str) and not isinstance(expected, str):
            if actual != expected and (actual in out.joined or expected in ref.joined):
                example = f"{_position(out, column)}: {_both(actual, expected)}"
                counter.record(_JOINED, f"{example}. {_JOINED_REMEDY}")
            else:
                yield actual, expected, out, column
        elif is_overflow(actual):
            counter.record("asterisks for a number too wide to print", _position(out, column))
        elif actual != expected:
            example = f"{_position(out, column)}: {_both(actual, expected)}"
            if any(isinstance(cell, str) and decimal_marks(cell) for cell in (actual, expected)):
                counter.record(_UNCERTAIN, f"{example}. {_UNCERTAIN_REMEDY}")
            else:
                counter.record("words that differ", example)


def _record_doubts(out: TableRow, ref: TableRow, counter: FaultCounter) -> None:
    """Tally a difference in the text whose commas may be part of a number."""
    if out.doubtful and ref.doubtful:
        doubts = zip_longest(out.doubtful, ref.doubtful, fillvalue="")
        if pair := next((pair for pair in doubts if pair[0] != pair[1]), None):
            counter.record(_UNCERTAIN, f"line {out.line}: {_both(*pair)}. {_UNCERTAIN_REMEDY}")
    elif len(out.cells) != len(ref.cells) and (doubts_of_one := out.doubtful or ref.doubtful):
        text = one_line(doubts_of_one[0], 40)
        counter.record(_UNCERTAIN, f"line {out.line}: `{text}`. {_UNCERTAIN_REMEDY}")


def _both(actual: Cell, expected: Cell) -> str:
    return f"`{one_line(str(actual), 40)}` where the reference has `{one_line(str(expected), 40)}`"


def _position(row: TableRow, column: int) -> str:
    return row.place or f"line {row.line}, column {column}"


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
