"""A unified diff as numbered rows, with the words that changed marked."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.core.text import Span

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_TOKEN = re.compile(r"\w+|\s+|.")
_KINDS: dict[str, Literal["same", "removed", "added"]] = {" ": "same", "-": "removed", "+": "added"}
_FILE_NOTES = ("Binary files", "rename from", "new mode", "deleted file", "Not shown")
_MAX_MARKED_LENGTH = 500
_MIN_SIMILARITY = 0.4


class DiffRow(Record, frozen=True):
    """One row of a displayed diff. A `gap` stands between hunks.

    `number` is in the old file for a removed line, and otherwise in the new.
    """

    kind: Literal["file", "gap", "same", "removed", "added"]
    text: str = ""
    number: int | None = None
    marks: tuple[Span, ...] = ()


def diff_rows(diff: str) -> Iterator[DiffRow]:
    """Parse bare hunks, or a patch from git, whose files each get a `file` row."""
    for changed, group in groupby(_parse_rows(diff), lambda row: row.kind in ("removed", "added")):
        rows = list(group)
        yield from _mark_changes(rows) if changed else rows


def _parse_rows(diff: str) -> Iterator[DiffRow]:
    old = new = lines_left = 0
    after_hunk = False
    for line in diff.split("\n"):
        sign = line[:1]
        text = line[1:].removesuffix("\r")
        if lines_left > 0 and sign in _KINDS:
            yield DiffRow(_KINDS[sign], text, old if sign == "-" else new)
            old += sign != "+"
            new += sign != "-"
            lines_left -= 2 if sign == " " else 1
        elif hunk := _HUNK.match(line):
            old, old_count, new, new_count = map(int, hunk.groups("1"))
            lines_left = old_count + new_count
            if after_hunk:
                yield DiffRow("gap")
            after_hunk = True
        elif line.startswith("diff --git "):
            after_hunk = False
            yield DiffRow("file", re.split(r' "?b/', line)[-1].removesuffix('"'))
        elif line.startswith(_FILE_NOTES):
            yield DiffRow("gap", line)


def _mark_changes(rows: list[DiffRow]) -> list[DiffRow]:
    """Mark the words that differ between each removed line and the added line in its place."""
    removed = [at for at, row in enumerate(rows) if row.kind == "removed"]
    added = [at for at, row in enumerate(rows) if row.kind == "added"]
    for old, new in zip(removed, added, strict=False):
        before, after = _changed_words(rows[old].text, rows[new].text)
        rows[old] = replace(rows[old], marks=before)
        rows[new] = replace(rows[new], marks=after)
    return rows


def _changed_words(old: str, new: str) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """Return the spans that differ in two lines, or none if the lines have little in common."""
    from difflib import SequenceMatcher

    if max(len(old), len(new)) > _MAX_MARKED_LENGTH:
        return (), ()
    before = _TOKEN.findall(old)
    after = _TOKEN.findall(new)
    matcher = SequenceMatcher(None, before, after, autojunk=False)
    if matcher.ratio() < _MIN_SIMILARITY:
        return (), ()
    changes = [ends for tag, *ends in matcher.get_opcodes() if tag != "equal"]
    return (
        tuple(_span(before, start, end) for start, end, _, _ in changes if start < end),
        tuple(_span(after, start, end) for _, _, start, end in changes if start < end),
    )


def _span(tokens: list[str], start: int, end: int) -> Span:
    return sum(map(len, tokens[:start])), sum(map(len, tokens[:end]))
