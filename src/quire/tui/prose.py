"""Markdown that is still arriving, cut into pieces that later text cannot change."""

import re
from collections import deque
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from quire.tui.code import Highlighter
from quire.tui.ink import MARGIN, lines_of, styled
from quire.tui.markdown import markdown_lines

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#-]*)")
_BATCH = 16
"""Lines, from which a list is settled item by item."""
_MOST_LINES = 60
"""From which any block is cut."""

_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])


class MarkdownStream:
    """Feed it text, and take the lines that are settled. The rest is drawn as a preview."""

    def __init__(self) -> None:
        self.has_ended = False
        self._waiting: deque[str] = deque()
        self._partial = ""
        self._block: list[str] = []
        self._fence: tuple[int, str] | None = None
        """The indent and the marks of a code block whose lines are settled as they come."""
        self._highlighter = Highlighter("")
        self._owes_blank = False

    def feed(self, text: str) -> None:
        *whole, self._partial = (self._partial + text).split("\n")
        self._waiting += (line.removesuffix("\r").expandtabs(4) for line in whole)

    def end(self) -> None:
        self.feed("\n" if self._partial else "")
        self.has_ended = True

    def settled(self, width: int) -> Iterator[str]:
        """Yield what can be printed. The caller may stop at any line and go on later."""
        while self._waiting:
            yield from self._code(width) if self._fence else self._text(width)
        if self.has_ended:
            yield from self._settle(len(self._block), width)

    def preview(self, width: int, rows: int) -> list[str]:
        if self._waiting:  # the printing is behind, and will show it in a moment
            return []
        partial = self._partial[-width * rows :]
        if self._fence:
            drawn = list(lines_of(styled(self._dedented(partial)), width, 2 * MARGIN))
        else:
            drawn = markdown_lines([*self._block, "" if _FENCE.match(partial) else partial], width)
        return [*([""] if self._owes_blank and drawn else []), *drawn][-rows:]

    def _text(self, width: int) -> Iterator[str]:
        block, line = self._block, self._waiting.popleft()
        follows_blank = bool(line.strip() and block and not block[-1].strip())
        block.append(line)
        if not (follows_blank or _FENCE.match(line) or len(block) % _BATCH == 0):
            return
        tokens = _BLOCKS.parse("\n".join(block))
        tops = [token for token in tokens if token.level == 0 and token.map]
        if tops and tops[-1].type == "fence":
            yield from self._open_fence(tops[-1], width)
        elif len(tops) > 1:
            yield from self._settle(_start(tops[-1]), width)
        elif tops and len(block) >= _BATCH:
            yield from self._cut(tokens, width)

    def _cut(self, tokens: list[Token], width: int) -> Iterator[str]:
        """Settle the start of one long block, in such a way that the rest reads on from it."""
        items = [token for token in tokens if token.type == "list_item_open" and token.level == 1]
        if len(items) > 1:
            yield from self._settle(_start(items[-1]), width, goes_on=True)
            number = int(tokens[0].attrs.get("start", 1)) + len(items) - 1
            self._block[0] = re.sub(r"^( *)\d+", rf"\g<1>{number}", self._block[0])
        elif len(self._block) >= _MOST_LINES:
            last = next(token for token in reversed(tokens) if token.map)
            if last.type == "fence":
                yield from self._open_fence(last, width)
                return
            heading = self._block[_start(tokens[0]) :][:2] if tokens[0].type == "table_open" else []
            yield from self._settle(len(self._block), width, goes_on=True)
            self._block = heading

    def _open_fence(self, fence: Token, width: int) -> Iterator[str]:
        yield from self._settle(_start(fence), width)
        (opening, *code), self._block = self._block, []
        self._waiting.extendleft(reversed(code))
        self._fence = opening.index(fence.markup), fence.markup
        self._highlighter = Highlighter("".join(fence.info.split()[:1]))

    def _code(self, width: int) -> Iterator[str]:
        assert self._fence
        indent, marks = self._fence
        closing = re.compile(rf" {{0,{indent + 3}}}{marks}+\s*")
        batch: list[str] = []
        while self._waiting and len(batch) < _BATCH and not closing.fullmatch(self._waiting[0]):
            batch.append(self._dedented(self._waiting.popleft()))
        for line in self._highlighter.lines(batch):
            blank, self._owes_blank = self._owes_blank, False
            yield from [
                *([""] if blank else []),
                *(list(lines_of(line, width, 2 * MARGIN)) or [""]),
            ]
        if not batch:
            self._waiting.popleft()
            self._fence, self._owes_blank = None, True

    def _settle(self, count: int, width: int, *, goes_on: bool = False) -> Iterator[str]:
        lines, self._block = markdown_lines(self._block[:count], width), self._block[count:]
        if lines:
            blank, self._owes_blank = self._owes_blank, not goes_on
            yield from [*([""] if blank else []), *lines]

    def _dedented(self, line: str) -> str:
        indent = self._fence[0] if self._fence else 0
        return line[:indent].lstrip(" ") + line[indent:]


def _start(token: Token) -> int:
    return token.map[0] if token.map else 0
