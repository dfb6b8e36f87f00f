"""A session's active branch as a document: one HTML page that needs nothing else, or Markdown."""

from pathlib import Path
from typing import Literal

from quire.core.text import printable
from quire.ledger.reader import LedgerReader
from quire.reports.export.markdown import as_markdown
from quire.reports.export.page import as_page
from quire.reports.export.placing import place_for, write_export
from quire.reports.export.story import story_of

__all__ = ["Format", "export_session", "render_session"]

Format = Literal["html", "md"]


def export_session(
    ledger: LedgerReader, blobs: Path, destination: Path | None = None, form: Format | None = None
) -> Path:
    """Write a private file and return its path, or raise `UsageError`.

    It is Markdown if its name ends in `.md` and HTML otherwise, unless `form` says which. In a
    folder, by default the project's `.quire/exports`, it is named after the session. Only an
    earlier export is ever overwritten.
    """
    path = place_for(ledger.header, destination, form or "html")
    form = form or ("md" if path.suffix.lower() == ".md" else "html")
    write_export(path, render_session(ledger, blobs, form), Path(ledger.header.cwd))
    return path


def render_session(ledger: LedgerReader, blobs: Path, form: Format) -> str:
    """Return the document, with every control character spelled out."""
    story = story_of(ledger)
    return printable(as_markdown(story) if form == "md" else as_page(story, blobs))
