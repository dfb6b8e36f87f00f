"""Rendering of Markdown and code, in whole blocks or while they stream in."""

import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from quire.core.emphasis import escape_literal_marks
from quire.core.text import escape_controls
from quire.tui.rendering import INDENT, MARGIN, render_lines, styled

_MAX_CONTEXT = 60
_MAX_LINE_LENGTH = 2_000
_STYLES: dict[Any, str] = {
    kinds.Comment.Preproc: "magenta",
    kinds.Comment: "dim",
    kinds.Keyword.Type: "cyan",
    kinds.Keyword: "magenta",
    kinds.Operator.Word: "magenta",
    kinds.String: "green",
    kinds.Number: "cyan",
    kinds.Name.Function: "bold",
    kinds.Name.Class: "bold",
    kinds.Generic.Inserted: "green",
    kinds.Generic.Deleted: "red",
    kinds.Generic.Subheading: "cyan",
}

_MAX_PARSED = 20_000  # characters

# What is turned off stays as it was written: `vector<int>`, an image, a link's definition.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["image", "reference"])

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#-]*)")
_BATCH = 16
"""The number of lines from which a list is settled item by item."""
_MAX_BLOCK_LINES = 60
"""The number of lines from which any block is cut."""

_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
_BLOCK_PARSER.disable(["inline", "reference"])


class Highlighter:
    """A syntax highlighter for code that arrives a few lines at a time.

    It keeps the lines since the last blank one outside a string, which a lexer needs as context.
    """

    def __init__(self, language: str) -> None:
        self._lexer = _lexer(language.lower())
        self._context: list[str] = []

    def lines(self, source: list[str]) -> Iterator[Text]:
        safe = [escape_controls(line).expandtabs(4) for line in source]
        if self._lexer is None or max(map(len, safe), default=0) > _MAX_LINE_LENGTH:
            yield from map(Text, safe)
            return
        all_lines = [*self._context, *safe]
        context_length = len(self._context)
        whole = Text()
        start = 0
        number = 0
        for kind, value in self._lexer.get_tokens("\n".join(all_lines) + "\n"):
            style = next((style for each, style in _STYLES.items() if kind in each), "")
            whole.append(value, style)
            for ended in range(number, min(len(all_lines), number := number + value.count("\n"))):
                start = ended if not style and not all_lines[ended].strip() else start
        self._context = all_lines[start:][-_MAX_CONTEXT:]
        coloured = whole.split("\n", allow_blank=True)[context_length : len(all_lines)]
        # A lexer may drop or add text, and the code matters more than its colours.
        yield from coloured if [line.plain for line in coloured] == safe else map(Text, safe)


