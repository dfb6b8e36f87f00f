"""Reading JSON of unknown shape. A field of the wrong type counts as absent."""

from typing import Any

_MAX_SIZE = 2**31


def dig(value: Any, *path: str) -> Any:
    """Return the value at a path of keys, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def first_size(*candidates: Any) -> int | None:
    """Return the first candidate that is a plausible count of tokens or models."""
    return next((each for each in candidates if type(each) is int and 0 < each < _MAX_SIZE), None)


def positive_int(value: Any) -> int | None:
    """Return the value if it is a positive integer, of any size."""
    return value if type(value) is int and value > 0 else None


def first_bool(*candidates: Any) -> bool | None:
    return next((each for each in candidates if isinstance(each, bool)), None)


def names_in(value: Any) -> tuple[str, ...]:
    return tuple(filter(is_name, value)) if isinstance(value, list) else ()


def has_item(value: Any, word: str) -> bool | None:
    """Return whether a list holds a word, or None if there is no list."""
    return word in value if isinstance(value, list) else None


def index_rows(value: Any, key: str) -> dict[str, dict[str, Any]]:
    """Index a list of objects by the name that each has under `key`."""
    listed = value if isinstance(value, list) else ()
    return {row[key]: row for row in listed if is_name(dig(row, key))}


def is_name(value: Any) -> bool:
    """Return whether a value is printable text. Names are shown in a terminal."""
    return isinstance(value, str) and value != "" and value.isprintable()
