"""The redactor, which takes known values and what is shaped like a secret out of text."""

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from urllib.parse import quote

from quire.core.patterns import lazy_pattern
from quire.core.text import HIDDEN_KEY, MB, Span
from quire.storage.reading import decode_text
from quire.workspace.path_finder import PathFinder
from quire.workspace.secrets import names
from quire.workspace.secrets.files import secrets_in_file, select_secret_files
from quire.workspace.secrets.shapes import shape_spans

NEAR_FOLDERS = 64
MAX_FILES = 200
MAX_FILE_SIZE = 1 * MB

_MAX_FROM_FILE = 500
_REMEMBERED_FILES = 3 * MAX_FILES
_PIECE = 8  # the shortest end of a value that is recognised beside a cut
_CUT = lazy_pattern(r"…\]?")


class Redactor:
    """A filter for `keys`, secret variables' values, what it learns from files, and shapes.

    It keeps the number of lines, and forgets no value: git may still have a file that has gone.
    """

    marker = HIDDEN_KEY
    is_eager = False
    """Hide any value under a secret's name, at the cost of hiding some code."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._values: set[str] = set()
        self._versions: dict[str, tuple[int, int]] = {}
        self._finders: dict[tuple[Path, int], PathFinder] = {}
        self.add(keys)
        self.note_variables(os.environ)

    def __call__(self, text: str) -> str:
        return self._replace(text, self.spans(text))

    def spans(self, text: str) -> list[Span]:
        """Return where the secrets are, in order and without overlaps."""
        found = [*shape_spans(text, eager=self.is_eager)]
        cuts = [(0, 0), *_cuts(text), (len(text), len(text))]
        for value in self._values:
            found += _occurrences(value, text, cuts)
        merged: list[Span] = []
        for start, end in sorted(found):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged

    def is_secret(self, name: str, value: str) -> bool:
        """Tell whether a variable is a secret or holds one."""
        return bool(names.secrets_of_variable(name, value) or self.spans(value))

    def note_variables(self, variables: Mapping[str, str]) -> None:
        """Learn the secrets among some variables."""
        found = (names.secrets_of_variable(name, value) for name, value in variables.items())
        self.add(filter(names.is_distinctive, chain.from_iterable(found)))

    def search_folder(self, root: Path, most_folders: int = NEAR_FOLDERS) -> None:
        """Learn the secrets of the `.env` files and their like in the shallowest folders."""
        if (key := (root, most_folders)) not in self._finders:
            self._finders[key] = PathFinder([root], select_secret_files, most_folders)
        self.read_files(self._finders[key].find())

    def read_files(self, paths: Iterable[str]) -> None:
        """Learn the secrets of those files that are new or have changed."""
        for path in islice(paths, MAX_FILES):
            with suppress(OSError):
                status = os.stat(path)  # noqa: PTH116
                version = status.st_ctime_ns, status.st_size
                is_small = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_SIZE
                if is_small and self._versions.pop(path, None) != version:
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                        text = decode_text(file.read())
                    found = secrets_in_file(path.rpartition("/")[2], text)
                    self.add(sorted(found)[:_MAX_FROM_FILE])
                self._versions[path] = version
        while len(self._versions) > _REMEMBERED_FILES:
            self._versions.pop(next(iter(self._versions)))

    def add(self, values: Iterable[str]) -> None:
        """Know values line by line, and as JSON and an address would spell them."""
        added = set()
        for value in values:
            lines = value.splitlines()
            for line in lines if len(lines) == 1 else filter(names.is_distinctive, lines):
                if line and not line.startswith("-----"):
                    added |= {line, json.dumps(line)[1:-1], quote(line, safe="", errors="replace")}
        if not added <= self._values:  # then a new set, since a thread may be reading the old one
            self._values = self._values | added

    def _replace(self, text: str, spans: Iterable[Span]) -> str:
        kept = []
        done = 0
        for start, end in spans:
            kept.append(text[done:start])
            done = end
        return self.marker.join([*kept, text[done:]])


def _cuts(text: str) -> Iterator[Span]:
    """Yield the marks that Quire leaves where it has shortened a line."""
    for cut in _CUT.finditer(text):
        yield cut.start() - text.endswith("[", 0, cut.start()), cut.end()


def _occurrences(value: str, text: str, cuts: list[Span]) -> Iterator[Span]:
    """Yield where a value is, whole or with one end lost to a cut."""
    size = len(value)
    if value[:_PIECE] in text:
        at = -size
        while (at := text.find(value, at + size)) >= 0:
            yield at, at + size
        for end, _ in cuts:
            at = text.find(value[:_PIECE], max(0, end - size), end)
            if at >= 0 and value.startswith(text[at:end]):
                yield at, end
    for _, start in cuts:
        at = text.rfind(value[-_PIECE:], start, start + size)
        if at >= 0 and value.endswith(text[start : at + _PIECE]):
            yield start, at + _PIECE
