"""Finding the one passage of a file that a model means, and matching its indentation."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import accumulate, islice, pairwise

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import CUT_MARK, READ_WHOLE_LINE, clip_line, format_count

_SAMPLE_LENGTH = 100_000  # characters of a file that are enough to show its style

_BLANK = "[ \t\xa0]"
_LOOKALIKES = ("'\u2018\u2019", '"\u201c\u201d', "-\u2010\u2011\u2012\u2013\u2014\u2212")
_PATTERN_FOR = {char: f"[{re.escape(group)}]" for group in _LOOKALIKES for char in group}
_PLAIN = {ord(char): group[0] for group in _LOOKALIKES for char in group}
_PIECES = re.compile(f"{_BLANK}+|\ufffd+|.")
_FRAGMENTS = re.compile(r"\w{1,3}")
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
        spans = (_widen_to_margin(text, found, wanted) for found in _occurrences(text, pattern))
        fitting = (s for s in spans if indent_pairs(text, *s, wanted) is not None)
        found = list(islice(fitting, _MAX_LISTED + 1) if count == 1 else _drop_overlaps(fitting))
        if found and count not in (None, len(found)):
            raise _wrong_count_error(text, found, count)
        if found:
            return [Passage(start, end, exact=attempt == 0) for start, end in found]
    raise ToolError(f"oldText is not in the file. {describe_nearest(text, wanted, margin)}")


def normalise_line(line: str) -> str:
    """Return a line with one spelling for all blanks, quotes, dashes and undecodable bytes."""
    if not line.isascii():
        line = re.sub("[\ufffd\udc80-\udcff]+", "\ufffd", line.translate(_PLAIN))
    return " ".join(line.split())


def _drop_overlaps(spans: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Leave out each span that overlaps the one before."""
    last_end = 0
    for start, end in spans:
        if start >= last_end:
            yield start, end
            last_end = end


