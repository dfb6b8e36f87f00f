"""How far finite numbers are from their references, element by element."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quire.core.records import Record
from quire.project.validation.contract import Tolerances

Array = NDArray[Any]

_WHOLE = 2.0**52  # from here up every float64 is an integer, and soon not every integer a float64


class ErrorMeasure(Record, frozen=True):
    """One kind of error for each element, and the most that is allowed."""

    name: str
    errors: Array
    limit: float


def widened(values: Array) -> Array:
    """Return floats, real or complex, that are at least as precise as float64."""
    return values.astype(np.result_type(values, np.float64) if _inexact(values) else np.float64)


def measures(actual: Array, expected: Array, tolerances: Tolerances) -> list[ErrorMeasure]:
    """Measure two flat arrays in each way that has a tolerance. The absolute error is first."""
    error = absolute_error(actual, expected)
    found = [ErrorMeasure("absolute error", error, tolerances.absolute or 0)]
    if tolerances.relative is not None:
        relative = error / np.abs(widened(expected))
        # A quotient that underflows to zero must not meet a tolerance of zero.
        relative = np.where(error > 0, np.maximum(relative, np.nextafter(0, 1)), 0)
        found.append(ErrorMeasure("relative error", relative, tolerances.relative))
    if tolerances.ulp is not None:
        found.append(ErrorMeasure("ULP distance", ulp_distance(actual, expected), tolerances.ulp))
    return found


def absolute_error(actual: Array, expected: Array) -> Array:
    """Return the size of each difference, without rounding large integers first."""
    ours, theirs = widened(actual), widened(expected)
    error: Array = np.abs(ours - theirs)
    if not (_inexact(actual) and _inexact(expected)) and not np.iscomplexobj(ours + theirs):
        large = np.minimum(np.abs(ours), np.abs(theirs)) >= _WHOLE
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
    size = min(8, *(each.itemsize if _inexact(each) else 8 for each in (actual, expected)))
    ours, theirs = actual.astype(f"f{size}"), expected.astype(f"f{size}")
    low, high = _rank(np.minimum(ours, theirs)), _rank(np.maximum(ours, theirs))
    steps = high.view(np.uint64) - low.view(np.uint64)  # the span can pass the range of int64
    return np.where(np.isfinite(ours) & np.isfinite(theirs), steps, np.inf)


def _rank(values: Array) -> Array:
    """Number the floats of one type in order, with both zeros at 0."""
    magnitude = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -magnitude, magnitude)


def _inexact(values: Array) -> bool:
    return values.dtype.kind in "fc"
