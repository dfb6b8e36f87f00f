"""Highlighting code a few lines at a time, as it arrives."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from rich.text import Text

from quire.core.text import printable

_MAX_CONTEXT = 60
_MAX_LINE_LENGTH = 2_000
_STYLES: dict[Any, str] = {
    token.Comment.Preproc: "magenta",
    token.Comment: "dim",
    token.Keyword.Type: "cyan",
    token.Keyword: "magenta",
    token.Operator.Word: "magenta",
    token.String: "green",
    token.Number: "cyan",
    token.Name.Function: "bold",
    token.Name.Class: "bold",
    token.Generic.Inserted: "green",
    token.Generic.Deleted: "red",
    token.Generic.Subheading: "cyan",
}


class Highlighter:
    """A syntax highlighter for code that arrives a few lines at a time.

    It keeps the lines since the last blank one outside a string, which a lexer needs as context.
    """

    def __init__(self, language: str) -> None:
        self._lexer = _lexer(language.lower())
        self._context: list[str] = []

    def lines(self, source: list[str]) -> Iterator[Text]:
        safe = [printable(line).expandtabs(4) for line in source]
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
