"""Finding the numbers in free text that may be two fixed-width fields with no space between.

`1001234.5` may be 100 and 1234.5, and a tolerance on the whole would hide a change in either.
"""

import re
from collections.abc import Iterable

from quire.project.validation.cells import Cell, parse_cells

MAX_LAYOUTS = 1_000

_WITHOUT_NUMBERS = str.maketrans(dict.fromkeys("0123456789+-.EeDd", " "))
# A word, or its part up to a sign that certainly starts another number.
_FIELD = re.compile(r"\S(?:[^\s+-]++|(?<![\d.])[-+]|[-+](?!\d*\.))*+")
_DECIMALS_BEFORE_EXPONENT = re.compile(r"\.(\d++)[EeDd][-+]\d")
_BARE_EXPONENT = re.compile(r"\.(\d++)[-+]\d{3}(?![\d.])")


class FieldLayouts:
    """What the lines of one file have shown of the formats that printed them.

    Lines have one layout if they are the same once their numbers are blanked out.
    """

    def __init__(self, sample: Iterable[str]) -> None:
        self._ends: dict[str, set[int]] = {}
        self._decimals: set[int] = set()
        for line in sample:
            self.joined_numbers(line)

    def joined_numbers(self, line: str) -> list[Cell]:
        """Learn from a line, and return its numbers that may be two fields.

        Those are the ones that reach over the end of a field in a fuller line of the same layout,
        and `1.0-100` unless the file has an exponent after as many decimals, as in `1.0E-99`.
        """
        line = line.rstrip()
        self._decimals.update(map(len, _DECIMALS_BEFORE_EXPONENT.findall(line)))
        layout = line.translate(_WITHOUT_NUMBERS)
        known = self._ends.get(layout, set())
        if len(line.split()) == len(known) and not _BARE_EXPONENT.search(line):
            return []
        parts = list(_FIELD.finditer(line))
        ends = {part.end() for part in parts}
        if len(ends) > len(known) and (known or len(self._ends) < MAX_LAYOUTS):
            self._ends[layout] = ends
        lost = known - ends if ends < known else ()
        return [
            cell
            for part in parts
            if any(part.start() < end < part.end() for end in lost) or self._is_unusual(part[0])
            for cell in parse_cells(part[0])
        ]

    def _is_unusual(self, word: str) -> bool:
        found = _BARE_EXPONENT.search(word)
        return found is not None and len(found[1]) not in self._decimals
