"""Adding up, a block at a time, how the numbers of an output differ from their references."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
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


class Difference(Record, frozen=True):
    """A number that is not equal to its reference.

    `excess` is its error as a multiple of its nearest tolerance, and `measures` says so in words.
    """

    where: str
    actual: str
    expected: str
    absolute: float
    relative: float
    excess: float
    measures: str

    def __str__(self) -> str:
        values = f"{self.actual} where the reference has {self.expected}"
        return f"{self.where}: {values} ({self.measures})"


def worst_of(differences: Iterable[Difference | None]) -> Difference | None:
    """Return the first of the differences that go furthest towards or beyond their tolerance."""
    return max(filter(None, differences), key=lambda d: (d.excess, d.absolute), default=None)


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
    """Return the size of each difference, without rounding long numbers first."""
    out, ref = widen(actual), widen(expected)
    error: Array = np.abs(out - ref)
    if not (_is_inexact(actual) and _is_inexact(expected)) and not np.iscomplexobj(out + ref):
        large = np.minimum(np.abs(out), np.abs(ref)) >= _ALL_INTEGERS_FROM
        long = large | _are(Decimal, actual) | _are(Decimal, expected)
        long &= np.isfinite(error)
        pairs = zip(actual[long], expected[long], strict=True)
        error[long] = [float(abs(_exact(a) - _exact(b))) for a, b in pairs]
    return error


def _are(kind: type, values: Array) -> Array:
    """Return which of the cells of a text are of one type."""
    if values.dtype != object:
        return np.zeros(len(values), bool)
    return np.array([isinstance(each, kind) for each in values], bool)


def _exact(value: Any) -> Fraction:
    if isinstance(value, np.integer | np.bool_):
        return Fraction(int(value))
    return Fraction(*value.as_integer_ratio())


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
    distance = np.where(np.isfinite(out) & np.isfinite(ref), steps, np.inf)
    integers = _are(int, actual) & _are(int, expected)
    if integers.any():  # which a float64 may not tell apart
        exact = absolute_error(actual[integers], expected[integers])
        distance[integers] = np.maximum(distance[integers], exact)
    return distance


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
        self.worst: Difference | None = None
        self._artifact = artifact
        self._faults: dict[str, tuple[int, str]] = {}
        self._outside = 0

    def add(self, actual: Array, expected: Array | None, position: PositionLabel) -> None:
        """Take in blocks of one shape. With no reference, only NaN and Inf are looked for."""
        out, masked = _flatten(actual)
        ref, ref_masked = (out, masked) if expected is None else _flatten(expected)
        self._record_where("masked in the output only", masked & ~ref_masked, position)
        self._record_where("masked in the reference only", ref_masked & ~masked, position)
        present = ~(masked | ref_masked)
        if expected is not None:
            present |= _out_of_range(actual) & _out_of_range(expected)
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

    def add_exact(self, actual: Array, expected: Array, position: PositionLabel) -> None:
        """Take in blocks of values that have no tolerance, such as text and dates."""
        out, ref = np.ravel(actual), np.ravel(expected)
        if out.dtype == object:  # an item may be an array
            differs = np.array([not np.array_equal(a, b) for a, b in zip(out, ref, strict=True)])
        else:
            differs = (out != ref) & ((out == out) | (ref == ref))  # NaT is unequal to itself
        self._record_where("values that are not equal", np.asarray(differs, bool), position)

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
            found.append(f"out of tolerance: {share}, worst at {self.worst}.")
        return found

    def _record_where(self, fault: str, where: Array, position: PositionLabel) -> None:
        if where.any():
            self.record(fault, position(int(where.argmax())), int(where.sum()))

    def _compare(self, actual: Array, expected: Array, position: PositionLabel) -> None:
        tolerances = self._artifact.numerical_tolerances
        every = measure_errors(actual, expected, tolerances)
        errors = every[0].errors
        is_outside = ~np.any([each.errors <= each.limit for each in every], axis=0)
        self._outside += int(is_outside.sum())
        candidates = np.flatnonzero(is_outside if is_outside.any() else errors > 0)
        if not len(candidates):
            return
        # The worst is the most times over its nearest tolerance. A tie goes to the larger error.
        shares = [each.errors[candidates] / each.limit for each in every]
        excess = np.nan_to_num(np.min(shares, axis=0), posinf=np.inf)
        tied = candidates[excess == excess.max()]
        at = int(tied[errors[tied].argmax()])
        declared = every[1:] if tolerances.absolute is None and every[1:] else every
        signs = ["<=" if m.errors[at] <= m.limit else ">" for m in declared]
        found = Difference(
            position(at),
            str(actual[at]),
            str(expected[at]),
            float(errors[at]),
            float(errors[at] / np.abs(widen(expected[at : at + 1]))[0]),
            float(excess.max()),
            ", ".join(
                f"{m.name} {m.errors[at]:.6g} {sign} {m.limit:g}"
                for m, sign in zip(declared, signs, strict=True)
            ),
        )
        self.worst = worst_of([self.worst, found])


def _out_of_range(block: Array) -> Array:
    """Return which values are masked although they are not the fill value."""
    values, masked = _flatten(block)
    if not (masked.any() and block.ndim):
        return np.zeros_like(masked)
    return np.asarray(masked & np.isfinite(values) & (values != np.ma.asarray(block).fill_value))


def _flatten(block: Array) -> tuple[Array, Array]:
    """Return the values of a block, and which of them are masked."""
    return np.asarray(block).ravel(), np.ma.getmaskarray(block).ravel()


def _is_same(out: Array, ref: Array) -> Array:
    return np.asarray((out == ref) | (np.isnan(out) & np.isnan(ref)))
