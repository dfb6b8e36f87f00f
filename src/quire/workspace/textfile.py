"""A file's text, held so that saving it again changes no byte by accident."""

import re
from pathlib import Path

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import format_size
from quire.workspace.files import MAX_WHOLE_FILE, open_regular, replace_content
from quire.workspace.formats import SNIFF_BYTES, binary_kind, notebook_text

_BOM = "\ufeff"
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextFile(Record, frozen=True):
    """The bytes of a text file."""

    data: bytes = b""

    @classmethod
    def load(cls, path: Path) -> "TextFile":
        with open_regular(path) as file:
            data = file.read(MAX_WHOLE_FILE + 1)
        if len(data) > MAX_WHOLE_FILE:
            raise ToolError(f"{path} is over {format_size(MAX_WHOLE_FILE)}. Change it with bash.")
        if kind := binary_kind(data[:SNIFF_BYTES]):
            raise ToolError(f"{path} is not text. It is {kind}. The file is unchanged.")
        return cls(data)

    @property
    def text(self) -> str:
        """The text without a byte-order mark, and with a lone surrogate for each invalid byte."""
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

    def save(self, path: Path, text: str) -> "TextFile":
        """Replace the file with a new version of the text, and return that."""
        after = self.with_text(path, text)
        replace_content(path, after.data)
        return after

    def with_text(self, path: Path, text: str) -> "TextFile":
        """Return a new version of the file at `path`, without saving it."""
        data = self.encode(text)
        is_notebook = path.suffix.lower() == ".ipynb" and notebook_text(self.data)
        if is_notebook and notebook_text(data) is None:
            raise ToolError(
                "That would break the notebook. The file is unchanged. It is JSON, which read only "
                "shows as cells: keep a change within one line, or make it with a script."
            )
        return TextFile(data)

    def encode(self, text: str) -> bytes:
        """Return the bytes for a new version of the text."""
        if self.data.startswith(_BOM.encode()):
            text = _BOM + text.removeprefix(_BOM)
        return text.encode(errors="surrogateescape")
