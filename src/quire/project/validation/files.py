"""Readers of outputs and references: text tables, NumPy, HDF5 and NetCDF.

Whatever is wrong with a file raises `ToolError`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import MB, format_size, one_line
from quire.project.validation.tolerances import Array

Cell = int | float | str

# Neither `Converged! 1.5` nor `step #3 1.5` may lose its numbers.
_COMMENT = re.compile(r"^\s*+(?:[#!%]|//).*|\s[#!](?!\d).*")
_FIELD_END = re.compile(r"[,;]")
# A full fixed-width field leaves only its sign between itself and the one before.
_GAP = re.compile(r"""[\s=:|()\[\]"']+|(?<=[\d.])(?=[-+]\d*\.)""")
_INTEGER = re.compile(r"[-+]?\d{1,300}")
_DECIMAL = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[edq][-+]?\d++)?)", re.IGNORECASE)
_BARE_EXPONENT = re.compile(r"([-+]?(?:\d++\.\d*+|\.\d++))([-+]\d{3})")
_HEXADECIMAL = re.compile(r"[-+]?0x[01](?:\.[\da-f]*)?p[-+]?\d{1,4}", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_OVERFLOW = re.compile(r"(?:[-+.\d][-+.\dED]*+)?\*\*[-+.\dED*]*+")
_NUMERIC_START = re.compile(r"[-+]?\.?\d")
_EXPONENT_LETTERS = str.maketrans("dDqQ", "eeee")


class TableRow(Record, frozen=True):
    """The cells of one line, and its number in the file."""

    line: int
    cells: list[Cell]


def parse_rows(lines: Iterable[str]) -> Iterator[TableRow]:
    """Yield the rows of a table as Fortran or C prints it, without header, comments and blanks."""
    every = (TableRow(number, parse_cells(line)) for number, line in enumerate(lines, 1))
    return dropwhile(_is_heading, (row for row in every if row.cells))


def parse_cells(line: str) -> list[Cell]:
    """Split a line into numbers and words. A gap between two commas is an empty word."""
    text = _COMMENT.sub("", line).strip().rstrip(",;")
    fields = _FIELD_END.split(text) if text else []
    return [
        _parse_cell(word) for field in fields for word in [*filter(None, _GAP.split(field))] or [""]
    ]


def is_overflow(cell: Cell) -> bool:
    """Tell whether a cell is the asterisks that Fortran prints for a number that is too wide."""
    return isinstance(cell, str) and _OVERFLOW.fullmatch(cell) is not None


def _parse_cell(word: str) -> Cell:
    if _INTEGER.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word):
        return float(word.translate(_EXPONENT_LETTERS))
    if parts := _BARE_EXPONENT.fullmatch(word):
        return float(f"{parts[1]}e{parts[2]}")
    if _HEXADECIMAL.fullmatch(word):
        return float.fromhex(word)
    return float(word) if _NOT_FINITE.fullmatch(word) else word


def _is_heading(row: TableRow) -> bool:
    """Numbers that ran together make a word, but not a heading."""
    return all(isinstance(cell, str) and not _NUMERIC_START.match(cell) for cell in row.cells)


MAX_LINE = 4 * MB

Shape = tuple[int, ...]
Slab = tuple[slice, ...]


class Variable(Record, frozen=True):
    """An array that stays on disk until a part of it is read."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[Slab], Array]


class DataContents(Record, frozen=True):
    """What a file holds. The name "" is the file itself, or its one unnamed array."""

    variables: dict[str, Variable] = {}
    dimensions: dict[str, Shape] = {}
    attributes: dict[str, Mapping[str, Any]] = {}


class DataFile(Record, frozen=True):
    """A regular file that may be read. `role` is how messages name it."""

    path: Path
    format: str
    role: str

    def rows(self) -> Iterator[TableRow]:
        """Yield the rows of a text table."""
        with self.reading(), self.path.open(encoding="utf-8-sig", errors="replace") as file:
            yield from parse_rows(map(_check_line, iter(partial(file.readline, MAX_LINE), "")))

    def open(self, stack: ExitStack) -> DataContents:
        """List a file of arrays, which stays open until the stack closes."""
        with self.reading():
            return {"npy": _open_npy, "hdf5": _open_hdf5, "netcdf": _open_netcdf}[self.format](
                self.path, stack
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blame this file for a failure inside the block."""
        try:
            yield
        except Exception as error:  # the readers raise a dozen types for a damaged file
            reason = one_line(str(error), 300).rstrip(".")
            raise ToolError(f"The {self.role} cannot be read as {self.format}: {reason}.") from None


