"""Reading the JSON files that Quire stores, each of which has a version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record

_T = TypeVar("_T")


class NewerFormatError(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is from a newer Quire. Upgrade Quire.")


class Versioned(Record, frozen=True):
    version: int


def read_stored(path: Path, kind: type[_T], *, newest: int, remedy: str) -> _T:
    """Return a file's content. What to do about one that is missing is up to the caller."""
    return parse_stored(path.read_bytes(), path, kind, newest=newest, remedy=remedy)


def parse_stored(source: bytes, path: Path, kind: type[_T], *, newest: int, remedy: str) -> _T:
    """The version is read first, so that a newer format is never taken for damage."""
    try:
        text = source.decode("utf-8-sig")
        if msgspec.json.decode(text, type=Versioned).version > newest:
            raise NewerFormatError(path)
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}. {remedy}.") from None
