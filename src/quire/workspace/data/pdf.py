"""The text of a PDF, by page."""

import re
from collections.abc import Iterator
from pathlib import Path

from pypdf import PdfReader

from quire.core.errors import ToolError
from quire.core.text import format_count, one_line


def pdf_text(path: Path, pages: str | None) -> Iterator[str]:
    """Yield a heading and the text for each of the `pages`, which are given as `2,5-7,9-`."""
    with path.open("rb") as file:  # given a path, pypdf would load all of it
        reader = PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError("The PDF needs a password. Ask the user for a copy without one.")
        total = len(reader.pages)
        for number in _numbers(pages, total) if pages else range(1, total + 1):
            yield f"# page {number} of {total}"
            try:
                text = reader.pages[number - 1].extract_text().replace("\0", "").strip()
            except Exception as error:  # one damaged page should not hide the others
                text = f"[This page cannot be read: {one_line(repr(error), 200)}]"
            yield text or "[No text. To see a scan or a figure, make an image with `pdftoppm`.]"


def _numbers(pages: str, total: int) -> list[int]:
    numbers: list[int] = []
    for part in re.sub(r"[\s\[\]]", "", pages).split(","):
        found = re.fullmatch(r"(\d{1,9})(?:([-–:])(\d{0,9}))?", part)
        first = int(found[1]) if found else 0
        last = min(total, int(found[3] or total) if found and found[2] else first)
        if not 1 <= first <= last:
            has = format_count(total, "page")
            raise ToolError(f"The PDF has {has}, and not `{part}`. Give `pages` as in 2 or 1-3,7.")
        numbers += range(first, last + 1)
    return numbers
