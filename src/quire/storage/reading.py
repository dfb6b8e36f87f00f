"""Reading text and JSON: the tolerant decoders that all packages share, and versioned files."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record

_T = TypeVar("_T")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, dropping a byte-order mark and replacing invalid bytes."""
    return data.removeprefix(BOM_UTF8).decode(errors="replace")


def read_text(path: Path, limit: int = -1) -> str:
    """Read up to `limit` characters of a file as `decode_text` would, with LF line ends."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(limit)


def parse_json(source: bytes, kind: Any = Any) -> Any:
    """Decode JSON as `kind`, ignoring a byte-order mark. Every fault raises `ValueError`."""
    try:
        return msgspec.json.decode(source.removeprefix(BOM_UTF8), type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class NewerFormatError(UsageError):
    """A file has a format version that this Quire cannot read."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is from a newer Quire. Upgrade Quire.")


class Versioned(Record, frozen=True):
    """The one field that every stored format has, in every version."""

    version: int


def read_stored(path: Path, kind: type[_T], *, newest: int, remedy: str) -> _T:
    """Read a versioned JSON file. A missing file raises `OSError`, for the caller to handle."""
    return parse_stored(path.read_bytes(), path, kind, newest=newest, remedy=remedy)


def parse_stored(source: bytes, path: Path, kind: type[_T], *, newest: int, remedy: str) -> _T:
    """Decode versioned JSON. The version is read first, so a newer format is not called damage."""
    try:
        if parse_json(source, Versioned).version > newest:
            raise NewerFormatError(path)
        return cast("_T", parse_json(source, kind))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. {remedy}.") from None
