"""Drawing the views that commands show: words, tables, shares and diffs."""

from collections.abc import Iterator
from itertools import cycle, islice, product
from typing import assert_never

from rich import table
from rich.cells import chop_cells
from rich.text import Text

from quire.core.diffs import DiffRow, diff_rows
from quire.core.screen import Patch, StackedBar, StyledText, Table, View
from quire.core.text import printable
from quire.tui.ink import MARGIN, has_colour, line_of, lines_of, styled

_NARROW = 60
_WIDEST = 110
_BAR_CELLS = 60
_COLOURS = ("blue", "cyan", "green", "magenta", "yellow", "red")
_TEXTURES = "█▒▓"  # for where colours are off, or have run out
_SIGNS = {"removed": ("-", "red"), "added": ("+", "green")}


def drawn(view: View, width: int) -> Iterator[str]:
    match view:
        case StyledText():
            return verbatim(view.text, width, view.tone)
        case Table():
            return _table(view, min(width, _WIDEST))
        case StackedBar():
            return _shares(view, width)
        case Patch():
            return diff_lines(view.text, width)
        case _:
            assert_never(view)


def verbatim(text: str, width: int, style: str = "", indent: int = MARGIN) -> Iterator[str]:
    """Draw text as it stands, a line at a time, so that a long one holds nothing up."""
    for line in text.split("\n") if text else ():
        yield from list(lines_of(styled(line, style), width, indent)) or [""]


def marked(mark: Text, text: str, style: str, width: int, indent: int = MARGIN) -> Iterator[str]:
    """Draw text beside a mark, which its further lines stay clear of."""
    hanging = indent + mark.cell_len + 1
    lines = verbatim(text, width, style, hanging)
    yield f"{line_of(mark, width, indent)} {next(lines, '')[hanging:]}"
    yield from lines


def diff_lines(diff: str, width: int, indent: int = MARGIN) -> Iterator[str]:
    rows = list(diff_rows(diff))
    digits = len(str(max((row.number or 0 for row in rows), default=0)))
    for row in rows:
        if row.kind == "file":
            yield from ("", *verbatim(row.text, width, "strong", indent))
        elif row.kind == "gap":
            yield line_of(styled(f"{'⋮':>{digits}}   {row.text}", "quiet"), width, indent)
        else:
            yield from _diff_row(row, digits, width, indent)


def _diff_row(row: DiffRow, digits: int, width: int, indent: int) -> Iterator[str]:
    sign, colour = _SIGNS.get(row.kind, (" ", "quiet"))
    text, at = Text(style=colour), 0
    for start, end in (*row.marks, (len(row.text), len(row.text))):
        text.append(printable(row.text[at:start]).replace("\t", "    "))
        text.append(printable(row.text[start:end]).replace("\t", "    "), "reverse")
        at = end
    offsets, offset = [], 0
    for piece in chop_cells(text.plain, max(8, width - indent - digits - 3))[:-1]:
        offsets.append(offset := offset + len(piece))
    for number, piece_text in enumerate(text.divide(offsets)):
        gutter = Text(f"{'' if number else row.number:>{digits}} ", "quiet")
        yield line_of(Text.assemble(gutter, (f"{sign} ", colour), piece_text), width, indent)


def _table(view: Table, width: int) -> Iterator[str]:
    yield from verbatim(view.title, width, "strong")
    if width < _NARROW and max(len(row[0]) for row in view.rows) > width // 3:
        for name, *rest in view.rows:
            yield from verbatim(name, width)
            yield from verbatim("  ".join(rest), width, "quiet", 2 * MARGIN)
        return
    grid = table.Table.grid(padding=(0, 2))
    grid.add_column(max_width=width // 3, overflow="fold")
    grid.add_column(overflow="fold")
    for name, *rest in view.rows:
        grid.add_row(styled(name, "quiet"), styled("  ".join(rest)))
    yield from lines_of(grid, width)


def _shares(view: StackedBar, width: int) -> Iterator[str]:
    used, cells = sum(size for _, size in view.parts), min(_BAR_CELLS, width - 2 * MARGIN)
    colours = _COLOURS if has_colour() else ("",)
    marks = list(islice(cycle(product(_TEXTURES, colours)), len(view.parts)))
    bar = Text()
    for (_, size), (texture, colour) in zip(view.parts, marks, strict=True):
        bar.append(texture * max(1, round(cells * size / max(used, view.whole))), colour)
    bar.append("·" * max(0, cells - len(bar)), "quiet")
    yield line_of(
        Text.assemble((view.title, "strong"), (f"  {used:,} of {view.whole:,} tokens", "quiet")),
        width,
    )
    yield line_of(bar[:cells], width)
    rows = [*view.parts, ("free", max(0, view.whole - used))]
    longest, digits = max(len(name) for name, _ in rows), len(f"{view.whole:,}")
    for (name, size), mark in zip(rows, [*marks, ("·", "quiet")], strict=True):
        figures = f" {name:<{longest}} {size:>{digits},}"
        yield line_of(Text.assemble(mark, figures, (f" {size / view.whole:4.0%}", "quiet")), width)
