"""Describing NumPy, HDF5 and NetCDF files. Nothing is unpickled, and no other file is opened."""

import math
import struct
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import format_list, one_line
from quire.workspace.data.classic_netcdf import missing_bytes
from quire.workspace.data.statistics import MOST_BYTES, StoredArray, format_value, summarise

_SECONDS_FOR_ONE = 3
_SECONDS_FOR_ALL = 12
_BOOKKEEPING = frozenset({
    "DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties",
    "_nc3_strict",
})  # fmt: skip


class _Member(Record, frozen=True):
    """A variable, a group or a link. The name "" is the file itself."""

    name: str
    about: str
    attributes: Mapping[str, Any] = {}
    array: StoredArray | None = None


def describe_arrays(path: Path, kind: str, variable: str | None) -> Iterator[str]:
    """Yield lines on each entry of a file, or on those that fit the glob `variable`."""
    readers = {"NumPy": _npy_file, "NumPy archive": _npz, "HDF5": _hdf5, "NetCDF": _classic_netcdf}
    deadline = time.monotonic() + _SECONDS_FOR_ALL
    wanted = (variable or "*").strip("/")
    passed: list[str] = []
    is_found = False
    for entry in readers[kind](path):
        if entry.name != wanted and not fnmatchcase(f"{entry.name}/", f"{wanted}/*"):
            passed += filter(None, [entry.name])
            continue
        is_found = True
        yield f"{entry.name}: {entry.about}" if entry.name else entry.about
        lines = _values(entry, deadline)
        lines += (f"{key} = {format_value(value)}" for key, value in entry.attributes.items())
        yield from (f"  {line}" for line in lines)
    if variable and not is_found:
        raise ToolError(
            f"No variable is named `{variable}`. It has: {format_list(passed, 20) or 'one array'}."
        )


def _values(entry: _Member, deadline: float) -> list[str]:
    if entry.array is None:
        return []
    if (now := time.monotonic()) > deadline:
        return ["no statistics, as time ran out. Ask for this `variable` alone."]
    try:
        return list(summarise(entry.array, entry.attributes, now + _SECONDS_FOR_ONE))
    except Exception as error:  # such as a damaged chunk, or a filter that is not installed
        return [f"its values cannot be read: {_reason(error)}"]


def _reason(error: Exception) -> str:
    return one_line(str(error), 200) or type(error).__name__


def _layout(dtype: np.dtype[Any], shape: Sequence[int], dimensions: Sequence[str] = ()) -> str:
    names = dimensions if len(dimensions) == len(shape) else [""] * len(shape)
    sizes = ", ".join(f"{name}={n}".lstrip("=") for name, n in zip(names, shape, strict=True))
    kind = dtype.name if dtype.kind in "biufc" else str(dtype)
    return f"{kind} ({sizes})" if shape else f"{kind} scalar"


def _npy_file(path: Path) -> Iterator[_Member]:
    with path.open("rb") as file:
        yield _npy("", file, path.stat().st_size)


def _npy(name: str, file: IO[bytes], size: int) -> _Member:
    """Read the header of an array that takes the next `size` bytes of a file."""
    end = file.tell() + size
    is_first = np.lib.format.read_magic(file) == (1, 0)
    header = (
        np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    )
    shape, is_fortran, dtype = header(file)
    about = _layout(dtype, shape) + ", in Fortran order" * is_fortran
    if dtype.hasobject:
        return _Member(name, f"{about}, pickled, and so not loaded")
    start = file.tell()
    count = math.prod(shape)
    if (spare := end - start - count * dtype.itemsize) < 0:
        return _Member(name, f"{about}, cut short: {-spare:,} bytes are missing")

    def read(slab: tuple[slice, ...]) -> Any:
        file.seek(start + slab[0].start * dtype.itemsize)
        return np.frombuffer(file.read((slab[0].stop - slab[0].start) * dtype.itemsize), dtype)

    about += f", and then {spare:,} bytes more, which are not read" * bool(spare)
    array = StoredArray((count,), dtype, read, in_order=isinstance(file, zipfile.ZipExtFile))
    return _Member(name, about, array=array)


def _npz(path: Path) -> Iterator[_Member]:
    with path.open("rb") as file, zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            try:
                if member.compress_type == zipfile.ZIP_STORED and member.file_size > MOST_BYTES:
                    file.seek(member.header_offset + 26)  # zipfile seeks by reading all between
                    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                    yield _npy(name, file, member.file_size)
                else:
                    with archive.open(member) as inner:
                        yield _npy(name, inner, member.file_size)
            except Exception as error:
                yield _Member(name, f"cannot be read as an array: {_reason(error)}")


