"""Turning what rich can draw into lines for a terminal. All text passes through here."""

import io
import os
from collections.abc import Iterable, Iterator

from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text
from rich.theme import Theme

from quire.core.text import printable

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


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def styled(text: str, style: str = "") -> Text:
    """Make a `Text` with control characters spelled out, which must precede measuring it."""
    return Text(printable(text).expandtabs(4), style)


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
        style.render(printable(text), color_system=ColorSystem.STANDARD)
        if style
        else printable(text)
        for text, style, control in Segment.simplify(segments)
        if not control
    )
