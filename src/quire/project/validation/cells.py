"""The numbers and words in a piece of text, as programs and spreadsheets write them.

Text that is not certainly a number stays a word, and words must be equal.
"""

import math
import re
from collections.abc import Set
from decimal import Decimal

Cell = int | float | Decimal | str
"""A `Decimal` is a number with more digits than a float64 keeps."""

_INTEGER = re.compile(r"[-+]?\d{1,300}")
_DECIMAL = re.compile(r"([-+]?(?:\d++\.?\d*+|\.\d++))(?:[edq]([-+]?\d{1,9}))?", re.IGNORECASE)
_BARE_EXPONENT = re.compile(r"([-+]?\d?\.\d++)([-+][1-9]\d\d)")
_HEXADECIMAL = re.compile(r"[-+]?0x[01](?:\.[\da-f]*)?p[-+]?\d{1,4}", re.IGNORECASE)
_NOT_FINITE = re.compile(
    r"([-+]?)(?:(inf(?:inity)?|1\.#INF0*)|nan[qs]?|1\.#(?:IND|[QS]NAN)0*)", re.IGNORECASE
)
_OVERFLOW = re.compile(r"(?:[-+.\d][-+.\dED]*+)?\*\*[-+.\dED*]*+")
_FLOAT64_DIGITS = 15

_WORD = re.compile(
    r"""\d\d?(?::\d\d)++(?:\.\d++)?(?![^\s,;)\]])  # a time of day
    | [^\s,;=:|()\[\]"']++
    | (?<=[,;])(?=\s*[,;]) | ^(?=\s*[,;]) | (?<=\S\t)(?=\t)  # an empty cell
    | (?<=\|)(?=\s*\|) | ^(?=\|\S)  # and one between bars""",
    re.VERBOSE,
)
# A full fixed-width field leaves only its sign between itself and the one before.
_TOUCHING = re.compile(r"(?<=[\d.])(?=[-+]\d*\.)")
_NAMES_A_VALUE = re.compile(r"[=\[\]]|: ")

_GROUPS = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"
_SPACES = "[ '’\u202f]"
_EXPONENT = r"(?:[eEdD][-+]?\d+)?"
_COMMA_NUMBER = re.compile(
    rf"(?:[-+]?\d*|{_GROUPS % '[.]'}|{_GROUPS % _SPACES}),\d+{_EXPONENT}|{_GROUPS % '[.]'}"
)
_POINT_NUMBER = re.compile(
    rf"(?:[-+]?\d*|{_GROUPS % ','}|{_GROUPS % _SPACES})\.\d+{_EXPONENT}|{_GROUPS % ','}"
)
_SPACED_INTEGER = re.compile(_GROUPS % _SPACES)


def parse_word(word: str) -> Cell:
    """Return the number that a word is, or else the word."""
    text = word.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    if parts := _DECIMAL.fullmatch(text) or _BARE_EXPONENT.fullmatch(text):
        number = _parse_decimal(parts[1], parts[2] or "0")
        return word if number is None else number
    if _HEXADECIMAL.fullmatch(text):
        return float.fromhex(text)
    if parts := _NOT_FINITE.fullmatch(text):
        return float(f"{parts[1]}inf") if parts[2] else math.nan
    return word


def _parse_decimal(mantissa: str, exponent: str) -> float | Decimal | None:
    """Return a float if the text is how one prints, and None if it is beyond their range."""
    text = f"{mantissa}e{exponent}"
    value = float(text)
    digits = len(mantissa.replace(".", "").strip("+-0"))
    if math.isinf(value) or (digits and not value):
        return None
    if digits <= _FLOAT64_DIGITS:
        return value
    exact = Decimal(text)
    is_float = exact == Decimal(f"{value:.{digits - 1}e}") or exact == Decimal(repr(value))
    return value if is_float else exact


def parse_cells(line: str) -> list[Cell]:
    """Split free text into numbers and words. A gap between two separators is an empty word."""
    words = _WORD.findall(line.strip().rstrip(",;"))
    return [parse_word(part) for word in words for part in _TOUCHING.split(word)]


def decimal_marks(field: str) -> set[str]:
    """Return the decimal marks with which a field is a number. `1,234` has both."""
    forms = {",": _COMMA_NUMBER, ".": _POINT_NUMBER}
    return {mark for mark, form in forms.items() if form.fullmatch(field)}


def parse_field(field: str, marks: Set[str]) -> list[Cell]:
    """Read one field of a delimited table, whose other fields show these decimal `marks`.

    It is one cell, unless it has measurements among its words, as `dt = 0.5 s` does.
    """
    text = field.strip().replace("\N{NO-BREAK SPACE}", " ")
    if possible := decimal_marks(text.replace("\N{MINUS SIGN}", "-")):
        return [_parse_marked(text, possible, marks)]
    if _SPACED_INTEGER.fullmatch(text):
        return [parse_word(re.sub(_SPACES, "", text))]
    cells = parse_cells(text)
    numbers = [cell for cell in cells if not isinstance(cell, str)]
    is_measured = any(not isinstance(number, int) for number in numbers)
    is_bracketed = len(cells) == 1 and text[0] + text[-1] == "()"  # an accountant's negative
    may_split = is_measured or (
        numbers and (len(numbers) == len(cells) or _NAMES_A_VALUE.search(text))
    )
    if may_split and not is_bracketed and not re.search(r"\d,\d", text):
        return cells
    return [parse_word(text)]


def _parse_marked(text: str, possible: Set[str], marks: Set[str]) -> Cell:
    """Read a number with a point or a comma, or leave it a word if its meaning is not certain."""
    plain = parse_word(text)
    if not isinstance(plain, str):
        return text if "," in possible and marks == {","} else plain
    if "," not in text and possible == {","} and marks != {","}:  # a version, or an address
        return text
    fitting = possible & marks if marks else possible
    if len(fitting) != 1 or len(marks) > 1:
        return text
    (mark,) = fitting
    grouping = "." if mark == "," else ","
    return parse_word(re.sub(_SPACES, "", text).replace(grouping, "").replace(mark, "."))


def is_overflow(cell: Cell) -> bool:
    """Tell whether a cell is the asterisks that Fortran prints for a number that is too wide."""
    return isinstance(cell, str) and _OVERFLOW.fullmatch(cell) is not None