def _check_line(line: str) -> str:
    if "\0" in line:
        raise ValueError("it is binary. Give the artifact's `format`")
    if len(line) == MAX_LINE:
        raise ValueError(f"a line is over {format_size(MAX_LINE)}. Write shorter lines, or .npy")
    return line


def _open_npy(path: Path, _: ExitStack) -> DataContents:
    array = np.lib.format.open_memmap(path, mode="r")  # which refuses pickled objects
    return DataContents(dict(_fields("", Variable(array.shape, array.dtype, array.__getitem__))))


def _open_hdf5(path: Path, stack: ExitStack) -> DataContents:
    h5py = _import_library("h5py")
    file = stack.enter_context(h5py.File(path, "r"))
    contents = DataContents(attributes={"": file.attrs})
    for name, item in _hdf5_items(file).items():
        contents.attributes[name] = item.attrs
        if isinstance(item, h5py.Dataset):
            shape = (0,) if item.shape is None else item.shape
            contents.variables.update(_fields(name, Variable(shape, item.dtype, item.__getitem__)))
    return contents


def _hdf5_items(file: Any) -> dict[str, Any]:
    """Return everything in a file by name, once it is known that nothing leads out of it."""
    h5py = _import_library("h5py")
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    outside = [name for name, link in links.items() if isinstance(link, h5py.ExternalLink)]
    items = {} if outside else {name: file[name] for name in links if file.get(name) is not None}
    datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
    outside += [name for name, item in datasets.items() if item.is_virtual or item.external]
    if outside:
        raise ValueError(
            f"`{outside[0]}` is kept in another file, and such links are not followed. "
            "Declare that file, or write one that holds its own data"
        )
    return items


def _open_netcdf(path: Path, stack: ExitStack) -> DataContents:
    netcdf = _import_library("netCDF4")
    h5py = _import_library("h5py")
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            _hdf5_items(file)  # the NetCDF library would follow external links
    contents = DataContents()
    groups = [stack.enter_context(netcdf.Dataset(path))]
    while groups:
        group = groups.pop()
        groups += group.groups.values()
        prefix = f"{group.path}/".lstrip("/")
        contents.attributes[prefix.rstrip("/")] = group.__dict__
        contents.dimensions.update({prefix + k: (len(d),) for k, d in group.dimensions.items()})
        for name, item in group.variables.items():
            ragged = isinstance(item.datatype, netcdf.VLType)
            whole = Variable(
                item.shape, np.dtype(object) if ragged else item.dtype, item.__getitem__
            )
            contents.variables.update(_fields(prefix + name, whole))
            contents.attributes[prefix + name] = item.__dict__
    return contents


def _fields(name: str, whole: Variable) -> Iterator[tuple[str, Variable]]:
    """Yield an array as it is, or an array of records as a variable for each field."""
    rank = len(whole.shape)

    def read(field: str | None, slab: Slab) -> Array:
        block: Any = np.asanyarray(whole.read(slab[:rank]))
        part: Array = (block if field is None else block[field])[..., *slab[rank:]]
        return part

    if whole.dtype.names:
        for field in whole.dtype.names:
            part = Variable(whole.shape, whole.dtype[field], partial(read, field))
            yield from _fields(f"{name}.{field}".lstrip("."), part)
    elif whole.dtype.shape:
        shape = whole.shape + whole.dtype.shape
        yield from _fields(name, Variable(shape, whole.dtype.base, partial(read, None)))
    else:
        yield name, whole


def _import_library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(f"{name} is not installed. Install Quire's `science` extra") from None
