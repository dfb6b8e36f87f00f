"""A Jupyter notebook laid out as text, which is what the tools show and change."""

import json
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quire.core.records import Record
from quire.core.text import format_count, repair_unicode
from quire.workspace.formats import MAX_IMAGE_BYTES, image_type

HEADING = r"# %% (?:cell ?(\d{0,9})[\w. ]{0,12})?\[([\w ]+)\]"
OUTPUT_MARK = "# output:"
MARK = rf"(?:{HEADING}|{OUTPUT_MARK})[ \t]*$"
"""A line of the layout. In a cell's own text, such a line is shown with one more backslash."""


class NotebookCell(Record, frozen=True):
    """A cell as it is shown. `number` is 0 if its heading has none."""

    number: int
    kind: str
    source: str
    outputs: list[str]

    @property
    def heading(self) -> str:
        return f"# %% cell {self.number} [{self.kind}]\n"

    @property
    def results(self) -> str:
        return "".join(f"{OUTPUT_MARK}\n{output}\n" for output in self.outputs)


class Notebook(Record, frozen=True):
    """A notebook's JSON `source`, the `content` that this parses to, and its `cells` as shown."""

    source: str
    content: dict[str, Any]
    cells: list[NotebookCell]

    @classmethod
    def parse(cls, source: str) -> "Notebook | None":
        """Return None for anything but a notebook of format 4."""
        try:
            content = json.loads(source)
            cells = [_shown_cell(*each) for each in enumerate(content["cells"], start=1)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        return cls(source, content, cells) if isinstance(content["cells"], list) else None

    @property
    def text(self) -> str:
        return "\n".join(f"{cell.heading}{cell.source}\n{cell.results}" for cell in self.cells)

    @property
    def sources(self) -> str:
        """The text with NULs in place of the headings and outputs."""

        def blank(text: str) -> str:
            return "\n".join("\0" * len(line) for line in text.split("\n"))

        return "\n".join(f"{blank(c.heading)}{c.source}\n{blank(c.results)}" for c in self.cells)

    def plots(self, lines: range) -> Iterator[tuple[int, bytes, str]]:
        """Yield the line, bytes and media type of each image that these lines of the text name."""
        line = 0
        for cell, stored in zip(self.cells, self.content["cells"], strict=True):
            line += cell.source.count("\n") + 2
            for shown, output in zip(cell.outputs, stored.get("outputs", ()), strict=True):
                line += shown.count("\n") + 2
                if line in lines and (image := _image(output)):
                    yield line, *image
            line += 1

    def changes_since(self, old: "Notebook") -> str:
        """Say what a change did beyond the text that was asked for."""
        had, has = (sum(len(cell.outputs) for cell in each.cells) for each in (old, self))
        was, now = ([c.source for c in each.cells if c.kind == "code"] for each in (old, self))
        sources = {cell.source for cell in old.cells}
        has_moved = any(
            cell.source != earlier.source and cell.source and cell.source in sources
            for cell, earlier in zip(self.cells, old.cells, strict=False)
        )
        remarks = {
            f" It now has {format_count(len(self.cells), 'cell')}, numbered afresh.": (
                has_moved or len(self.cells) != len(old.cells)
            ),
            f" Cleared {format_count(had - has, 'output')}.": had > has,
            " The outputs of other cells are from before this change.": has and was != now,
        }
        return "".join(remark for remark, holds in remarks.items() if holds)


def _shown_cell(number: int, cell: dict[str, Any]) -> NotebookCell:
    outputs = [_shown(_output_text(output)) for output in cell.get("outputs", ())]
    if not re.fullmatch(r"[\w ]+", cell["cell_type"]):
        raise ValueError("no type of cell")
    return NotebookCell(number, cell["cell_type"], _shown("".join(cell.get("source", ""))), outputs)


def _shown(text: str) -> str:
    lines = re.sub(r"(?<!\r)\r+(?=\n|\Z)", "", repair_unicode(text)).rstrip("\n")
    return re.sub(rf"(?m)^(?=\\*{MARK})", r"\\", lines)


def _output_text(output: dict[str, Any]) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/plain", ""))
    return " ".join([text, *(f"[{kind}]" for kind in data if kind != "text/plain")])


def _image(output: dict[str, Any]) -> tuple[bytes, str] | None:
    for kind in output.get("data", {}):
        with suppress(ValueError, TypeError):  # a damaged plot is only named
            data = b64decode("".join(output["data"][kind])) if kind.startswith("image/") else b""
            if (media_type := image_type(data)) and len(data) <= MAX_IMAGE_BYTES:
                return data, media_type
    return None
