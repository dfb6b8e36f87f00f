"""The range, mean and gaps of an array of any size, from all of it or from a sample."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from quire.core.records import Record
from quire.core.text import MB, one_line

BLOCK_BYTES = 4 * MB
MOST_BYTES = 256 * MB

_MOST_CHUNKS = 4_096  # in a block, as HDF5 spends time and memory on each
_MOST_LISTED = 12
_INVALID = "outside the valid range"


class StoredArray(Record, frozen=True):
    """An array on disk. `fill` is its value where nothing was written.

    One that is `in_order` is too slow to read anywhere but from its start on.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], Any]
    chunks: Sequence[int] | None = None
    fill: Any = None
    in_order: bool = False


def summarise(array: StoredArray, attributes: Mapping[str, Any], deadline: float) -> Iterator[str]:
    """Yield a line on the values, or one for each field of records. One block is always read."""
    size = math.prod(array.shape)
    tallies: dict[str, _Tally] = {}
    seen = 0
    for slab in _blocks(array):
        block = np.asarray(array.read(slab))
        for name, values in _fields("", block):
            tallies.setdefault(name, _Tally(attributes, array.fill)).add(values)
        seen += math.prod(part.stop - part.start for part in slab)
        if time.monotonic() > deadline:
            break
    where = "the first" if array.in_order else "a sample of"
    sample = f" (from {where} {seen:,} of {size:,} values)" if seen < size else ""
    for name, tally in tallies.items():
        yield f"{name}{': ' * bool(name)}{tally}{sample}"


def _blocks(array: StoredArray) -> Iterator[tuple[slice, ...]]:
    """Yield blocks of whole chunks: the first, the last, and others in a fixed random order."""
    shape = array.shape
    if 0 in shape:
        return
    block = list(map(min, array.chunks or [1] * len(shape), shape))
    itemsize = 1_024 if array.dtype.hasobject else max(1, array.dtype.itemsize)
    room = BLOCK_BYTES // (itemsize * math.prod(block))
    room = min(room, _MOST_CHUNKS) if array.chunks else room
    for axis in reversed(range(len(shape))):
        times = max(1, min(room, -(-shape[axis] // block[axis])))
        block[axis] = min(shape[axis], block[axis] * times)
        room //= times
    grid = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    count = math.prod(grid)
    is_small = math.prod(shape) * itemsize <= MOST_BYTES
    most = count if is_small else min(count, max(2, MOST_BYTES // (itemsize * math.prod(block))))
    order: Sequence[int] = range(most)
    if not array.in_order and count > 2:
        order = [0, count - 1, *Random(0).sample(range(1, min(count - 1, 2**62)), most - 2)]
    for number in order:
        slab: list[slice] = []
        for length, step, across in zip(shape[::-1], block[::-1], grid[::-1], strict=True):
            number, at = divmod(number, across)
            slab.insert(0, slice(at * step, min(length, (at + 1) * step)))
        yield tuple(slab)


def _fields(name: str, block: Any) -> Iterator[tuple[str, Any]]:
    for field in block.dtype.names or ():
        yield from _fields(f"{name}.{field}".lstrip("."), block[field])
    if not block.dtype.names:
        yield name, block.ravel()


def format_value(value: Any) -> str:
    """Format a value or a short list of them on one line."""
    if isinstance(value, np.ndarray | list):
        items = value.ravel() if isinstance(value, np.ndarray) else value
        shown = ", ".join(map(format_value, items[:_MOST_LISTED]))
        return shown if len(items) == 1 else f"[{shown}{', …' * (len(items) > _MOST_LISTED)}]"
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return one_line(text.replace("\0", ""), 300)


class _Tally:
    """Running statistics. Fill values, valid ranges and packing follow the CF conventions."""

    def __init__(self, attributes: Mapping[str, Any], fill: Any) -> None:
        def numbers(value: Any) -> list[Any]:
            return list(np.ravel(value)) if np.asarray(value).dtype.kind in "iuf" else []

        self._fills = numbers(attributes.get("_FillValue", fill))
        self._fills += numbers(attributes.get("missing_value"))
        self._scale = numbers(attributes.get("scale_factor"))[:1]
        self._offset = numbers(attributes.get("add_offset"))[:1]
        limits = numbers(attributes.get("valid_range"))
        self._least = limits[:1] or numbers(attributes.get("valid_min"))[:1]
        self._most = limits[1:2] or numbers(attributes.get("valid_max"))[:1]
        self._is_unsigned = format_value(attributes.get("_Unsigned")).lower() == "true"
        self._first: list[Any] = []
        self._ends: list[Any] = []
        self._counts = Counter[str]()
        self._sum = 0.0
        self._kind = ""

    def add(self, values: Any) -> None:
        self._kind = kind = values.dtype.kind
        self._first += list(values[: _MOST_LISTED + 1 - len(self._first)])
        if kind not in "biufcmM":
            return
        for fill in self._fills if kind in "iuf" else ():
            values = self._without(
                values, values == (values.dtype.type(fill) if kind == "f" else fill), "missing"
            )
        stored = values.dtype
        if kind == "i" and self._is_unsigned:
            values = values.astype(f"u{values.itemsize}")
        for limits, is_beyond in ((self._least, np.less), (self._most, np.greater)):
            for limit in limits if kind in "iuf" else ():
                # A limit of the values' own type, or for floats of any, is read as they are.
                is_alike = kind == "f" or limit.dtype.str[1:] == stored.str[1:]
                beyond = is_beyond(values, limit.astype(values.dtype) if is_alike else limit)
                values = self._without(values, beyond, _INVALID)
        if self._scale or self._offset:
            values = values * np.float64(*self._scale or [1]) + np.float64(*self._offset or [0])
        if values.dtype.kind in "fcmM":
            values = self._without(values, np.isnan(values), "NaN")
            values = self._without(values, np.isinf(values), "infinite")
        if values.size:
            values = np.abs(values) if kind == "c" else values
            self._ends += [values.min(), values.max()]
            self._counts["valid"] += values.size
            self._sum += 0 if kind in "mM" else values.sum(dtype=np.float64)

    def _without(self, values: Any, mask: Any, label: str) -> Any:
        self._counts[label] += (count := int(np.count_nonzero(mask)))
        return values[~mask] if count else values

    def __str__(self) -> str:
        is_packed = bool(self._scale or self._offset)
        listed = format_value(self._first)
        if not self._counts:
            return listed
        parts = []
        if self._ends:
            label = "magnitude " if self._kind == "c" else "unpacked " * is_packed
            low, high = (
                f"{x:.7g}" if is_packed else str(x) for x in (min(self._ends), max(self._ends))
            )
            parts.append(f"{label}min {low}, max {high}")
        if self._ends and self._kind not in "mM" and math.isfinite(self._sum):
            parts.append(f"mean {self._sum / self._counts['valid']:.6g}")
        parts += [f"{self._counts['NaN']} NaN"] * (self._kind in "fcmM")
        labels = ("infinite", "missing", _INVALID)
        parts += [f"{n} {label}" for label in labels if (n := self._counts[label])]
        if len(self._first) <= _MOST_LISTED and not (is_packed or self._is_unsigned):
            is_plain = len(self._first) == self._counts["valid"] == 1
            return f"value {listed}" if is_plain else f"{', '.join(parts)}; values {listed}"
        return ", ".join(parts)
