"""Turning a web page into Markdown for a model to read."""

from contextlib import suppress
from urllib.parse import urljoin

from bs4 import BeautifulSoup, ParserRejectedMarkup
from markdownify import ATX, MarkdownConverter

_HIDDEN_TAGS = ("script", "style", "template", "svg", "iframe")


def to_markdown(html: str, url: str) -> str:
    """Convert a page, with absolute links and without its scripts and styles."""
    try:
        # The opening tag stops the parser from warning that the text looks like XML or a URL.
        soup = BeautifulSoup(f"<html>{html}", "html.parser")
    except ParserRejectedMarkup:
        return html
    for tag in soup.find_all(_HIDDEN_TAGS):
        tag.extract()
    if base := soup.find("base", href=True):
        url = _resolve_link(url, str(base["href"]))
    for name, key in (("a", "href"), ("img", "src")):
        for tag in soup.find_all(name, attrs={key: True}):
            tag[key] = _resolve_link(url, str(tag[key]))
    converter = MarkdownConverter(
        heading_style=ATX, escape_asterisks=False, escape_underscores=False
    )
    try:
        return converter.convert_soup(soup).strip()
    except RecursionError:
        return soup.get_text("\n", strip=True)


def _resolve_link(base: str, link: str) -> str:
    """Resolve a link, or return "" for one that is malformed, a script or inline data."""
    with suppress(ValueError):
        if not (joined := urljoin(base, link.strip())).lower().startswith(("data:", "javascript:")):
            return joined
    return ""
