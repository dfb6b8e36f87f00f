"""Reading tables of numbers as Fortran and C print them, a line at a time."""

import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile

from quire.core.records import Record

Cell = int | float | str

# Neither `Converged! 1.5` nor `step #3 1.5` may lose its numbers.
_COMMENT = re.compile(r"^\s*+(?:[#!%]|//).*|\s[#!](?!\d).*")
_FIELD_END = re.compile(r"[,;]")
# A full fixed-width field leaves only its sign between itself and the one before.
_GAP = re.compile(r"""[\s=:|()\[\]"']+|(?<=[\d.])(?=[-+]\d*\.)""")
_INTEGER = re.compile(r"[-+]?\d{1,300}")
_DECIMAL = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[edq][-+]?\d++)?)", re.IGNORECASE)
_BARE_EXPONENT = re.compile(r"([-+]?(?:\d++\.\d*+|\.\d++))([-+]\d{3})")
_HEXADECIMAL = re.compile(r"[-+]?0x[01](?:\.[\da-f]*)?p[-+]?\d{1,4}", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_OVERFLOW = re.compile(r"(?:[-+.\d][-+.\dED]*+)?\*\*[-+.\dED*]*+")
_NUMERIC_START = re.compile(r"[-+]?\.?\d")
_EXPONENT_LETTERS = str.maketrans("dDqQ", "eeee")


class TableRow(Record, frozen=True):
    """The cells of one line, and its number in the file."""

    line: int
    cells: list[Cell]


def rows(lines: Iterable[str]) -> Iterator[TableRow]:
    """Yield the rows of a table, without its header, comments and blank lines."""
    every = (TableRow(number, cells(line)) for number, line in enumerate(lines, 1))
    return dropwhile(_is_heading, (row for row in every if row.cells))


def cells(line: str) -> list[Cell]:
    """Split a line into numbers and words. A gap between two commas is an empty word."""
    text = _COMMENT.sub("", line).strip().rstrip(",;")
    fields = _FIELD_END.split(text) if text else []
    return [_cell(word) for field in fields for word in [*filter(None, _GAP.split(field))] or [""]]


def is_overflow(cell: Cell) -> bool:
    """Tell whether a cell is the asterisks that Fortran prints for a number that is too wide."""
    return isinstance(cell, str) and _OVERFLOW.fullmatch(cell) is not None


def _cell(word: str) -> Cell:
    if _INTEGER.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word):
        return float(word.translate(_EXPONENT_LETTERS))
    if parts := _BARE_EXPONENT.fullmatch(word):
        return float(f"{parts[1]}e{parts[2]}")
    if _HEXADECIMAL.fullmatch(word):
        return float.fromhex(word)
    return float(word) if _NOT_FINITE.fullmatch(word) else word


def _is_heading(row: TableRow) -> bool:
    """Numbers that ran together make a word, but not a heading."""
    return all(isinstance(cell, str) and not _NUMERIC_START.match(cell) for cell in row.cells)