def _classic_netcdf(path: Path) -> Iterator[_Member]:
    netcdf = import_module("netCDF4")
    with netcdf.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        is_short = bool(missing_bytes(path))
        sizes = ", ".join(f"{name}={len(each)}" for name, each in file.dimensions.items())
        about = f"{file.data_model} ({sizes})" + ", cut short: values are missing" * is_short
        yield _Member("", about, file.__dict__)
        for name, item in file.variables.items():
            fill = netcdf.default_fillvals[item.dtype.str[1:]] if item.dtype.itemsize > 1 else None
            array = StoredArray(item.shape, item.dtype, item.__getitem__, fill=fill)
            about = _layout(item.dtype, item.shape, item.dimensions)
            yield _Member(name, about, item.__dict__, None if is_short else array)


def _hdf5(path: Path) -> Iterator[_Member]:
    """Read NetCDF-4 too, since the NetCDF library would follow links to other files."""
    h5py = import_module("h5py")
    with h5py.File(path, "r", locking=False) as file:  # a running job may hold the lock
        is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower() in (".nc", ".nc4")
        yield _Member("", "NetCDF-4" if is_netcdf else "HDF5", _attributes(file))
        seen = {file["/"].id}
        groups = [("", file, iter(file))]
        while groups:
            prefix, group, keys = groups[-1]
            if (key := next(keys, None)) is None:
                groups.pop()
                continue
            name = f"{prefix}{key}"
            try:
                link = group.get(key, getlink=True)
                if isinstance(link, h5py.ExternalLink):
                    yield _Member(name, f"a link to {link.path} in {link.filename}, not followed")
                elif isinstance(link, h5py.SoftLink):  # which may lead through an external one
                    yield _Member(name, f"a link to {link.path}")
                elif isinstance(item := group[key], h5py.Dataset):
                    yield _dataset(name, item, is_netcdf)
                elif isinstance(item, h5py.Group) and item.id in seen:
                    yield _Member(name, "another name for a group above")
                elif isinstance(item, h5py.Group):
                    seen.add(item.id)
                    groups.append((f"{name}/", item, iter(item)))
                    yield _Member(name, "group", _attributes(item))
            except Exception as error:
                yield _Member(name, f"cannot be read: {_reason(error)}")


def _dataset(name: str, item: Any, is_netcdf: bool) -> _Member:
    attributes = _attributes(item)
    plan = item.id.get_create_plist()
    if item.is_virtual:  # even asking for its shape may open its sources
        files = sorted({plan.get_virtual_filename(n) for n in range(plan.get_virtual_count())})
        about = _layout(item.dtype, plan.get_virtual_vspace(0).shape) if files else item.dtype
        return _Member(
            name, f"{about}, virtual, from {format_list(files, 5)}, not read", attributes
        )
    shape = (0,) if item.shape is None else item.shape
    dimensions = []
    with suppress(Exception):  # most datasets name none
        scales = item.attrs["DIMENSION_LIST"]
        dimensions = [item.file[each[0]].name.rpartition("/")[2] for each in scales]
    about = _layout(item.dtype, shape, dimensions)
    if item.external:
        files = [each[0] for each in item.external]
        return _Member(name, f"{about}, kept in {format_list(files, 5)}, not read", attributes)
    if format_value(attributes.get("CLASS")) == "DIMENSION_SCALE":
        del attributes["CLASS"]
        if "not a netCDF variable" in format_value(attributes.pop("NAME", "")):
            return _Member(name, "a dimension with no values")
    for code, _, _, label in map(plan.get_filter, range(plan.get_nfilters())):
        if not import_module("h5py").h5z.filter_avail(code):
            missing = f"the filter {format_value(label) or code} is not on HDF5_PLUGIN_PATH"
            return _Member(name, f"{about}, not read, as {missing}", attributes)
    fill = None
    if is_netcdf and item.dtype.kind in "iuf" and item.dtype.itemsize > 1:
        fill = item.fillvalue or None  # HDF5's own default, 0, is an ordinary value
    array = StoredArray(shape, item.dtype, item.__getitem__, item.chunks, fill)
    return _Member(name, about, attributes, array)


def _attributes(item: Any) -> dict[str, Any]:
    found = {}
    for key in (each for each in item.attrs if each not in _BOOKKEEPING):
        found[key] = "(cannot be read)"
        with suppress(Exception):  # h5py has no equivalent for some types
            found[key] = "" if item.attrs.get_id(key).shape is None else item.attrs[key]
    return found
