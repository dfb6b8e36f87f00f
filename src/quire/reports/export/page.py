"""A story as one HTML page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from quire.core.diffs import DiffRow, diff_rows
from quire.core.messages import Image
from quire.reports.export.chart import chart_of
from quire.reports.export.parts import SessionExport
from quire.reports.export.placing import SIGNATURE
from quire.reports.export.prose import as_html
from quire.reports.templating import templates_of
from quire.workspace.formats import image_type


def as_page(story: SessionExport, blobs: Path) -> str:
    templates = templates_of(__package__)
    templates.filters.update(
        kind=lambda part: type(part).__name__,
        percent="{:.2f}%".format,
        prose=as_html,
        diff_rows=diff_rows,
        pieces=_pieces,
        data_url=partial(_data_url, blobs),
    )
    page = templates.get_template("page.html").render(story=story, chart=chart_of(story.parts))
    return f"{SIGNATURE}\n{page}\n"


def _pieces(row: DiffRow) -> Iterator[tuple[str, str]]:
    """Cut a row into pairs: text that stayed, and the changed words after it."""
    at = 0
    for start, end in row.marks:
        yield row.text[at:start], row.text[start:end]
        at = end
    yield row.text[at:], ""


def _data_url(blobs: Path, image: Image) -> str | None:
    """The ledger is believed about neither the file's folder nor its type."""
    try:
        data = (blobs / Path(image.blob).name).read_bytes()
    except (OSError, ValueError):
        return None
    media_type = image_type(data)
    return media_type and f"data:{media_type};base64,{b64encode(data).decode()}"
