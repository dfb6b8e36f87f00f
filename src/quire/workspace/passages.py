"""Finding the one passage of a file that a model means."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import accumulate, islice

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import clip_line, counted
from quire.workspace.indentation import indent_of, indent_pairs

_BLANK = "[ \t\xa0]"
_ALIKE = ("'\u2018\u2019", '"\u201c\u201d', "-\u2010\u2011\u2012\u2013\u2014\u2212")
_PATTERN_FOR = {char: f"[{re.escape(group)}]" for group in _ALIKE for char in group}
_PLAIN = {ord(char): group[0] for group in _ALIKE for char in group}
_PIECES = re.compile(f"{_BLANK}+|\ufffd+|.")
_SYLLABLES = re.compile(r"\w{1,3}")
_MAX_SHOWN_LINES = 40
_MAX_LISTED = 8


class Passage(Record, frozen=True):
    """A span of the text. It has as many lines as the text that was looked for."""

    start: int
    end: int
    exact: bool


def locate(text: str, wanted: str, count: int | None, margin: int) -> list[Passage]:
    """Find `wanted`, which has LF line ends: exactly, or else loosely.

    It must occur `count` times, or with None at least once. A miss shows the nearest passage
    with `margin` lines on each side.
    """
    if not wanted:
        raise ToolError("oldText is empty. Quote the text to replace, or use `write`.")
    for attempt, pattern in enumerate(_patterns(wanted)):
        spans = (_with_indent(text, found, wanted) for found in _occurrences(text, pattern))
        fitting = (s for s in spans if indent_pairs(text, *s, wanted) is not None)
        found = list(islice(fitting, _MAX_LISTED + 1) if count == 1 else _apart(fitting))
        if found and count not in (None, len(found)):
            raise _miscounted(text, found, count)
        if found:
            return [Passage(start, end, exact=attempt == 0) for start, end in found]
    raise ToolError(f"oldText is not in the file. {nearest(text, wanted, margin)}")


def plain_line(line: str) -> str:
    """Return a line with one spelling for all blanks, quotes, dashes and undecodable bytes."""
    if not line.isascii():
        line = re.sub("[\ufffd\udc80-\udcff]+", "\ufffd", line.translate(_PLAIN))
    return " ".join(line.split())


def _apart(spans: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Leave out each span that overlaps the one before."""
    last_end = 0
    for start, end in spans:
        if start >= last_end:
            yield start, end
            last_end = end


def _miscounted(text: str, found: list[tuple[int, int]], count: int | None) -> ToolError:
    lines = ", ".join(str(line_number(text, start)) for start, _ in found[:_MAX_LISTED])
    lines += " and more" if len(found) > _MAX_LISTED else ""
    if count == 1:
        return ToolError(
            f"oldText occurs more than once, at lines {lines}. "
            "Add a nearby line so that it is unique, or set replace_all."
        )
    return ToolError(
        f"oldText occurs {counted(len(found), 'time')} and not {count}, at "
        f"line{'s' * (len(found) > 1)} {lines}. Correct the number, or oldText."
    )


def line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _patterns(wanted: str) -> Iterator[str]:
    """Yield ever looser patterns: exact, then any blanks and quotes, then any indentation."""
    lines = wanted.split("\n")
    yield r"\r?\n".join(map(re.escape, lines))
    if not wanted.strip():
        return
    bodies = ["".join(map(_loose, _PIECES.findall(line.strip(" \t\xa0")))) for line in lines]
    line_end = rf"{_BLANK}*+\r?\n"
    indents = [re.escape(indent_of(line)) if line.strip() else "" for line in lines]
    # A loose match may not begin or end inside a word or a number.
    opening = r"(?<!\w)" if re.match(r"\w", wanted) else ""
    closing = r"(?!\w)" if re.match(r"\w", wanted[-1]) else ""
    if lines[-1] != lines[-1].rstrip():
        closing = rf"(?:{_BLANK}++|(?=\r?\n|\Z))"
    yield opening + line_end.join(map(str.__add__, indents, bodies)) + closing
    opening = rf"(?m:^){_BLANK}*+" if indents[0] else opening
    rest = "".join(line_end + (f"{_BLANK}*+" if body else "") + body for body in bodies[1:])
    yield opening + bodies[0] + rest + closing


def _loose(piece: str) -> str:
    if piece[0] == "\ufffd":
        return "[\ufffd\udc80-\udcff]++"
    return f"{_BLANK}++" if piece[0] in " \t\xa0" else _PATTERN_FOR.get(piece, re.escape(piece))


def _occurrences(text: str, pattern: str) -> Iterator[tuple[int, int]]:
    """Yield matches, overlapping ones too, but only the first of those that end together."""
    search, at, last_end = re.compile(pattern).search, 0, -1
    while found := search(text, at):
        if found.end() != last_end:
            yield found.span()
        at, last_end = found.start() + 1, found.end()


def _with_indent(text: str, span: tuple[int, int], wanted: str) -> tuple[int, int]:
    """Widen a span to the margin, if `wanted` is indented or counts from its first line."""
    start, end = span
    margin = text.rfind("\n", 0, start) + 1
    if text[margin:start].strip(" \t") or not wanted.partition("\n")[0].strip():
        return span
    if indent_of(wanted):
        return margin, end
    pairs = indent_pairs(text, start, end, wanted) or {}
    is_shifted = any(ours != theirs for ours, theirs in pairs.items())
    return (margin, end) if is_shifted and indent_pairs(text, margin, end, wanted) else span


def nearest(text: str, wanted: str, margin: int) -> str:
    """Return words that show the passage most like `wanted`, with `margin` lines around it."""
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    height = min(len(lines), wanted.strip("\n").count("\n") + 1)
    syllables = set(_SYLLABLES.findall(wanted))
    shared = [0, *accumulate(len(syllables.intersection(_SYLLABLES.findall(x))) for x in lines)]
    scores = {top: shared[top + height] - shared[top] for top in range(len(lines) - height + 1)}
    candidates = [top for top in nlargest(10, scores, key=scores.__getitem__) if scores[top]]
    if not candidates:
        return "Nothing in it is similar. Read the file again."

    def likeness(top: int) -> float:
        passage = "\n".join(lines[top : top + height])
        return SequenceMatcher(None, passage[:2000], wanted[:2000]).ratio()

    first = max(0, max(candidates, key=likeness) - margin)
    passage = [
        clip_line(line, 500) for line in lines[first:][: min(height, _MAX_SHOWN_LINES) + 2 * margin]
    ]
    heading = f"The nearest passage is at lines {first + 1}-{first + len(passage)}:"
    return "\n".join([heading, *passage])
