"""The size that a classic NetCDF file must have. The library reads what is missing as zeros."""

import math
import os
from pathlib import Path
from typing import BinaryIO

_TYPE_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))


def missing_bytes(path: Path) -> int:
    """Return how much of its values a file has lost at its end. Another format has lost none."""
    with path.open("rb") as file:
        if (magic := file.read(4)) not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return 0
        return max(0, _Header(file, magic[3]).end_of_values() - file.seek(0, os.SEEK_END))


class _Header:
    """A reader of the header, in which the version decides how wide counts and offsets are."""

    def __init__(self, file: BinaryIO, version: int) -> None:
        self._file = file
        self._count_size = 8 if version == 5 else 4
        self._offset_size = 4 if version == 1 else 8

    def end_of_values(self) -> int:
        records = self._count()
        lengths = [self._dimension() for _ in self._list()]
        self._skip_attributes()
        ends = [0]
        in_records = []
        for _ in self._list():
            self._skip(self._count())
            shape = [lengths[self._count()] for _ in range(self._count())]
            self._skip_attributes()
            size = _TYPE_SIZES[self._number(4)] * math.prod(filter(None, shape))
            self._count()  # the size again, which overflows for a large variable
            end = self._number(self._offset_size) + size
            if 0 in shape:  # the unlimited dimension
                in_records.append((end, size))
            else:
                ends.append(end)
        if 0 < records < 256**self._count_size - 1:  # a stream does not count its records
            sizes = [size for _, size in in_records]
            stride = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
            ends += (end + (records - 1) * stride for end, _ in in_records)
        return max(ends)

    def _dimension(self) -> int:
        self._skip(self._count())
        return self._count()

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())
            self._skip(_TYPE_SIZES[self._number(4)] * self._count())

    def _list(self) -> range:
        self._number(4)  # what kind of list it is
        return range(self._count())

    def _count(self) -> int:
        return self._number(self._count_size)

    def _number(self, size: int) -> int:
        if len(data := self._file.read(size)) < size:
            raise ValueError("it is cut short within its header")
        return int.from_bytes(data)

    def _skip(self, size: int) -> None:
        self._file.seek(_padded(size), os.SEEK_CUR)


def _padded(size: int) -> int:
    return size + -size % 4
