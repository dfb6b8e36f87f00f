"""Rendering of text and of the commands' views as terminal lines. All text passes through here."""

import io
import os
from collections.abc import Iterable, Iterator
from itertools import cycle, islice, product
from typing import assert_never

from rich import table
from rich.cells import chop_cells
from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text
from rich.theme import Theme

from quire.core.diffs import DiffRow, diff_rows
from quire.core.screen import Patch, StackedBar, StyledText, Table, View
from quire.core.text import escape_controls

MARGIN = 2
INDENT = 2 * MARGIN

# Only the terminal's own palette, and no backgrounds, so that it suits light and dark alike.
_STYLES = {
    "plain": "none",
    "quiet": "dim",
    "strong": "bold",
    "good": "green",
    "warning": "yellow",
    "bad": "red",
    "accent": "cyan",
    **dict.fromkeys(("markdown.h1", "markdown.h2", "markdown.h3", "markdown.h4"), "bold"),
    **dict.fromkeys(("markdown.item.bullet", "markdown.item.number", "markdown.list"), "none"),
    **dict.fromkeys(("markdown.table.border", "markdown.block_quote", "markdown.link_url"), "dim"),
    "markdown.table.header": "bold",
    "markdown.code": "cyan",
    "markdown.link": "underline",
}
_CONSOLE = Console(
    file=io.StringIO(), theme=Theme(_STYLES), markup=False, emoji=False, highlight=False
)

_NARROW = 60
_MAX_WIDTH = 110
_BAR_CELLS = 60
_COLOURS = ("blue", "cyan", "green", "magenta", "yellow", "red")
_TEXTURES = "█▒▓"  # for where colours are off, or have run out
_SIGNS = {"removed": ("-", "red"), "added": ("+", "green")}


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def styled(text: str, style: str = "") -> Text:
    """Make a `Text` with control characters spelled out, which must precede measuring it."""
    return Text(escape_controls(text).expandtabs(4), style)


def render_lines(renderable: RenderableType, width: int, indent: int = MARGIN) -> Iterator[str]:
    """Render to lines with colour codes. None ends in blanks, which a resize would wrap."""
    options = _CONSOLE.options.update(width=max(8, width - indent), highlight=False)
    for line in Segment.split_lines(_CONSOLE.render(renderable, options)):
        text = _to_ansi(_strip_end(line))
        yield " " * indent + text if text else ""


def render_line(text: Text, width: int, indent: int = MARGIN) -> str:
    """Render text as one line, cut to fit."""
    single = text.copy()
    single.plain = single.plain.replace("\n", " ")
    single.no_wrap = True
    single.overflow = "ellipsis"
    return next(render_lines(single, width, indent), "")


def _strip_end(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip(" "):
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []


def _to_ansi(segments: Iterable[Segment]) -> str:
    if not has_colour():
        segments = Segment.remove_color(segments)
    return "".join(
        style.render(escape_controls(text), color_system=ColorSystem.STANDARD)
        if style
        else escape_controls(text)
        for text, style, control in Segment.simplify(segments)
        if not control
    )


def render_view(view: View, width: int) -> Iterator[str]:
    match view:
        case StyledText():
            return render_text(view.text, width, view.tone)
        case Table():
            return _render_table(view, min(width, _MAX_WIDTH))
        case StackedBar():
            return _render_bar(view, width)
        case Patch():
            return render_diff(view.text, width)
        case _:
            assert_never(view)


def render_text(text: str, width: int, style: str = "", indent: int = MARGIN) -> Iterator[str]:
    """Render text without markup, a line at a time, so that a long text holds nothing up."""
    for line in text.split("\n") if text else ():
        yield from list(render_lines(styled(line, style), width, indent)) or [""]


def render_marked(
    mark: Text, text: str, style: str, width: int, indent: int = MARGIN
) -> Iterator[str]:
    """Render text after a mark, with a hanging indent."""
    hanging = indent + mark.cell_len + 1
    lines = render_text(text, width, style, hanging)
    yield f"{render_line(mark, width, indent)} {next(lines, '')[hanging:]}"
    yield from lines


def render_diff(diff: str, width: int, indent: int = MARGIN) -> Iterator[str]:
    rows = list(diff_rows(diff))
    digits = len(str(max((row.number or 0 for row in rows), default=0)))
    for row in rows:
        if row.kind == "file":
            yield from ("", *render_text(row.text, width, "strong", indent))
        elif row.kind == "gap":
            yield render_line(styled(f"{'⋮':>{digits}}   {row.text}", "quiet"), width, indent)
        else:
            yield from _render_diff_row(row, digits, width, indent)


def _render_diff_row(row: DiffRow, digits: int, width: int, indent: int) -> Iterator[str]:
    sign, colour = _SIGNS.get(row.kind, (" ", "quiet"))
    text = Text(style=colour)
    at = 0
    for start, end in (*row.marks, (len(row.text), len(row.text))):
        text.append(escape_controls(row.text[at:start]).replace("\t", "    "))
        text.append(escape_controls(row.text[start:end]).replace("\t", "    "), "reverse")
        at = end
    offsets = []
    offset = 0
    for piece in chop_cells(text.plain, max(8, width - indent - digits - 3))[:-1]:
        offsets.append(offset := offset + len(piece))
    for number, piece_text in enumerate(text.divide(offsets)):
        gutter = Text(f"{'' if number else row.number:>{digits}} ", "quiet")
        yield render_line(Text.assemble(gutter, (f"{sign} ", colour), piece_text), width, indent)


def _render_table(view: Table, width: int) -> Iterator[str]:
    yield from render_text(view.title, width, "strong")
    if width < _NARROW and max(len(row[0]) for row in view.rows) > width // 3:
        for name, *rest in view.rows:
            yield from render_text(name, width)
            yield from render_text("  ".join(rest), width, "quiet", INDENT)
        return
    grid = table.Table.grid(padding=(0, 2))
    grid.add_column(max_width=width // 3, overflow="fold")
    grid.add_column(overflow="fold")
    for name, *rest in view.rows:
        grid.add_row(styled(name, "quiet"), styled("  ".join(rest)))
    yield from render_lines(grid, width)


def _render_bar(view: StackedBar, width: int) -> Iterator[str]:
    used = sum(size for _, size in view.parts)
    cells = min(_BAR_CELLS, width - 2 * MARGIN)
    colours = _COLOURS if has_colour() else ("",)
    marks = list(islice(cycle(product(_TEXTURES, colours)), len(view.parts)))
    bar = Text()
    for (_, size), (texture, colour) in zip(view.parts, marks, strict=True):
        bar.append(texture * max(1, round(cells * size / max(used, view.whole))), colour)
    bar.append("·" * max(0, cells - len(bar)), "quiet")
    total = f"  {used:,} of {view.whole:,} tokens"
    yield render_line(Text.assemble((view.title, "strong"), (total, "quiet")), width)
    yield render_line(bar[:cells], width)
    rows = [*view.parts, ("free", max(0, view.whole - used))]
    longest = max(len(name) for name, _ in rows)
    digits = len(f"{view.whole:,}")
    for (name, size), mark in zip(rows, [*marks, ("·", "quiet")], strict=True):
        figures = f" {name:<{longest}} {size:>{digits},}"
        share = f" {size / view.whole:4.0%}"
        yield render_line(Text.assemble(mark, figures, (share, "quiet")), width)
