"""The rows of a text file: a delimited table, columns set apart by spaces, or a program's log.

What cannot be read raises `ValueError`.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Literal

from quire.core.records import Record
from quire.project.validation.cells import (
    Cell,
    decimal_marks,
    is_overflow,
    parse_cells,
    parse_field,
    parse_word,
)
from quire.project.validation.joined_fields import FieldLayouts

SAMPLE_LINES = 500
"""How many lines decide a file's dialect."""

# A comment's marker, and the space after it if there is one.
_COMMENT = re.compile(r"\s*+([#!%]++|//++)(\s?)")
_END_COMMENT = re.compile(r"(?<=[\d.]) ++[#!]++(?:\s++(?![-+]?\.?\d)|$)")
_QUOTED = re.compile(r'"[^"]*+"')
_QUOTED_FIELD = re.compile(r'(?<![^,;\t\n])"(?:[^"]++|"")*+"(?![^,;\t\r\n])')
_BANNER = re.compile(r"\*{30,}|\*\*++(?=[^*]*[A-Za-z])[^\d*]++\*\*++")
_NUMERIC_START = re.compile(r"[-+]?\.?\d")
_SEPARATOR_HINT = re.compile(r"sep=.", re.IGNORECASE)
# A number that is not part of a longer list of them.
_ALONE = r"(?<![\d.])(?<!\d,)[-+]?(?:%s)(?![\d.]*\d|,\d)"
_DECIMAL_COMMA = re.compile(_ALONE % r"(?:\d++|[1-9]\d{0,2}(?:\.\d{3})++),\d++(?:[eEdD][-+]?\d++)?")
_NUMBER_WITH_COMMA = re.compile(
    _DECIMAL_COMMA.pattern + "|" + _ALONE % r"[1-9]\d{0,2}(?:,\d{3})++(?:\.\d++)?"
)
# Signs that a line is not CSV: spaces beside its numbers, or names for its values.
_PROSE = re.compile(r"[,:] |=|\s[-+]?[\d.]++,\d|\d,\d[^\s,]*+ ++\S")
_INTEGERS_WITH_COMMAS = re.compile(r"(?<![\d.])[-+]?\d++(?:,\d++(?!\.))+")

NumberedLine = tuple[int, str]


class TableRow(Record, frozen=True):
    """The cells of one row, and the number of its first line.

    A `heading` is a row of words above the first number, and so is a `comment` there. `doubtful`
    is the text whose commas may be part of a number, though `cells` is split at them.
    """

    line: int
    cells: list[Cell]
    kind: Literal["data", "heading", "comment"] = "data"
    doubtful: Sequence[str] = ()
    place: str = ""
    """How to name the row, in a file that is not read by lines."""
    joined: Sequence[Cell] = ()
    """The cells that may each be two fields with no space between them."""


class TableDialect(Record, frozen=True):
    """How a file is written. `delimiter` is empty for free text.

    `width` is the usual number of fields, and `spans` where they stand in fixed-width lines.
    """

    delimiter: str
    marks: frozenset[str]
    width: int
    header_width: int
    has_labels: bool
    spans: Sequence[tuple[int, int]]


def parse_rows(lines: Iterable[str], suffix: str = "") -> Iterator[TableRow]:
    """Yield the rows of a text. With the `suffix` of CSV or TSV, its quoting must be sound."""
    rest = enumerate(lines, 1)
    sample = _take_sample(rest)
    is_csv = suffix in (".csv", ".tsv")
    reader = _RowReader(chain(sample, rest), [line for _, line in sample], is_csv)
    empty: list[TableRow] = []
    for row in reader.rows():
        if not row.cells:  # a row of missing values, unless it is above or below the table
            empty += [row] * reader.has_data
        else:
            yield from empty
            empty.clear()
            yield row


def _take_sample(lines: Iterator[NumberedLine]) -> list[NumberedLine]:
    """Return the first lines, which go on past a long preamble."""
    sample: list[NumberedLine] = []
    while more := list(islice(lines, SAMPLE_LINES)):
        sample += more
        if any(re.search(r"\d", line) and not _COMMENT.match(line) for _, line in more):
            break
    if sample and _SEPARATOR_HINT.fullmatch(sample[0][1].rstrip("\r\n")):  # Excel's
        del sample[0]
    return sample


