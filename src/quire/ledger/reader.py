"""Reading a ledger: its header, the tree of its entries, and one branch of that tree."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, get_args

import msgspec

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import KB, format_count, format_list
from quire.ledger.entries import FORMAT_VERSION, Entry, Header, KnownEntry, Unrecognised
from quire.storage.reading import parse_json
from quire.storage.spilling import SpillingDict


class EntryLocation(Record, frozen=True, gc=False):
    """The position of an entry, in the tree and in the file."""

    parent: str | None
    offset: int
    length: int


class _EntryLink(msgspec.Struct):
    id: str
    parent: str | None = None
    at: str = ""
    kind: Any = None


_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_KINDS = tuple(each.__struct_config__.tag for each in get_args(KnownEntry))
_decode_link = msgspec.json.Decoder(_EntryLink).decode

_STRETCH_BYTES = 64 * KB
_MESSAGE_START = b'{"kind":"message"'
_BRANCH_MARK = b'{"kind":"branch"'
_ASCII = bytes(range(128))


@cache
def _entry_decoder() -> msgspec.json.Decoder[KnownEntry]:
    """Build the decoder on first use, since a new session reads no entry."""
    return msgspec.json.Decoder(KnownEntry)


class LedgerReader:
    """An index of one ledger file. It holds offsets and reads entries when asked.

    The active branch runs from the root to the last entry in the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        locations: dict[str, EntryLocation] = {}
        self.leaf: str | None = None
        self._damaged_lines: list[int] = []
        self._unreadable_ids: set[str] = set()
        with path.open("rb") as file:
            self.header = parse_header(file.readline(), path)
            offset = file.tell()
            for number, line in enumerate(file, start=2):
                self._index_line(locations, line, number, offset)
                offset += len(line)
        self.locations = SpillingDict(locations)

    @property
    def end(self) -> int:
        """The offset at which the last entry ends."""
        last = self.locations[self.leaf] if self.leaf else EntryLocation(None, 0, 0)
        return last.offset + last.length

    @property
    def warnings(self) -> list[str]:
        """A warning for each kind of line that had to be skipped."""
        found = []
        if self._damaged_lines:
            found.append(
                f"Skipped {format_count(len(self._damaged_lines), 'damaged line')} in {self.path}, "
                f"starting at line {self._damaged_lines[0]}. The rest of the session was loaded."
            )
        if self._unreadable_ids:
            ids = format_list(sorted(self._unreadable_ids), 3)
            found.append(
                f"Skipped what {self.path} has under the ids {ids}: "
                "it is damaged, or from a newer Quire."
            )
        return found

    def _index_line(
        self, locations: dict[str, EntryLocation], line: bytes, number: int, offset: int
    ) -> None:
        if b"\0" not in line:
            if not self._index_entry(locations, line, offset) and line.strip():
                self._damaged_lines.append(number)
            return
        # A crash can leave NULs in place of lost blocks, with a valid entry on either side.
        self._damaged_lines.append(number)
        for piece in re.finditer(rb"[^\0]+", line):
            self._index_entry(locations, piece[0], offset + piece.start())

    def _index_entry(self, locations: dict[str, EntryLocation], line: bytes, offset: int) -> bool:
        """Add a line to the index, and tell whether it could be read."""
        try:
            link = _decode_link(line)
        except _DECODE_ERRORS:
            return False
        if link.id not in locations:
            # An entry whose parent was lost follows the last one that survived.
            is_linked = link.parent is None or link.parent in locations
            parent = link.parent if is_linked else self.leaf
            locations[link.id] = EntryLocation(parent, offset, len(line))
            self.leaf = link.id
        return True

    def locations_back(self, leaf: str | None = None) -> Iterator[tuple[str, EntryLocation]]:
        """Yield each id and place from `leaf` to the root, by default along the active branch."""
        if leaf is not None and leaf not in self.locations:
            raise UsageError(
                f"Session {self.header.id} has no entry `{leaf}`. "
                f"`quire session show {self.header.id} --all` lists its entries."
            )
        wanted = leaf or self.leaf
        for entry_id, location in self.locations.newest_first():  # a parent is older than its child
            if entry_id == wanted:
                yield entry_id, location
                wanted = location.parent

    def lineage(self, leaf: str | None = None) -> list[str]:
        """Return the ids from the root to `leaf`."""
        return [entry_id for entry_id, _ in self.locations_back(leaf)][::-1]

    def lines(self, ids: Iterable[str]) -> Iterator[bytes]:
        """Yield entries exactly as they were written."""
        return self._lines_at(map(self.locations.__getitem__, ids))

    def entries(self, ids: Iterable[str]) -> Iterator[Entry]:
        return self._entries_at(map(self.locations.__getitem__, ids))

    def branch(self) -> Iterator[Entry]:
        """Yield the active branch, oldest entry first."""
        return self._entries_at([location for _, location in self.locations_back()][::-1])

    def branch_back(self, leaf: str | None = None) -> Iterator[Entry]:
        """Yield a branch newest entry first, which takes no memory."""
        return self._entries_at(location for _, location in self.locations_back(leaf))

    def every_entry(self) -> Iterator[Entry]:
        """Yield the entries of all branches, in the order in which they were written."""
        return self._entries_at(location for _, location in self.locations.oldest_first())

    def stretches_with(self, words: Collection[str]) -> Iterator[list[Entry]]:
        """Yield runs of entries, with at least each step whose JSON holds these casefolded words.

        The last run comes first, and each is in file order. A step is a message and what follows
        it, up to the next. The stretches of the file that lack a word are not decoded, which makes
        this much quicker than `every_entry`.
        """
        needles = [word.encode(errors="replace") for word in sorted(words, key=len, reverse=True)]
        for stretch in self._stretches_back():
            folded = _casefold(stretch)
            # After a switch of branch, a result may be far from its call.
            if all(needle in folded for needle in needles) or _BRANCH_MARK in stretch:
                entries = []
                for line in stretch.replace(b"\0", b"\n").split(b"\n"):
                    with suppress(*_DECODE_ERRORS):
                        entries.append(parse_entry(line))
                yield entries

    def _stretches_back(self) -> Iterator[bytes]:
        """Yield the lines after the header from the end, in stretches that start at a message."""
        with self.path.open("rb") as file:
            first = len(file.readline())
            end = file.seek(0, os.SEEK_END)
            size = _STRETCH_BYTES
            while end - size > first:
                file.seek(end - size)
                data = file.read(size)
                if start := data.find(b"\n" + _MESSAGE_START) + 1:
                    yield data[start:]
                    end -= size - start
                size = _STRETCH_BYTES if start else 2 * size
            file.seek(first)
            yield file.read(end - first)

    def _lines_at(self, locations: Iterable[EntryLocation]) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for location in locations:
                file.seek(location.offset)
                yield file.read(location.length).rstrip()

    def _entries_at(self, locations: Iterable[EntryLocation]) -> Iterator[Entry]:
        for line in self._lines_at(locations):
            entry = parse_entry(line)
            if isinstance(entry, Unrecognised) and _decode_link(line).kind in _KINDS:
                self._unreadable_ids.add(entry.id)
            yield entry


def _casefold(data: bytes) -> bytes:
    """Fold the case of UTF-8 text. It is decoded only if a letter beyond ASCII would change."""
    rest = "" if data.isascii() else data.translate(None, _ASCII).decode(errors="replace")
    if rest == rest.casefold():
        return data.lower()
    return data.decode(errors="replace").casefold().encode()


def parse_entry(line: bytes) -> Entry:
    """Decode one line that is known to hold an id."""
    try:
        entry: Entry = _entry_decoder().decode(line)
    except _DECODE_ERRORS:
        link = _decode_link(line)
        return Unrecognised(id=link.id, parent=link.parent, at=link.at)
    return entry


def parse_header(line: bytes, path: Path) -> Header:
    """Decode a first line, refusing a format that this version would misread."""
    with suppress(ValueError):
        fields = parse_json(line, dict[str, Any])
        version = fields.get("version")
        if fields.get("kind") == "quireSession" and type(version) is int:
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has session format {version}, and this Quire reads up to "
                    f"{FORMAT_VERSION}. Upgrade Quire to open it. The file is unchanged."
                )
            return msgspec.convert(fields, Header)
    raise UsageError(
        f"{path} does not start with a Quire session header. Restore its first line from a "
        "backup, or start a new session."
    )
