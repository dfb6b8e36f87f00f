"""A file's text, held so that saving it again changes no byte by accident."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.core.text import format_size
from quire.workspace.files import MAX_WHOLE_FILE, open_regular
from quire.workspace.formats import SNIFF_BYTES, binary_kind

if TYPE_CHECKING:
    from quire.workspace.notebooks import Notebook

_BOM = "\ufeff"
_SURROGATE = lazy_pattern("[\ud800-\udfff]")


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


class TextFile(Record, frozen=True):
    """The bytes of a text file, and the `notebook` that they hold, if they do."""

    data: bytes = b""
    notebook: "Notebook | None" = None

    @classmethod
    def of(cls, path: Path, data: bytes) -> "TextFile":
        if not is_notebook(path):
            return cls(data)
        from quire.workspace.notebooks import Notebook

        return cls(data, Notebook.parse(cls(data).text))

    @classmethod
    def load(cls, path: Path) -> "TextFile":
        with open_regular(path) as file:
            data = file.read(MAX_WHOLE_FILE + 1)
        if len(data) > MAX_WHOLE_FILE:
            raise ToolError(f"{path} is over {format_size(MAX_WHOLE_FILE)}. Change it with bash.")
        if kind := binary_kind(data[:SNIFF_BYTES]):
            raise ToolError(f"{path} is not text. It is {kind}. The file is unchanged.")
        return cls.of(path, data)

    @property
    def text(self) -> str:
        """The text without a byte-order mark, and with a lone surrogate for each invalid byte.

        That of a notebook is its cells, as `read` shows them.
        """
        if self.notebook:
            return self.notebook.text
        return self.data.decode(errors="surrogateescape").removeprefix(_BOM)

    def with_line_ends(self, text: str) -> str:
        """Give new text the line ends that most of this file has."""
        if 2 * self.data.count(b"\r\n") > self.data.count(b"\n"):
            return re.sub(r"\r?\n", "\r\n", text)
        return text

    def check_can_hold(self, added: str) -> None:
        """Refuse new text that would corrupt the file."""
        if added.isascii():
            return
        if _SURROGATE.search(added):
            raise ToolError("The new text holds a broken Unicode escape. The file is unchanged.")
        if _SURROGATE.search(self.text):
            raise ToolError(
                "This file is not UTF-8, and read shows its other bytes as \ufffd. The file is "
                "unchanged. Use edit with passages that leave out every non-ASCII character."
            )
        if "\ufffd" in added and "\ufffd" not in self.text:
            raise ToolError(
                "The new text holds \ufffd, which stands for a byte that could not be shown. "
                "The file is unchanged. Write the intended character, or an escape for it."
            )

    def with_text(self, path: Path, text: str, *, is_whole: bool = False) -> "TextFile":
        """Return a new version of the file at `path`, without saving it.

        A text that `is_whole` was written anew, and not made by changing this file's.
        """
        if is_notebook(path):
            text = self._notebook_json(text.removeprefix(_BOM), is_whole)
        return TextFile.of(path, self.encode(text))

    def _notebook_json(self, text: str, is_whole: bool) -> str:
        from quire.workspace.notebook_changes import changed_notebook, new_notebook

        if self.notebook:
            return changed_notebook(self.notebook, text, is_whole=is_whole)
        if not self.data.strip() or (is_whole and text.lstrip().startswith("# %%")):
            return new_notebook(text)
        if _is_json(self.text) and not _is_json(text):  # as one of format 3 is edited
            raise ToolError("That would break the notebook's JSON. The file is unchanged.")
        return text

    def changes_since(self, old: "TextFile") -> str:
        """Say what a change did beyond the text that was asked for."""
        return self.notebook.changes_since(old.notebook) if self.notebook and old.notebook else ""

    def encode(self, text: str) -> bytes:
        """Return the bytes for a new version of the text."""
        if self.data.startswith(_BOM.encode()):
            text = _BOM + text.removeprefix(_BOM)
        return text.encode(errors="surrogateescape")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
