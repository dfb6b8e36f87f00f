"""Readers of outputs and references: text, JSON, NumPy, HDF5 and NetCDF.

Whatever is wrong with a file raises `ToolError`.
"""

import codecs
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import MB, format_size, one_line
from quire.project.validation.json_rows import json_rows
from quire.project.validation.tables import TableRow, parse_rows
from quire.project.validation.tolerances import Array
from quire.workspace.data.classic_netcdf import missing_bytes

MAX_LINE = 4 * MB

Shape = tuple[int, ...]
Slab = tuple[slice, ...]


class Variable(Record, frozen=True):
    """An array that stays on disk until a part of it is read.

    A label is text that is not a field of a record, such as a title or the date of a run.
    """

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[Slab], Array]
    is_label: bool = False


class DataContents(Record, frozen=True):
    """What a file holds. The name "" is the file itself, or its one unnamed array."""

    variables: dict[str, Variable] = {}
    dimensions: dict[str, Shape] = {}
    attributes: dict[str, Mapping[str, Any]] = {}


class DataFile(Record, frozen=True):
    """A regular file that may be read. `role` is how messages name it.

    `suffix` stands in for that of the path, which tells CSV and JSON from other text.
    """

    path: Path
    format: str
    role: str
    suffix: str = ""

    def rows(self) -> Iterator[TableRow]:
        """Yield the rows of a text file. Bytes that are not Unicode stay distinct."""
        suffix = (self.suffix or self.path.suffix).lower()
        with self.reading():
            with self.path.open("rb") as start:
                is_wide = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            encoding = "utf-16" if is_wide else "utf-8-sig"
            with self.path.open(encoding=encoding, errors="backslashreplace") as file:
                if suffix in (".json", ".jsonl", ".ndjson"):
                    yield from json_rows(file.read())
                else:
                    lines = iter(partial(file.readline, MAX_LINE), "")
                    yield from parse_rows(map(_check_line, lines), suffix)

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
    if path.stat().st_size > array.offset + array.nbytes:
        raise ValueError("more data follows its first array. Save one array in each file")
    whole = Variable(array.shape, array.dtype, array.__getitem__, array.dtype.kind in "SU")
    return DataContents(dict(_fields("", whole)))


def _open_hdf5(path: Path, stack: ExitStack) -> DataContents:
    h5py = _import_library("h5py")
    file = stack.enter_context(h5py.File(path, "r"))
    contents = DataContents(attributes={"": file.attrs})
    for name, item in _hdf5_items(file).items():
        contents.attributes[name] = item.attrs
        if isinstance(item, h5py.Dataset):
            shape = (0,) if item.shape is None else item.shape
            is_label = bool(h5py.check_string_dtype(item.dtype) or h5py.check_ref_dtype(item.dtype))
            whole = Variable(shape, item.dtype, item.__getitem__, is_label)
            contents.variables.update(_fields(name, whole))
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
    if missing := missing_bytes(path):
        raise ValueError(f"it is cut short by {format_size(missing)}. Write it again")
    while groups:
        group = groups.pop()
        groups += group.groups.values()
        prefix = f"{group.path}/".lstrip("/")
        contents.attributes[prefix.rstrip("/")] = group.__dict__
        contents.dimensions.update({prefix + k: (len(d),) for k, d in group.dimensions.items()})
        for name, item in group.variables.items():
            ragged = isinstance(item.datatype, netcdf.VLType)
            dtype = np.dtype(object) if ragged else item.dtype
            is_label = np.dtype(item.dtype).kind in "SU"
            whole = Variable(item.shape, dtype, item.__getitem__, is_label)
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
