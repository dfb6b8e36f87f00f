"""Adding up, a block at a time, how the numbers of an output differ from their references."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quire.core.records import Record
from quire.project.validation.contract import Artifact, Tolerances

Array = NDArray[Any]

# From here up every float64 is an integer, and soon not every integer is a float64.
_ALL_INTEGERS_FROM = 2.0**52


class ErrorMeasure(Record, frozen=True):
    """One kind of error for each element, and the most that is allowed."""

    name: str
    errors: Array
    limit: float


def widen(values: Array) -> Array:
    """Return floats, real or complex, that are at least as precise as float64."""
    return values.astype(np.result_type(values, np.float64) if _is_inexact(values) else np.float64)


def measure_errors(actual: Array, expected: Array, tolerances: Tolerances) -> list[ErrorMeasure]:
    """Measure two flat arrays in each way that has a tolerance. The absolute error is first."""
    error = absolute_error(actual, expected)
    found = [ErrorMeasure("absolute error", error, tolerances.absolute or 0)]
    if tolerances.relative is not None:
        relative = error / np.abs(widen(expected))
        # A quotient that underflows to zero must not meet a tolerance of zero.
        relative = np.where(error > 0, np.maximum(relative, np.nextafter(0, 1)), 0)
        found.append(ErrorMeasure("relative error", relative, tolerances.relative))
    if tolerances.ulp is not None:
        found.append(ErrorMeasure("ULP distance", ulp_distance(actual, expected), tolerances.ulp))
    return found


def absolute_error(actual: Array, expected: Array) -> Array:
    """Return the size of each difference, without rounding large integers first."""
    out, ref = widen(actual), widen(expected)
    error: Array = np.abs(out - ref)
    if not (_is_inexact(actual) and _is_inexact(expected)) and not np.iscomplexobj(out + ref):
        large = np.minimum(np.abs(out), np.abs(ref)) >= _ALL_INTEGERS_FROM
        pairs = zip(actual[large], expected[large], strict=True)
        error[large] = [abs(int(a) - int(b)) for a, b in pairs]
    return error


def ulp_distance(actual: Array, expected: Array) -> Array:
    """Count the steps between two values in the less precise of their types, float64 at most.

    A step between integers is 1. A complex value is as far as the further of its parts.
    """
    if np.iscomplexobj(actual) or np.iscomplexobj(expected):
        real = ulp_distance(actual.real, expected.real)
        return np.asarray(np.maximum(real, ulp_distance(actual.imag, expected.imag)))
    if actual.dtype.kind in "biu" and expected.dtype.kind in "biu":
        return absolute_error(actual, expected)
    size = min(8, *(each.itemsize if _is_inexact(each) else 8 for each in (actual, expected)))
    out, ref = actual.astype(f"f{size}"), expected.astype(f"f{size}")
    low, high = _rank(np.minimum(out, ref)), _rank(np.maximum(out, ref))
    steps = high.view(np.uint64) - low.view(np.uint64)  # the span can pass the range of int64
    return np.where(np.isfinite(out) & np.isfinite(ref), steps, np.inf)


def _rank(values: Array) -> Array:
    """Number the floats of one type in order, with both zeros at 0."""
    magnitude = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -magnitude, magnitude)


def _is_inexact(values: Array) -> bool:
    return values.dtype.kind in "fc"


PositionLabel = Callable[[int], str]
"""A function that describes the position of an element of a block, given its flat index."""


class FaultCounter:
    """The faults of one variable or table. It keeps counts and examples, never the data."""

    def __init__(self, artifact: Artifact) -> None:
        self.numbers = 0
        self._artifact = artifact
        self._faults: dict[str, tuple[int, str]] = {}
        self._outside = 0
        self._worst = ((0.0, 0.0), "")

    def add(self, actual: Array, expected: Array | None, position: PositionLabel) -> None:
        """Take in blocks of one shape. With no reference, only NaN and Inf are looked for."""
        out, masked = _flatten(actual)
        ref, ref_masked = (out, masked) if expected is None else _flatten(expected)
        self._record_where("masked in the output only", masked & ~ref_masked, position)
        self._record_where("masked in the reference only", ref_masked & ~masked, position)
        present = ~(masked | ref_masked)
        with np.errstate(all="ignore"):
            wide, ref_wide = widen(out), widen(ref)
            same = _is_same(wide.real, ref_wide.real) & _is_same(wide.imag, ref_wide.imag)
            suspect = present & ~same if self._artifact.allow_nan else present
            finite, ref_finite = np.isfinite(wide), np.isfinite(ref_wide)
            self._record_where("NaN in the output", suspect & np.isnan(wide), position)
            self._record_where("Inf in the output", suspect & ~finite & ~np.isnan(wide), position)
            self._record_where(
                "NaN or Inf in the reference only", suspect & finite & ~ref_finite, position
            )
            usable = np.flatnonzero(present & finite & ref_finite)
            self.numbers += len(usable)
            if expected is not None:
                self._compare(out[usable], ref[usable], lambda at: position(usable[at]))

    def record(self, fault: str, example: str, count: int = 1) -> None:
        """Count a kind of fault, and keep its first example."""
        before, first = self._faults.get(fault, (0, example))
        self._faults[fault] = (before + count, first)

    @property
    def faults(self) -> list[str]:
        """A sentence for each kind of fault that was seen."""
        found = [f"{kind}: {n}, first at {at}." for kind, (n, at) in self._faults.items()]
        if self._outside:
            share = f"{self._outside} of {self.numbers}"
            found.append(f"out of tolerance: {share}, worst at {self._worst[1]}.")
        return found

    def _record_where(self, fault: str, where: Array, position: PositionLabel) -> None:
        if where.any():
            self.record(fault, position(int(where.argmax())), int(where.sum()))

    def _compare(self, actual: Array, expected: Array, position: PositionLabel) -> None:
        tolerances = self._artifact.numerical_tolerances
        every = measure_errors(actual, expected, tolerances)
        outside = np.flatnonzero(np.all([each.errors > each.limit for each in every], axis=0))
        if not len(outside):
            return
        self._outside += len(outside)
        # The worst is the most times over its nearest tolerance. A tie goes to the larger error.
        excess = np.min([each.errors[outside] / each.limit for each in every], axis=0)
        tied = outside[excess == excess.max()]
        at = int(tied[every[0].errors[tied].argmax()])
        rank = (float(excess.max()), float(every[0].errors[at]))
        if rank > self._worst[0]:
            declared = every[1:] if tolerances.absolute is None and every[1:] else every
            errors = ", ".join(f"{m.name} {m.errors[at]:.6g} > {m.limit:g}" for m in declared)
            values = f"{actual[at]} where the reference has {expected[at]}"
            self._worst = (rank, f"{position(at)}: {values} ({errors})")


def _flatten(block: Array) -> tuple[Array, Array]:
    """Return the values of a block, and which of them are masked."""
    return np.asarray(block).ravel(), np.ma.getmaskarray(block).ravel()


def _is_same(out: Array, ref: Array) -> Array:
    return np.asarray((out == ref) | (np.isnan(out) & np.isnan(ref)))
