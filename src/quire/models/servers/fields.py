"""Reading JSON of no promised shape. A field of the wrong type counts as absent."""

from typing import Any

_MOST = 2**31


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def size(*candidates: Any) -> int | None:
    """Return the first that is a plausible count."""
    return next((each for each in candidates if type(each) is int and 0 < each < _MOST), None)


def count(value: Any) -> int | None:
    """Return a positive whole number of any size."""
    return value if type(value) is int and value > 0 else None


def flag(*candidates: Any) -> bool | None:
    return next((each for each in candidates if isinstance(each, bool)), None)


def words(value: Any) -> tuple[str, ...]:
    return tuple(filter(is_name, value)) if isinstance(value, list) else ()


def has(value: Any, word: str) -> bool | None:
    """Tell whether a list holds a word, or None if there is no list."""
    return word in value if isinstance(value, list) else None


def rows(value: Any, key: str) -> dict[str, dict[str, Any]]:
    """Index a list of objects by the name that each has under `key`."""
    listed = value if isinstance(value, list) else ()
    return {row[key]: row for row in listed if is_name(at(row, key))}


def is_name(value: Any) -> bool:
    """Names are shown in a terminal, so one that holds a control character is none."""
    return isinstance(value, str) and value != "" and value.isprintable()
