"""Fitting the code blocks of a reply into the files that they rewrite, in whole or in part."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import groupby, pairwise, takewhile

_BLOCK = re.compile(r"^ {0,3}```[^\n`]*\n(.*?)^ {0,3}```", re.DOTALL | re.MULTILINE)
_ELISION = re.compile(r"\W*(\.\.\.|…|(the )?rest of|unchanged|same as)", re.IGNORECASE)
_SAME_LINE = 0.6
_SAME_CODE = 0.3


def rewrites(reply: str, files: Mapping[str, str]) -> dict[str, str]:
    """Return the new text of each file that a block changes. Of several blocks, the last counts.

    A block belongs to the file that it resembles most, and to none if it resembles none.
    """
    changed = {}
    for block in _BLOCK.findall(reply):
        scores = {path: _resemblance(block, text) for path, text in files.items()}
        path = max(scores, key=scores.__getitem__, default=None)
        if path is not None and scores[path] >= _SAME_CODE:
            text = fitted(block, files[path])
            if text.split() != files[path].split():
                changed[path] = text
    return changed


def fitted(block: str, text: str) -> str:
    """Put a block in place of the lines that it stands for. What it passes over is kept."""
    old, new = text.splitlines(), block.strip("\n").splitlines()
    pairs = _pairs(old, new)
    if not pairs:
        return text
    first_old, first_new = pairs[0]
    missing = _indent(old[first_old]).removesuffix(_indent(new[first_new]))
    if _indent(old[first_old]).endswith(_indent(new[first_new])):
        new = [missing + line if line.strip() else line for line in new]
    head = [line for line in new[:first_new] if not _ELISION.match(line)]
    lines = [*old[: first_old - _replaced(old[:first_old][::-1], head[::-1])], *head]
    for (at_old, at_new), (next_old, next_new) in pairwise(pairs):
        lines += [new[at_new], *_between(old[at_old + 1 : next_old], new[at_new + 1 : next_new])]
    last_old, last_new = pairs[-1]
    tail = [line for line in new[last_new + 1 :] if not _ELISION.match(line)]
    rest = old[last_old + 1 :]
    lines += [new[last_new], *tail, *rest[_replaced(rest, tail) :]]
    return "\n".join(lines) + "\n" * text.endswith("\n")


def _pairs(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Match the lines that are the same but for blanks, or failing that the two most alike."""
    old, new = [line.strip() for line in old], [line.strip() for line in new]
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    pairs = [(a + n, b + n) for a, b, size in blocks for n in range(size) if old[a + n]]
    if any(re.search(r"\w", old[at]) for at, _ in pairs):
        return pairs
    alike = ((_alike(a, b), (i, j)) for i, a in enumerate(old) for j, b in enumerate(new))
    score, pair = max(alike, default=(0, (0, 0)))
    return [pair] if score >= _SAME_LINE else []


def _between(old: list[str], new: list[str]) -> list[str]:
    """Choose between two matched lines. Paragraphs that a block leaves out were only skipped."""
    written = [line for line in new if line.strip() and not _ELISION.match(line)]
    is_elided = any(map(_ELISION.match, new))
    if not (is_elided or _paragraphs(old) > max(1, _paragraphs(new)) or not written):
        return new
    if not written:
        return old if is_elided or not all(map(str.strip, old)) else new
    pairs = _pairs(old, written)
    return fitted("\n".join(written), "\n".join(old) + "\n").splitlines() if pairs else new


def _paragraphs(lines: list[str]) -> int:
    return sum(has_text for has_text, _ in groupby(lines, key=lambda line: bool(line.strip())))


def _replaced(old: list[str], new: list[str]) -> int:
    """Count the old lines that go for new ones at an edge. A blank line ends them."""
    return min(len(list(takewhile(str.strip, lines))) for lines in (old, new))


def _resemblance(block: str, text: str) -> float:
    """Return the share of a block's lines that are in a text, or nearly so."""
    known = text.splitlines()
    lines = [line for line in block.splitlines() if re.search(r"\w", line)]
    best = (max((_alike(line, other) for other in known), default=0) for line in lines)
    return sum(score for score in best if score >= _SAME_LINE) / max(1, len(lines))


def _alike(one: str, other: str) -> float:
    matcher = SequenceMatcher(None, one.strip(), other.strip())
    is_possible = one.strip() and matcher.quick_ratio() >= _SAME_LINE
    return matcher.ratio() if is_possible else 0


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