def detect_dialect(sample: Sequence[str], is_csv: bool) -> TableDialect:
    """Tell from some lines how a file is written."""
    joined = _QUOTED_FIELD.sub(lambda field: re.sub(r"[\r\n]", " ", field[0]), "".join(sample))
    records = joined.split("\n")
    lines = [_strip_comment(line) for line in records if line.strip() and not _COMMENT.match(line)]
    first = next((at for at, line in enumerate(lines) if _has_number(parse_cells(line))), 0)
    data = [line for line in lines[first:] if re.search(r"\d", line)]
    header = lines[first - 1] if first else ""
    delimiter = _detect_delimiter(data, header, is_csv)
    rows = [_split_line(line, delimiter) for line in data]
    ((width, _),) = Counter(map(len, rows)).most_common(1) or [(0, 0)]
    fields = [field.strip() for row in rows for field in row]
    marks = [decimal_marks(field) for field in fields]
    return TableDialect(
        delimiter,
        frozenset(mark for each in marks if len(each) == 1 for mark in each),
        width,
        len(_split_line(header, delimiter)) if delimiter and delimiter in header else 0,
        any(
            field and not marked and isinstance(parse_word(field), str)
            for field, marked in zip(fields, marks, strict=True)
        ),
        () if delimiter else _column_spans(data),
    )


