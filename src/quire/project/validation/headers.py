"""The lines of words above a table, and their comparison with those of its reference."""

from collections.abc import Iterator
from itertools import chain

from quire.core.records import Record
from quire.core.text import one_line
from quire.project.validation.cells import Cell, parse_cells
from quire.project.validation.tables import TableRow


class TableHeader(Record, frozen=True):
    """What stands above a table's `first` row: its headings, and the last comment."""

    headings: list[TableRow]
    comment: TableRow | None
    first: list[Cell]

    @property
    def column_names(self) -> TableRow | None:
        """The line that may name the columns."""
        row = self.headings[-1] if self.headings else self.comment
        return row if row and len(row.cells) == len(self.first) else None


def split_header(rows: Iterator[TableRow]) -> tuple[TableHeader, Iterator[TableRow]]:
    """Return the header of some rows, and the rows that follow it."""
    headings: list[TableRow] = []
    comment = None
    for row in rows:
        if row.kind == "data":
            return TableHeader(headings, comment, row.cells), chain([row], rows)
        if row.kind == "heading":
            headings.append(row)
        else:
            comment = row
    return TableHeader(headings, comment, []), rows


def header_faults(out: TableHeader, ref: TableHeader) -> Iterator[str]:
    """Yield how two headers differ. Their lines are paired from the table upwards."""
    pairs = list(zip(reversed(out.headings), reversed(ref.headings), strict=False))
    for ours, theirs in pairs:
        if _names(ours) != _names(theirs):
            yield _difference("the header differs", ours, theirs)
            return
    extra = out.headings[: len(out.headings) - len(pairs)]
    if extra and not pairs and ref.comment and _names(extra[-1]) == _names(ref.comment):
        del extra[-1]
    if extra:
        yield (
            f"only the output has `{_text(extra[0])}`, at line {extra[0].line}. If it belongs "
            "there, add it to the reference."
        )
    if len(ref.headings) > len(pairs) and _may_hold_values(ref, len(pairs)):
        row = ref.headings[-len(pairs) - 1]
        yield (
            f"only the reference has `{_text(row)}`, at line {row.line}, and it may be a row of "
            "values. Give both files the same header."
        )
    if not pairs and (named := out.column_names) and (ref_named := ref.column_names):
        names, ref_names = _names(named), _names(ref_named)
        if any(a != b and a in ref_names for a, b in zip(names, ref_names, strict=False)):
            yield _difference("the columns are in another order", named, ref_named)


def _may_hold_values(header: TableHeader, paired: int) -> bool:
    """Tell whether the headings above the last `paired` may be more than titles and names."""
    is_numeric = bool(header.first) and not any(isinstance(c, str) and c for c in header.first)
    if not header.first or not (paired or is_numeric):
        return True
    is_full = [len(row.cells) == len(header.first) for row in header.headings]
    return sum(is_full) > 1 and any(is_full[: len(is_full) - paired])


def _names(row: TableRow) -> list[str]:
    """Return a row's words, in lower case unless only that tells two of them apart."""
    words = [str(word) for cell in row.cells for word in parse_cells(str(cell)) or [""]]
    folded = [word.casefold() for word in words]
    return folded if len(set(folded)) == len(set(words)) else words


def _text(row: TableRow) -> str:
    return one_line(", ".join(map(str, row.cells)), 100)


def _difference(fault: str, out: TableRow, ref: TableRow) -> str:
    return f"{fault} at line {out.line}: `{_text(out)}` where the reference has `{_text(ref)}`."
