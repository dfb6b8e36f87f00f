"""Walking an output beside its reference, in blocks of bounded size."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product, zip_longest

import numpy as np

from quire.core.records import Record
from quire.core.text import counted, did_you_mean, one_line
from quire.project.validation.contract import Artifact
from quire.project.validation.files import DataContents, DataFile, Shape, Slab, Variable
from quire.project.validation.tables import Cell, TableRow, is_overflow
from quire.project.validation.tally import FaultCounter

BLOCK = 2**16
"""The most elements that are held at once."""


class OutputScan(Record, frozen=True):
    """What one pass over an output found. `skipped` names the variables that it passed over."""

    numbers: int
    faults: list[str]
    contents: DataContents
    skipped: list[str] = []


def survey_arrays(
    artifact: Artifact, output: DataFile, reference: DataFile | None, stack: ExitStack
) -> OutputScan:
    """Compare the chosen variables, or else every one that the reference has."""
    contents = output.open(stack)
    ours = contents.variables
    theirs = reference.open(stack).variables if reference else ours
    chosen = [name.lstrip("/") for name in artifact.variables]
    numbers, faults = 0, []
    skipped = [] if chosen else [name for name in ours if name not in theirs]
    for name in chosen or theirs:
        label = f"`{name}`: " if name else ""
        if name not in ours or name not in theirs:
            role, names = ("reference", theirs) if name in ours else ("output", ours)
            faults.append(f"`{name}` is missing from the {role}. {did_you_mean(name, names)}")
        elif not chosen and not _is_numeric(theirs[name]):
            skipped.append(name)
        elif mismatch := _mismatch(ours[name], theirs[name]):
            faults.append(label + mismatch)
        else:
            tally = FaultCounter(artifact)
            for slab in slabs(ours[name].shape):
                with output.reading():
                    actual, expected = ours[name].read(slab), None
                if reference:
                    with reference.reading():
                        expected = theirs[name].read(slab)
                tally.add(actual, expected, partial(_index, slab))
            numbers += tally.numbers
            faults += [label + fault for fault in tally.faults]
    return OutputScan(numbers, faults, contents, skipped)


def slabs(shape: Shape) -> Iterator[Slab]:
    """Cover an array, in row-major order, with boxes of at most `BLOCK` elements."""
    room, axes = BLOCK, list[list[slice]]()
    for size in reversed(shape):
        step = max(1, min(size, room))
        axes.insert(0, [slice(at, min(at + step, size)) for at in range(0, size, step)])
        room //= step
    return product(*axes)


def _index(slab: Slab, flat: int) -> str:
    offsets = np.unravel_index(flat, [part.stop - part.start for part in slab])
    return f"index {[part.start + int(at) for part, at in zip(slab, offsets, strict=True)]}"


def _is_numeric(variable: Variable) -> bool:
    return variable.dtype.kind in "biufc"


def _mismatch(ours: Variable, theirs: Variable) -> str | None:
    if ours.shape != theirs.shape:
        return f"shape mismatch: {ours.shape} where the reference has {theirs.shape}."
    odd = [each.dtype for each in (ours, theirs) if not _is_numeric(each)]
    return f"values of type {odd[0]} cannot be compared as numbers." if odd else None


def survey_table(artifact: Artifact, output: DataFile, reference: DataFile | None) -> OutputScan:
    """Compare two tables row by row: numbers within tolerance, and words exactly."""
    tally, faults = FaultCounter(artifact), []
    held: list[tuple[Cell, Cell, int, int]] = []
    height = height_there = width = width_there = 0

    def add_held() -> None:
        # Object arrays keep integers that float64 would round.
        block = np.array(held, dtype=object).reshape(-1, 4)
        expected = block[:, 1] if reference else None
        tally.add(block[:, 0], expected, lambda at: _position(*block[at, 2:]))
        held.clear()

    for ours, theirs in zip_longest(output.rows(), reference.rows() if reference else ()):
        theirs = theirs if reference else ours
        if ours:
            height, width = height + 1, max(width, len(ours.cells))
        if theirs:
            height_there, width_there = height_there + 1, max(width_there, len(theirs.cells))
        if ours and theirs:
            held += _number_pairs(ours, theirs, tally)
        if len(held) >= BLOCK:
            add_held()
    add_held()
    if (shape := (height, width)) != (shape_there := (height_there, width_there)):
        faults.append(f"shape mismatch: {shape} where the reference has {shape_there}.")
    dimensions: dict[str, Shape] = {"": shape, "rows": (height,), "columns": (width,)}
    return OutputScan(tally.numbers, faults + tally.faults, DataContents(dimensions=dimensions))


def _number_pairs(
    ours: TableRow, theirs: TableRow, tally: FaultCounter
) -> Iterator[tuple[Cell, Cell, int, int]]:
    """Yield the numbers of two rows with their line and column, and tally whatever else differs."""
    aligned = len(ours.cells) == len(theirs.cells)
    if not aligned:
        lengths = f"{counted(len(ours.cells), 'cell')} where the reference has {len(theirs.cells)}"
        tally.note("rows of another length", f"line {ours.line}: {lengths}")
    # A row that cannot be paired is still searched for NaN and asterisks.
    pairs = zip(ours.cells, theirs.cells if aligned else ours.cells, strict=True)
    for column, (actual, expected) in enumerate(pairs, 1):
        if not isinstance(actual, str) and not isinstance(expected, str):
            yield actual, expected, ours.line, column
        elif is_overflow(actual):
            tally.note("asterisks for a number too wide to print", _position(ours.line, column))
        elif actual != expected:
            words = [one_line(str(cell), 40) for cell in (actual, expected)]
            both = f"`{words[0]}` where the reference has `{words[1]}`"
            tally.note("words that differ", f"{_position(ours.line, column)}: {both}")


def _position(line: int, column: int) -> str:
    return f"line {line}, column {column}"