def _wrong_count_error(text: str, found: list[tuple[int, int]], count: int | None) -> ToolError:
    lines = ", ".join(str(line_number(text, start)) for start, _ in found[:_MAX_LISTED])
    lines += " and more" if len(found) > _MAX_LISTED else ""
    if count == 1:
        return ToolError(
            f"oldText occurs more than once, at lines {lines}. "
            "Add a nearby line so that it is unique, or set replace_all."
        )
    return ToolError(
        f"oldText occurs {format_count(len(found), 'time')} and not {count}, at "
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
    pieces = (_PIECES.findall(line.strip(" \t\xa0")) for line in lines)
    bodies = ["".join(map(_loose_pattern, each)) for each in pieces]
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


def _loose_pattern(piece: str) -> str:
    if piece[0] == "\ufffd":
        return "[\ufffd\udc80-\udcff]++"
    return f"{_BLANK}++" if piece[0] in " \t\xa0" else _PATTERN_FOR.get(piece, re.escape(piece))


def _occurrences(text: str, pattern: str) -> Iterator[tuple[int, int]]:
    """Yield matches, overlapping ones too, but only the first of those that end together."""
    search = re.compile(pattern).search
    at = 0
    last_end = -1
    while found := search(text, at):
        if found.end() != last_end:
            yield found.span()
        at = found.start() + 1
        last_end = found.end()


def _widen_to_margin(text: str, span: tuple[int, int], wanted: str) -> tuple[int, int]:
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


def describe_nearest(text: str, wanted: str, margin: int) -> str:
    """Return a message that shows the passage most like `wanted`, with `margin` lines around."""
    if (mark := CUT_MARK.search(wanted)) and mark[0] not in text:
        return (
            f"`{mark[0]}` stands for text that you were not shown. Use edit with a passage from "
            f"one side of it. {READ_WHOLE_LINE}"
        )
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    height = min(len(lines), wanted.strip("\n").count("\n") + 1)
    fragments = set(_FRAGMENTS.findall(wanted))
    shared = [0, *accumulate(len(fragments.intersection(_FRAGMENTS.findall(x))) for x in lines)]
    scores = {top: shared[top + height] - shared[top] for top in range(len(lines) - height + 1)}
    candidates = [top for top in nlargest(10, scores, key=scores.__getitem__) if scores[top]]
    if not candidates:
        return "Nothing in it is similar. Read the file again."

    def similarity(top: int) -> float:
        passage = "\n".join(lines[top : top + height])
        return SequenceMatcher(None, passage[:2000], wanted[:2000]).ratio()

    first = max(0, max(candidates, key=similarity) - margin)
    end = first + min(height, _MAX_SHOWN_LINES) + 2 * margin
    passage = [clip_line(line, 500) for line in lines[first:end]]
    heading = f"The nearest passage is at lines {first + 1}-{first + len(passage)}:"
    return "\n".join([heading, *passage])


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def indent_pairs(text: str, start: int, end: int, old: str) -> dict[str, str] | None:
    """Map each indentation in `old` to the one in the passage it matched.

    Return None if their shapes differ, as when a line is inside a block in only one of them.
    """
    pairs: dict[str, str] = {}
    for number, (ours, theirs) in enumerate(
        zip(old.split("\n"), text[start:end].split("\n"), strict=True)
    ):
        if not ours.strip() or (number == 0 and _text_before(text, start)):
            continue
        if pairs.setdefault(indent_of(ours), indent_of(theirs)) != indent_of(theirs):
            return None
    widths = sorted((_indent_width(ours), _indent_width(theirs)) for ours, theirs in pairs.items())
    in_order = all((a < c) == (b < d) for (a, b), (c, d) in pairwise(widths))
    return pairs if in_order else None


def reindent(text: str, start: int, end: int, old: str, new: str) -> list[str]:
    """Return the lines of `new`, indented as the passage that `old` matched is."""
    lines = new.split("\n")
    lead = _text_before(text, start)
    pairs = indent_pairs(text, start, end, old) or {}
    whole = lines[bool(lead) :]
    indents = [indent_of(line) for line in whole if line.strip() and indent_of(line)]
    # A model that quoted no indentation may not know that this line has tabs.
    unaware = not any(pairs) and lead.startswith("\t") and indents and "\t" not in new
    if not unaware and all(key == value for key, value in pairs.items()):
        return lines
    ours = _indent_step(old.split("\n")[bool(lead) :]) or _indent_step(whole)
    ours = ours or min([*indents, *filter(None, pairs), "    "], key=_indent_width)
    theirs = _indent_step(text[:_SAMPLE_LENGTH].split("\n")) or ours
    pairs = pairs or {"": ""}
    translated = (_translate_indent(x, pairs, ours, theirs) if x.strip() else x for x in whole)
    return [*lines[: bool(lead)], *translated]


def _translate_indent(line: str, pairs: dict[str, str], ours: str, theirs: str) -> str:
    indent = indent_of(line)
    width = _indent_width(indent)
    shallower = (known for known in pairs if _indent_width(known) <= width)
    anchor = max(shallower, key=_indent_width, default=min(pairs, key=len))
    levels, alignment = divmod(width - _indent_width(anchor), _indent_width(ours))
    base = pairs[anchor]
    base = base + theirs * levels if levels >= 0 else base[: len(theirs) * levels]
    return base + " " * alignment + line[len(indent) :]


def _indent_step(lines: Iterable[str]) -> str:
    """Return the usual step from one level to the next, or "" if the lines show none."""
    indents = [indent_of(line) for line in lines if line.strip()]
    steps = Counter(b[len(a) :] for a, b in pairwise(indents) if b.startswith(a) and b != a)
    del steps[" "]  # alignment, as in a block comment
    return steps.most_common(1)[0][0] if steps else ""


def _text_before(text: str, start: int) -> str:
    """Return what stands before `start` on its line."""
    return text[text.rfind("\n", 0, start) + 1 : start]


def _indent_width(indent: str) -> int:
    return len(indent.expandtabs(4))
