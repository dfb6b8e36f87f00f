"""Rendering of Markdown and code, in whole blocks or while they stream in."""

from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from quire.core.text import printable
from quire.tui.code import Highlighter
from quire.tui.ink import MARGIN, render_lines

_MAX_PARSED = 20_000  # characters

# What is turned off stays as it was written: `vector<int>`, an image, a link's definition.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["image", "reference"])


def render_markdown(block: list[str], width: int) -> list[str]:
    """Render whole blocks of Markdown. A very long one is left as plain text."""
    source = printable("\n".join(block))
    renderable = Text(source) if len(source) > _MAX_PARSED else _Markdown(source)
    text = "\n".join(render_lines(renderable, width)).strip("\n")
    return text.split("\n") if text else []


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = Highlighter(self.lexer_name).lines(self.text.plain.rstrip().split("\n"))
        yield Padding(Text("\n").join(lines), (0, 0, 0, MARGIN))


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"  # and not cut short
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "heading_open": _Heading,
        "table_open": _Table,
        "fence": _Code,
        "code_block": _Code,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(source)
        for child in (child for token in self.parsed for child in token.children or ()):
            if child.type == "softbreak":  # a model that ends a line means it
                child.type = "hardbreak"
