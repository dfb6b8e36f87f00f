"""The values of a JSON or JSON Lines file as rows, each with its path. Key order does not count."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from quire.project.validation.cells import Cell, parse_word
from quire.project.validation.tables import TableRow

_SPACE = re.compile(r"\s*")


class _Number:
    """A number's cell, which is a word if the number is beyond the range of floats."""

    def __init__(self, text: str) -> None:
        self.cell = parse_word(text)


def json_rows(text: str) -> Iterator[TableRow]:
    """Yield each value with its path. Faulty JSON and repeated keys raise `ValueError`."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_float=_Number, parse_int=_Number, parse_constant=_Number
    )
    documents = []
    at = 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error}). Correct it there") from None
        documents.append(document)
    root = documents[0] if len(documents) == 1 else documents
    for number, (path, cell) in enumerate(_leaves("$", root), 1):
        yield TableRow(number, [path, cell], place=f"`{path}`")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{key}` is in one object twice. Write each key once")
    return members


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Cell]]:
    if isinstance(value, dict) and value:
        for key in sorted(value):
            step = f".{key}" if key.isidentifier() else f"[{json.dumps(key)}]"
            yield from _leaves(path + step, value[key])
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, value.cell if isinstance(value, _Number) else json.dumps(value)
