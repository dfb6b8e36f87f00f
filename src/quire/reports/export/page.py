"""An export as one HTML page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from quire.core.diffs import DiffRow, diff_rows
from quire.core.messages import Image
from quire.reports.export.chart import build_chart
from quire.reports.export.document import SIGNATURE, SessionExport
from quire.reports.export.safe_markdown import render_safe_html
from quire.reports.templating import load_templates
from quire.workspace.formats import image_type


def render_page(document: SessionExport, blobs: Path) -> str:
    templates = load_templates(__package__)
    templates.filters.update(
        kind=lambda part: type(part).__name__,
        percent="{:.2f}%".format,
        prose=render_safe_html,
        diff_rows=diff_rows,
        pieces=_split_at_marks,
        data_url=partial(_data_url, blobs),
    )
    page = templates.get_template("page.html").render(
        document=document, chart=build_chart(document.parts)
    )
    return f"{SIGNATURE}\n{page}\n"


def _split_at_marks(row: DiffRow) -> Iterator[tuple[str, str]]:
    """Split a row of a diff into pairs: unchanged text, and the changed words after it."""
    at = 0
    for start, end in row.marks:
        yield row.text[at:start], row.text[start:end]
        at = end
    yield row.text[at:], ""


def _data_url(blobs: Path, image: Image) -> str | None:
    """Return an image as a data URL, or None if it is missing or damaged.

    The ledger is trusted for neither the file's folder nor its type.
    """
    try:
        data = (blobs / Path(image.blob).name).read_bytes()
    except (OSError, ValueError):
        return None
    media_type = image_type(data)
    return media_type and f"data:{media_type};base64,{b64encode(data).decode()}"
