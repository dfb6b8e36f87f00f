"""Applying the hunks of a patch to a file's text. Lines that a hunk keeps keep their bytes."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, islice

from quire.core.errors import ToolError
from quire.core.patches import Hunk
from quire.core.text import one_line
from quire.workspace.editing import EditResult, SpanChange, apply_changes, line_end_near
from quire.workspace.passages import describe_nearest, indent_of, normalise_line, reindent
from quire.workspace.textfile import TextFile

_COMPARISONS: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip, normalise_line)
"""Ever looser ways to compare two lines."""


def apply_hunks(file: TextFile, hunks: Sequence[Hunk], margin: int) -> EditResult:
    """Apply each hunk where it first fits after the one before, or raise `ToolError`.

    A miss shows the nearest passage with `margin` lines on each side.
    """
    text = file.text
    lacks_last_end = text[-1:] not in ("", "\n")
    if lacks_last_end:
        text += line_end_near(text, len(text))
    lines = _Lines(text)
    changes: list[SpanChange] = []
    cursor = 0
    for number, hunk in enumerate(hunks, start=1):
        try:
            first, is_certain = lines.locate(hunk, cursor, margin)
        except ToolError as error:
            raise ToolError(f"Hunk {number} of {len(hunks)}: {error}") from None
        cursor = min(first + len(hunk.old), len(lines.bodies))
        changes += _hunk_changes(file, lines, hunk, first, is_certain)
    edited = apply_changes(text, changes)
    if not lacks_last_end:
        return edited
    return EditResult(re.sub(r"\r?\n\Z", "", edited.text), edited.lines, edited.exact)


class _Lines:
    """The lines of a text that ends with a line end, indexed to locate hunks."""

    def __init__(self, text: str) -> None:
        self.text = text
        lines = text.split("\n")[:-1]
        self.bodies = [line.removesuffix("\r") for line in lines]
        self.offsets = [0, *accumulate(len(line) + 1 for line in lines)]

    def locate(self, hunk: Hunk, cursor: int, margin: int) -> tuple[int, bool]:
        """Return the index of a hunk's first line, and whether it plainly belongs there."""
        below = self._find_anchors(hunk.anchors, cursor)
        if not hunk.old:
            if below is None:
                raise self._missing_anchor_error(hunk)
            is_anchored = hunk.anchors and not hunk.at_end
            return (max(below + 1, cursor) if is_anchored else len(self.bodies)), True
        if below is not None:
            start = max(below, cursor)
            if hunk.at_end:
                start = max(start, len(self.bodies) - len(hunk.old))
            matches, is_exact = self._find_matches(hunk.old, start)
            if matches:
                return matches[0], is_exact and (len(matches) == 1 or bool(hunk.anchors))
        # A hunk that is out of order, or under a wrong anchor, may still fit only one place.
        matches, _ = self._find_matches(hunk.old, 0)
        if len(matches) == 1:
            return matches[0], False
        if not matches:
            near = describe_nearest(self.text, "\n".join(hunk.old), margin)
            raise ToolError(f"its kept and removed lines are not in the file. {near}")
        if below is None:
            raise self._missing_anchor_error(hunk)
        raise ToolError(
            "its lines occur several times, but not where it says. Put the hunks in the file's "
            "order, and add nearby lines so that it fits one place."
        )

    def _find_anchors(self, anchors: Sequence[str], cursor: int) -> int | None:
        """Return the last anchor's index. One that an earlier hunk has passed still counts."""
        at = cursor
        for depth, anchor in enumerate(anchors):
            wanted = normalise_line(anchor)
            start = at + bool(depth)
            holding = [n for n, line in enumerate(self.bodies) if wanted in normalise_line(line)]
            found = [n for n in holding if normalise_line(self.bodies[n]) == wanted] or holding
            ahead = [n for n in found if n >= start]
            if not ahead and not (found and found[-1] < cursor):
                return None
            at = ahead[0] if ahead else found[-1]
        return at

    def _find_matches(self, old: list[str], start: int) -> tuple[list[int], bool]:
        """Return where the lines fit by the strictest comparison, and whether that was exact."""
        for normalise in _COMPARISONS:
            wanted = list(map(normalise, old))
            # A model takes the end of the last line for the start of an empty one.
            have = [*map(normalise, self.bodies), *[""] * (len(old) > 1)]
            last = len(have) - len(old)
            starts = (n for n in range(start, last + 1) if have[n] == wanted[0])
            if matches := [n for n in starts if have[n : n + len(old)] == wanted]:
                return matches, normalise is str
        return [], False

    def _missing_anchor_error(self, hunk: Hunk) -> ToolError:
        named = ", then ".join(f"`{one_line(anchor, 80)}`" for anchor in hunk.anchors)
        return ToolError(
            f"the file has no line {named}. After `@@`, copy a line from above the change."
        )


def _hunk_changes(
    file: TextFile, lines: _Lines, hunk: Hunk, first: int, exact: bool
) -> Iterator[SpanChange]:
    """Yield each run of removed and added lines, so that two hunks may share kept ones."""
    count = len(lines.bodies)
    new = iter(_reindent_hunk(lines, hunk, first, min(first + len(hunk.old), count)))
    at = first
    for is_kept, run in groupby(hunk.lines, lambda line: line[0] == " "):
        signs = [line[0] for line in run]
        added = list(islice(new, len(signs) - signs.count("-")))
        start = lines.offsets[at]
        at = min(at + len(signs) - signs.count("+"), count)
        if not is_kept:
            file.check_can_hold("".join(added))
            end = line_end_near(lines.text, start)
            yield SpanChange(start, lines.offsets[at], "".join(line + end for line in added), exact)


def _reindent_hunk(lines: _Lines, hunk: Hunk, first: int, stop: int) -> list[str]:
    """Return a hunk's new lines, in the file's indentation if the hunk has another."""
    quoted = [line for line in hunk.lines if line[0] != "+"][: stop - first]
    # A kept line that lacks its leading blank says nothing of how the added ones are indented.
    if all(
        indent_of(theirs) in (indent_of(ours[1:]), indent_of(ours) if ours[0] == " " else None)
        for ours, theirs in zip(quoted, lines.bodies[first:stop], strict=True)
        if ours[1:].strip()
    ):
        return hunk.new
    old = "\n".join(line[1:] for line in quoted)
    start = lines.offsets[first]
    end = lines.offsets[stop] - 1
    return reindent(lines.text, start, end, old, "\n".join(hunk.new))