@lru_cache(maxsize=32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


def render_markdown(block: list[str], width: int) -> list[str]:
    """Render whole blocks of Markdown. A very long one is left as plain text."""
    source = escape_controls("\n".join(block))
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
        self.parsed = _PARSER.parse(escape_literal_marks(source))
        for child in (child for token in self.parsed for child in token.children or ()):
            if child.type == "softbreak":  # a model that ends a line means it
                child.type = "hardbreak"


class MarkdownStream:
    """Streaming Markdown, cut into settled lines, which later text cannot change, and a rest."""

    def __init__(self) -> None:
        self.has_ended = False
        self._unread: deque[str] = deque()
        self._partial = ""
        self._block: list[str] = []
        self._fence: tuple[int, str] | None = None
        """The indent and the marks of a code block whose lines are settled as they come."""
        self._highlighter = Highlighter("")
        self._needs_blank = False

    def feed(self, text: str) -> None:
        *whole, self._partial = (self._partial + text).split("\n")
        self._unread += (line.removesuffix("\r").expandtabs(4) for line in whole)

    def end(self) -> None:
        self.feed("\n" if self._partial else "")
        self.has_ended = True

    def settled(self, width: int) -> Iterator[str]:
        """Yield what can be printed. The caller may stop at any line and go on later."""
        while self._unread:
            yield from self._consume_code(width) if self._fence else self._consume_text(width)
        if self.has_ended:
            yield from self._settle(len(self._block), width)

    def preview(self, width: int, rows: int) -> list[str]:
        """Render the end of the text that is not yet settled."""
        if self._unread:  # the printing is behind, and will show it in a moment
            return []
        partial = self._partial[-width * rows :]
        if self._fence:
            lines = list(render_lines(styled(self._dedent(partial)), width, INDENT))
        else:
            lines = render_markdown([*self._block, "" if _FENCE.match(partial) else partial], width)
        return [*([""] if self._needs_blank and lines else []), *lines][-rows:]

    def _consume_text(self, width: int) -> Iterator[str]:
        block = self._block
        line = self._unread.popleft()
        follows_blank = bool(line.strip() and block and not block[-1].strip())
        block.append(line)
        if not (follows_blank or _FENCE.match(line) or len(block) % _BATCH == 0):
            return
        tokens = _BLOCK_PARSER.parse("\n".join(block))
        top_level = [token for token in tokens if token.level == 0 and token.map]
        if top_level and top_level[-1].type == "fence":
            yield from self._open_fence(top_level[-1], width)
        elif len(top_level) > 1:
            yield from self._settle(_first_line(top_level[-1]), width)
        elif top_level and len(block) >= _BATCH:
            yield from self._split_block(tokens, width)

    def _split_block(self, tokens: list[Token], width: int) -> Iterator[str]:
        """Settle the start of one long block, in such a way that the rest reads on from it."""
        items = [token for token in tokens if token.type == "list_item_open" and token.level == 1]
        if len(items) > 1:
            yield from self._settle(_first_line(items[-1]), width, continues=True)
            number = int(tokens[0].attrs.get("start", 1)) + len(items) - 1
            self._block[0] = re.sub(r"^( *)\d+", rf"\g<1>{number}", self._block[0])
        elif len(self._block) >= _MAX_BLOCK_LINES:
            last = next(token for token in reversed(tokens) if token.map)
            if last.type == "fence":
                yield from self._open_fence(last, width)
                return
            is_table = tokens[0].type == "table_open"
            heading = self._block[_first_line(tokens[0]) :][:2] if is_table else []
            yield from self._settle(len(self._block), width, continues=True)
            self._block = heading

    def _open_fence(self, fence: Token, width: int) -> Iterator[str]:
        yield from self._settle(_first_line(fence), width)
        (opening, *code) = self._block
        self._block = []
        self._unread.extendleft(reversed(code))
        self._fence = opening.index(fence.markup), fence.markup
        self._highlighter = Highlighter("".join(fence.info.split()[:1]))

    def _consume_code(self, width: int) -> Iterator[str]:
        assert self._fence
        indent, marks = self._fence
        closing = re.compile(rf" {{0,{indent + 3}}}{marks}+\s*")
        batch: list[str] = []
        while self._unread and len(batch) < _BATCH and not closing.fullmatch(self._unread[0]):
            batch.append(self._dedent(self._unread.popleft()))
        for line in self._highlighter.lines(batch):
            blank = self._needs_blank
            self._needs_blank = False
            lines = list(render_lines(line, width, INDENT)) or [""]
            yield from ["", *lines] if blank else lines
        if not batch:
            self._unread.popleft()
            self._fence = None
            self._needs_blank = True

    def _settle(self, count: int, width: int, *, continues: bool = False) -> Iterator[str]:
        """Render the first `count` lines of the block. If it `continues`, no blank line follows."""
        lines = render_markdown(self._block[:count], width)
        self._block = self._block[count:]
        if lines:
            blank = self._needs_blank
            self._needs_blank = not continues
            yield from ["", *lines] if blank else lines

    def _dedent(self, line: str) -> str:
        indent = self._fence[0] if self._fence else 0
        return line[:indent].lstrip(" ") + line[indent:]


def _first_line(token: Token) -> int:
    return token.map[0] if token.map else 0
