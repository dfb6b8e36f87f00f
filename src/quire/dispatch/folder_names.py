"""Giving folders the paths that they have on another machine, wherever text names them."""

import re
from collections.abc import Mapping
from typing import TypeVar

from quire.core.records import map_strings

_BEFORE = r"((?<![\w./~-])|(?<![\w./])-[A-Za-z]+|(?<=file://))"  # as in `-I/path`
_AFTER = r"(?![\w-]|\.\w)"

_T = TypeVar("_T")


class FolderRenamer:
    """Replaces the paths of some folders with others, in every string of a value."""

    def __init__(self, new_names: Mapping[str, str]) -> None:
        self._new_names = new_names
        names = "|".join(map(re.escape, sorted(new_names, key=len, reverse=True)))
        self._pattern = re.compile(f"{_BEFORE}({names}){_AFTER}")

    def __call__(self, value: _T) -> _T:
        return map_strings(value, self._rename)

    def _rename(self, text: str) -> str:
        return self._pattern.sub(lambda found: found[1] + self._new_names[found[2]], text)
