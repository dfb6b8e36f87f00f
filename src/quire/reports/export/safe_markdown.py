"""Safe rendering of a model's Markdown: it runs nothing, loads nothing and hides nothing."""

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

from quire.core.emphasis import escape_literal_marks
from quire.core.text import KB, escape_controls

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_MAX_HIGHLIGHTED = 50 * KB
_MAX_NESTING = 20
_MAX_TITLE_SOURCE = 4 * KB
_FORMATTER = HtmlFormatter(nowrap=True)


def render_safe_html(text: str) -> Markup:
    """Render Markdown. Raw HTML and unsafe links stay text, and an image becomes a link to it."""
    tokens = _RENDERER.parse(escape_literal_marks(escape_controls(text)))
    if any(map(_is_too_deep, tokens)):
        return Markup("<pre>{}</pre>").format(text)
    return Markup(_RENDERER.renderer.render(tokens, _RENDERER.options, {}))


def plain_title(text: str) -> str:
    """Return the words of Markdown without its marks: its opening heading, or else all of them."""
    tokens = _RENDERER.parse(escape_literal_marks(text[:_MAX_TITLE_SOURCE]))
    if tokens and tokens[0].type == "heading_open" and tokens[1].content:
        tokens = tokens[:2]
    return " ".join(filter(None, map(_words_of, tokens)))


def _words_of(token: Token) -> str:
    if token.children:
        return "".join(map(_words_of, token.children))
    return " " if token.type in ("softbreak", "hardbreak") else token.content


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
        or escape_controls(token.content) != token.content  # a control, written as an entity
        or _is_too_deep(token)
        or not _is_plain(token.children or ())
        for token in tokens
    )


def _is_too_deep(token: Token) -> bool:
    """Tell whether a token is at the depth below which the parser drops content."""
    return token.level >= _MAX_NESTING - 1


def _highlight_code(code: str, language: str, _attributes: str) -> str:
    """Return the code as highlighted HTML, or "" to have the parser escape it."""
    lexer = _find_lexer(language.lower()) if len(code) <= _MAX_HIGHLIGHTED else None
    return highlight(code, lexer, _FORMATTER) if lexer else ""


@cache
def _find_lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


class _SafeLinkParser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))


class _AnyLinkParser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return True


_OPTIONS = {"maxNesting": _MAX_NESTING}
_RENDERER = _SafeLinkParser("js-default", {**_OPTIONS, "highlight": _highlight_code}).disable(
    "image"
)
# A table's bars can split what would otherwise be code, so both readings must be harmless.
_VIEWERS = (
    _AnyLinkParser("commonmark", _OPTIONS),
    _AnyLinkParser("commonmark", _OPTIONS).enable("table"),
)
