"""Changing parts of a valid JSON text, so that all other parts keep their spelling."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise, repeat
from typing import Any

from quire.core.records import Record

_DECODER = json.JSONDecoder()
_START = re.compile(r"[^\s,:]")
_OPENING = re.compile(r'\s*\{(?:[ \t]*(\r?\n)\s*?([ \t]*)|\s*)"[^"]*"\s*:( ?)')


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where an array's items are, or an object's keys and values in turn."""
    end = len(text) - len(text.lstrip()) + 1
    while (found := _START.search(text, end)) and found[0] not in "]}":
        end = _DECODER.raw_decode(text, found.start())[1]
        yield found.start(), end


def _member_spans(text: str) -> dict[str, tuple[int, int]]:
    spans = _spans(text)
    return {json.loads(text[a:b]): value for (a, b), value in zip(spans, spans, strict=True)}


def items_of(array: str) -> list[str]:
    return [array[start:end] for start, end in _spans(array)]


def members_of(text: str) -> dict[str, str]:
    return {key: text[start:end] for key, (start, end) in _member_spans(text).items()}


def with_members(text: str, values: Mapping[str, str]) -> str:
    """Return an object with other texts for those of the values that it has."""
    for key, (start, end) in sorted(_member_spans(text).items(), key=lambda each: -each[1][0]):
        if key in values:
            text = text[:start] + values[key] + text[end:]
    return text


class JsonStyle(Record, frozen=True):
    """How a file writes JSON. `line_end` is empty if it is all on one line."""

    line_end: str
    indent: str
    space: str
    is_ascii: bool

    @classmethod
    def of(cls, text: str) -> "JsonStyle":
        """Tell the style from the start of an object."""
        opening = _OPENING.match(text)
        line_end, indent, space = opening.groups("") if opening else ("", "", "")
        escapes = text.isascii() and re.search(r"(?<!\\)\\u(?!00[0-7])[0-9a-fA-F]{4}", text)
        return cls(line_end, indent, space, bool(escapes))

    def dump(self, value: Any, depth: int = 0) -> str:
        indent = self.indent if self.line_end else None
        marks = ("," if self.line_end else f",{self.space}", f":{self.space}")
        text = json.dumps(value, indent=indent, separators=marks, ensure_ascii=self.is_ascii)
        return text.replace("\n", self.line_end + self.indent * depth)

    def with_items(self, array: str, items: Sequence[str], depth: int) -> str:
        """Return an array with other items, spaced as its own were."""
        spans = list(_spans(array))
        if not (spans and items):
            return self.with_items(self.dump([0], depth), items, depth) if items else "[]"
        opening, closing = array[: spans[0][0]], array[spans[-1][1] :]
        gaps = [array[end:start] for (_, end), (start, _) in pairwise(spans)]
        usual = gaps[-1] if gaps else "," + (opening[1:] or self.space)
        leads = chain([opening], gaps, repeat(usual))
        return "".join(map(str.__add__, leads, items)) + closing
