"""The history of what the user has sent in a project, for Up, Down and search."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from quire.core.records import Record, to_json
from quire.core.text import KB, MB
from quire.storage.json_lines import append_line, read_records

FORMAT_VERSION = 1
MAX_READ = 2 * MB
"""How much of the end of the file is used."""
MAX_SAVED = 64 * KB


class _HistoryEntry(Record, frozen=True):
    version: int
    text: str


class InputHistory:
    """The stored lines of one project, and the composer's position among them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._draft = ""

    @cached_property
    def lines(self) -> list[str]:
        """The lines, oldest first. A repeated one stands only at its latest place."""
        texts = []
        with suppress(OSError):
            entries = read_records(self._path, _HistoryEntry, last_bytes=MAX_READ)
            texts = [entry.text for entry in entries]
        return list(dict.fromkeys(reversed(texts)))[::-1]

    def add(self, text: str) -> None:
        self.lines[:] = [*(line for line in self.lines if line != text), text]
        self._position = 0
        if len(text) <= MAX_SAVED:
            with suppress(OSError):  # a full disk is no reason to lose the message too
                append_line(self._path, to_json(_HistoryEntry(FORMAT_VERSION, text)))

    def step(self, back: int, draft: str) -> str:
        """Return an older or a newer line. Past the newest is what was being typed."""
        self._draft = self._draft if self._position else draft
        self._position = max(0, min(len(self.lines), self._position + back))
        return self.lines[-self._position] if self._position else self._draft