def _detect_delimiter(data: Sequence[str], header: str, is_csv: bool) -> str:
    """Return what sets apart the fields of most lines, or "" if only spaces certainly do."""
    bare = [_QUOTED.sub('""', line) for line in data]
    found = [each for each in ";\t," if 2 * sum(each in line for line in bare) >= len(bare) > 0]
    if named := [each for each in found if each in _QUOTED.sub("", header)]:
        return named[0]
    if found == [","]:
        number = _DECIMAL_COMMA if is_csv else _NUMBER_WITH_COMMA
        return "," if any("," in number.sub("", line) for line in bare) else ""
    is_quoted_column = bare and all(line.strip() == '""' for line in bare)
    return found[0] if found else "," if is_quoted_column else ""


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split one line roughly, to count or sample its fields."""
    if not delimiter:
        return re.findall(r"[^\s,;]+", line)
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])


def _spans(line: str) -> list[tuple[int, int]]:
    return [word.span() for word in re.finditer(r"\S+", line)]


def _column_spans(data: Sequence[str]) -> Sequence[tuple[int, int]]:
    """Return where the columns stand, if every line keeps to those of the fullest."""
    fullest = max(map(_spans, data), key=len, default=[])
    return fullest if all(_columns_of(line, fullest) is not None for line in data) else ()


def _columns_of(line: str, spans: Sequence[tuple[int, int]]) -> list[int] | None:
    """Return the column with which each word starts or ends, or None if one has none."""
    starts = {start: at for at, (start, _) in enumerate(spans)}
    ends = {end: at for at, (_, end) in enumerate(spans)}
    columns = [ends.get(end, starts.get(start, -1)) for start, end in _spans(line)]
    return None if -1 in columns or columns != sorted(set(columns)) else columns


def _has_number(cells: Iterable[Cell]) -> bool:
    return any(not isinstance(cell, str) for cell in cells)


def _strip_comment(line: str) -> str:
    """Remove a comment that follows a number, unless it may be more of the row."""
    line = line.rstrip("\r\n")
    if not (found := _END_COMMENT.search(line)):
        return line
    row, rest = line[: found.start()], line[found.end() :]
    is_numeric = not any(isinstance(cell, str) and cell for cell in parse_cells(row))
    has_fields = any(each in row and each in rest for each in ",;\t")
    may_hold_values = _has_number(parse_cells(rest)) and (has_fields or not is_numeric)
    has_labelled_fields = not is_numeric and any(each in row for each in ",;\t")
    return line if may_hold_values or has_labelled_fields or '"' in row else row


class _RowReader:
    """Reader of the lines of one file, in the dialect of a sample of them."""

    def __init__(self, lines: Iterator[NumberedLine], sample: Sequence[str], is_csv: bool) -> None:
        self.has_data = False
        self._has_heading = False
        self._lines = lines
        self._dialect = detect_dialect(sample, is_csv)
        self._layouts = FieldLayouts(map(_strip_comment, sample))
        self._is_csv = is_csv

    def rows(self) -> Iterator[TableRow]:
        for number, line in self._lines:
            if not line.strip(" \r\n\f\x1a") or (line.isspace() and not self._dialect.delimiter):
                continue
            if (marker := _COMMENT.match(line)) and not self._may_be_row(line, marker):
                if not self.has_data and (cells := parse_cells(line[marker.end() :])):
                    yield TableRow(number, cells, "comment")
                continue
            for row in self._read(number, _strip_comment(line)):
                if row.cells and not self.has_data and self._is_heading(row.cells):
                    self._has_heading = True
                    yield TableRow(row.line, row.cells, "heading")
                else:
                    self.has_data |= bool(row.cells)
                    yield row

    def _may_be_row(self, line: str, marker: re.Match[str]) -> bool:
        """Tell whether a line that starts like a comment may hold values, as `#3,1.5` does."""
        dialect = self._dialect
        fields = _split_line(line, dialect.delimiter)
        is_attached = not marker[2]
        if len(fields) == dialect.width and (
            is_attached or (dialect.delimiter and dialect.has_labels)
        ):
            is_below_header = self.has_data or (self._has_heading and is_attached)
            return is_below_header or _has_number(parse_cells(line))
        # Quantum ESPRESSO marks its final energy with `!`.
        is_in_log = dialect.has_labels and (self.has_data or marker[1] in ("!", "%"))
        is_in_table = self._is_csv or dialect.header_width
        return is_in_log and not is_in_table and _has_number(parse_cells(line))

    def _is_heading(self, cells: Sequence[Cell]) -> bool:
        """Numbers that ran together or overflowed make words, but not a heading."""
        if len(cells) == self._dialect.width and all(map(is_overflow, cells)):
            return False
        return all(isinstance(cell, str) and not _NUMERIC_START.match(cell) for cell in cells)

    def _read(self, number: int, line: str) -> Iterator[TableRow]:
        delimiter = self._dialect.delimiter
        if not (delimiter and (self._is_csv or delimiter in line or line.startswith('"'))):
            yield from self._read_free(number, line)
            return
        taken = [(number, line)]

        def lines() -> Iterator[str]:
            yield line + "\n"
            for each in self._lines:  # only for a quoted cell with line breaks
                taken.append(each)
                yield each[1]

        try:
            fields = next(
                csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
            )
        except csv.Error as error:
            if self._is_csv:
                raise ValueError(
                    f"the row at line {number} is not sound CSV ({error}). Close each quoted cell, "
                    "and double the quotes inside it"
                ) from None
            yield from chain.from_iterable(self._read_free(*each) for each in taken)
            return
        cells = [cell for field in fields for cell in parse_field(field, self._dialect.marks)]
        while cells and cells[-1] == "":
            cells.pop()
        yield TableRow(number, cells, "data", self._doubtful(line, len(fields)))

    def _doubtful(self, line: str, width: int) -> Sequence[str]:
        """Return the text in a delimited row whose commas may not be delimiters."""
        if self._dialect.delimiter != "," or width == self._dialect.header_width:
            return ()
        bare = _QUOTED.sub("", line)
        is_too_wide = 0 < self._dialect.header_width < width
        integers = _INTEGERS_WITH_COMMAS.findall(bare) if is_too_wide else []
        return integers + (
            _NUMBER_WITH_COMMA.findall(bare) if is_too_wide or _PROSE.search(bare) else []
        )

    def _read_free(self, number: int, line: str) -> Iterator[TableRow]:
        if _BANNER.fullmatch(line.strip()):
            line = line.replace("*", "")
        spans = self._dialect.spans
        words = line.split()
        cells = parse_cells(line)
        has_gaps = len(words) < len(spans) and (self.has_data or _has_number(cells))
        if has_gaps and (columns := _columns_of(line, spans)):
            placed = dict(zip(columns, words, strict=True))
            reached = _spans(line)
            kept = (  # a column that another's word reaches over is not blank
                at
                for at in range(columns[-1] + 1)
                if at in placed or not any(start < spans[at][1] <= end for start, end in reached)
            )
            parts = (parse_cells(placed.get(at, "")) or [""] for at in kept)
            cells = [cell for part in parts for cell in part]
        if cells:
            doubtful = _NUMBER_WITH_COMMA.findall(line) if "," in line else ()
            joined = self._layouts.joined_numbers(line)
            yield TableRow(number, cells, "data", doubtful, joined=joined)
