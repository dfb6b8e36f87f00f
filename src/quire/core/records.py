"""The base of immutable values, and the one way such values become JSON."""

import json
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar, cast

import msgspec

from quire.core.text import repair_unicode

_T = TypeVar("_T")

_MAX_DEPTH = 64

_LETTERS = b"abcdefghjkmnpqrstuvwxyz023456789"  # 32 of them, without the look-alikes i, l, o and 1

MAX_COUNT = 2**53
Count = Annotated[int, msgspec.Meta(ge=-MAX_COUNT, le=MAX_COUNT)]
"""An integer small enough for float arithmetic, even when it was read from a file."""


class Record(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """An immutable value, with camelCase keys in JSON.

    Defining one costs a small part of what a dataclass does, which matters at start-up.
    """


def to_json(value: object) -> bytes:
    """Encode as compact UTF-8 JSON, mending text that is not valid Unicode."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return repair_unicode(text).encode()


def map_strings(value: _T, change: Callable[[str], str]) -> _T:
    """Return a copy of a record or a JSON value with each string changed, but not the keys.

    What is nested deeper than any real value is left out.
    """

    def copy(part: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            return "…"
        if isinstance(part, msgspec.Struct):
            return msgspec.structs.replace(part, **copy(msgspec.structs.asdict(part), depth))
        if isinstance(part, dict):
            return {key: copy(each, depth + 1) for key, each in part.items()}
        if type(part) in (list, tuple):
            return type(part)(copy(each, depth + 1) for each in part)
        return change(part) if isinstance(part, str) else part

    return cast("_T", copy(value))


def new_id(length: int = 8) -> str:
    """Return a random id that is short enough for a person or a model to type."""
    return os.urandom(length).translate(_LETTERS * 8).decode()


def now() -> str:
    """Return the current time as a UTC timestamp."""
    return timestamp(datetime.now(UTC))


def timestamp(moment: datetime) -> str:
    """Format a UTC time in ISO 8601, to the millisecond."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def strings_in(value: object) -> Iterator[str]:
    """Yield every string among the values of decoded JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)
