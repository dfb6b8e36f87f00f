"""Handbooks: the Markdown in which a project tells agents how to work in it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.core.text import MB
from quire.storage.reading import read_text

NAMES = ("AGENTS.md", "CLIO-CODER.md", "CLAUDE.md")
OVERRIDES = ("AGENTS.override.md", "CLIO-CODER.override.md")

_COMMENT = lazy_pattern(r"(?ms)(^```.*?^```)|^<!--(?:(?!^<!--).)*?-->\n?")
"""Matches an HTML comment, or captures a code block, in which a comment is part of the example."""
_HEADING = lazy_pattern(r"#{1,4} .{1,80}")


class HandbookPage(Record, frozen=True):
    """The text of a handbook or a rule, and the file that it came from."""

    path: Path
    text: str

    @property
    def is_override(self) -> bool:
        return ".override." in self.path.name.lower()


def find_handbook(folder: Path, *, any_case: bool = False) -> HandbookPage | None:
    """Return a folder's handbook, if it has one.

    `any_case` is for the project's own folder: only there can `agents.md` be told from a page about
    agents.
    """
    spellings = {}
    with suppress(OSError):
        names = os.listdir(folder) if any_case else ()  # noqa: PTH208
        spellings = {name.lower(): folder / name for name in names if name[-3:].lower() == ".md"}
    for name in (*OVERRIDES, *NAMES):
        paths = filter(None, (folder / name, spellings.get(name.lower())))
        page = next(filter(None, map(read_page, paths)), None)
        if page and (page.text or page.is_override):
            return page
    return None


def load_handbooks(config: Path, root: Path) -> list[HandbookPage]:
    """Return the user's own handbook, and then those from the top down to the project.

    An override hides all above it. Above the repository, as in a shared scratch folder, a file of
    someone else's is passed over.
    """
    top = next((each for each in (root, *root.parents) if os.path.lexists(each / ".git")), root)
    pages: list[HandbookPage] = []
    for folder in (*reversed(root.parents), root):
        page = find_handbook(folder, any_case=folder == root)
        if page and (folder.is_relative_to(top) or page.path.stat().st_uid in (0, os.getuid())):
            pages = [page] if page.is_override else [*pages, page]
    return [page for page in (read_page(config / NAMES[0]), *pages) if page and page.text]


def read_page(path: Path) -> HandbookPage | None:
    """Read a page. A link must lead to Markdown, so that a cloned project cannot leak a key."""
    with suppress(OSError):
        if path.is_file() and os.path.realpath(path).lower().endswith(".md"):
            text = without_comments(read_text(path, MB))
            return HandbookPage(path, text.replace("\0", "").strip())
    return None


def without_comments(markdown: str) -> str:
    return _COMMENT.sub(r"\1", markdown)


def format_pages(pages: Sequence[HandbookPage], root: Path, room: int) -> list[str]:
    """Format pages for the prompt within `room` characters. A short one leaves others more."""
    shares = {}
    for number, page in enumerate(sorted(pages, key=lambda page: len(page.text))):
        shares[page.path] = share = min(len(page.text), room // (len(pages) - number))
        room -= share
    return [_format_page(page, root, shares[page.path]) for page in pages]


def _format_page(page: HandbookPage, root: Path, room: int) -> str:
    name = str(page.path).removeprefix(f"{root}/")
    return f'<project-context path="{name}">\n{_truncate(page.text, room)}\n</project-context>'


def _truncate(text: str, room: int) -> str:
    """Cut text to fit, and list the headings of what is left out."""
    if len(text) <= room:
        return text
    start = text[: room * 3 // 4].rpartition("\n")[0] or text[: room * 3 // 4]
    headings = "\n".join(filter(_HEADING.fullmatch, text[len(start) :].split("\n")))
    rest = f" Its other headings:\n{headings[: room // 4]}" if headings else ""
    return f"{start}\n[The file goes on. Read it for the rest.]{rest}"
