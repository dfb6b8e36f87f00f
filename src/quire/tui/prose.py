"""Markdown that is still arriving, cut into pieces that later text cannot change."""

import re
from collections import deque
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from quire.tui.code import Highlighter
from quire.tui.ink import INDENT, render_lines, styled
from quire.tui.markdown import render_markdown

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#-]*)")
_BATCH = 16
"""The number of lines from which a list is settled item by item."""
_MAX_BLOCK_LINES = 60
"""The number of lines from which any block is cut."""

_BLOCK_PARSER = (
    MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])
)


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
            heading = (
                self._block[_first_line(tokens[0]) :][:2] if tokens[0].type == "table_open" else []
            )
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
