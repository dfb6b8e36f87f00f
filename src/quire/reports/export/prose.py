"""A model's Markdown, made safe to show: it runs nothing, loads nothing and hides nothing."""

import re
from collections.abc import Sequence
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from quire.core.text import KB, printable

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_MAX_HIGHLIGHTED = 50 * KB
_MAX_NESTING = 20
_FORMATTER = HtmlFormatter(nowrap=True)


def as_html(text: str) -> Markup:
    """Raw HTML and other links stay text, and an image becomes a link to it."""
    tokens = _WRITER.parse(printable(text))
    if any(map(_is_too_deep, tokens)):
        return Markup("<pre>{}</pre>").format(text)
    return Markup(_WRITER.renderer.render(tokens, _WRITER.options, {}))


def is_harmless(text: str) -> bool:
    """Tell whether Markdown can be left to a viewer that allows everything."""
    if not re.search(r"[<\[&]", text):
        return True
    found: dict[str, object] = {}
    # A link definition would reach into the rest of the document.
    return all(_is_plain(viewer.parse(text, found)) for viewer in _VIEWERS) and not found


def _is_plain(tokens: Sequence[Token]) -> bool:
    return not any(
        token.type in ("html_block", "html_inline", "image")
        or (token.type == "link_open" and not _SAFE_LINK.match(str(token.attrs["href"])))
        or printable(token.content) != token.content  # a control, written as an entity
        or _is_too_deep(token)
        or not _is_plain(token.children or ())
        for token in tokens
    )


def _is_too_deep(token: Token) -> bool:
    """The parser drops what lies below this."""
    return token.level >= _MAX_NESTING - 1


def _highlighted(code: str, language: str, _attributes: str) -> str:
    """Return nothing to have the parser escape the code itself."""
    lexer = _lexer(language.lower()) if len(code) <= _MAX_HIGHLIGHTED else None
    return highlight(code, lexer, _FORMATTER) if lexer else ""


@cache
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


class _Strict(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))


class _Lax(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return True


_OPTIONS = {"maxNesting": _MAX_NESTING}
_WRITER = _Strict("js-default", {**_OPTIONS, "highlight": _highlighted}).disable("image")
# A table's bars can split what would otherwise be code, so both readings must be harmless.
_VIEWERS = _Lax("commonmark", _OPTIONS), _Lax("commonmark", _OPTIONS).enable("table")
