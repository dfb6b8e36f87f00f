"""Fitting the code blocks of a reply into the files that they rewrite, in whole or in part."""

import re
from collections import Counter
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import groupby, pairwise, takewhile

_BLOCK = re.compile(r"^ {0,3}```[^\n`]*\n(.*?)^ {0,3}```", re.DOTALL | re.MULTILINE)
_ELISION = re.compile(r"\W*(\.\.\.|…|(the )?rest of|unchanged|same as)", re.IGNORECASE)
_DEFINITION = re.compile(
    r"(?:\s*(?!\s|end )(?:[\w()*]+ )*(?:def|class|function|subroutine|fn) "
    r"|\w[\w *&:]*[ *&:](?=\w+ ?\([^;]*$))(\w+)",  # the second is C's
    re.IGNORECASE,
)
_MIN_LINE_SIMILARITY = 0.6
_MIN_BLOCK_SIMILARITY = 0.3


def find_rewrites(reply: str, files: Mapping[str, str]) -> dict[str, str]:
    """Return the new text of each file that a block changes. Of several blocks, the last counts.

    A block belongs to the file that it resembles most, and to none if it resembles none.
    """
    changed = {}
    for block in _BLOCK.findall(reply):
        scores = {path: _block_similarity(block, text) for path, text in files.items()}
        path = max(scores, key=scores.__getitem__, default=None)
        if path is not None and scores[path] >= _MIN_BLOCK_SIMILARITY:
            text = apply_block(block, files[path])
            if text.split() != files[path].split():
                changed[path] = text
    return changed


def apply_block(block: str, text: str) -> str:
    """Put a block in place of the lines that it stands for. What it passes over is kept.

    The text is returned as it is if a definition would be lost or doubled.
    """
    old = text.splitlines()
    lines = _merge(old, block.strip("\n").splitlines())
    before, after = (Counter(filter(None, map(defined_name, each))) for each in (old, lines))
    if any(after[name] != count for name, count in before.items()):
        return text
    return "\n".join(lines) + "\n" * text.endswith("\n")


def _merge(old: list[str], new: list[str]) -> list[str]:
    """Return the old lines with the new ones merged in at the places that they match."""
    if not (pairs := _match_lines(old, new)):
        return old
    first_old, first_new = pairs[0]
    if (indent := _indent(old[first_old])).endswith(own := _indent(new[first_new])):
        new = [indent.removesuffix(own) + line if line.strip() else line for line in new]
    head = [line for line in new[:first_new] if not _ELISION.match(line)]
    lines = [*old[: first_old - _count_replaced(old[:first_old][::-1], head[::-1])], *head]
    for (at_old, at_new), (next_old, next_new) in pairwise(pairs):
        lines += [new[at_new], *_fill_gap(old[at_old + 1 : next_old], new[at_new + 1 : next_new])]
    last_old, last_new = pairs[-1]
    tail = [line for line in new[last_new + 1 :] if not _ELISION.match(line)]
    rest = old[last_old + 1 :]
    repeated = next((n for n in range(len(tail)) if _is_repeat(tail[n:], rest)), len(tail))
    is_whole = tail == new[last_new + 1 :]
    tail = tail[:repeated]
    gone = _count_replaced(rest, tail)
    header = next(filter(defined_name, reversed(new[: last_new + 1])), "")
    if header.rstrip().endswith(":") and tail and is_whole:
        gone = _body_length(rest, header)  # no closing line marks the end of such a function
    return [*lines, new[last_new], *tail, *rest[gone:]]


def _match_lines(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Match definitions by name and then lines that are the same, or else the two most alike."""
    places = {name: at for at, name in enumerate(map(defined_name, old)) if name}
    anchors: list[tuple[int, int]] = []
    for at, name in enumerate(map(defined_name, new)):
        if name in places and (not anchors or places[name] > anchors[-1][0]):
            anchors.append((places[name], at))
    pairs = []
    for (i, j), (next_i, next_j) in pairwise([(-1, -1), *anchors, (len(old), len(new))]):
        same = _match_equal_lines(old[i + 1 : next_i], new[j + 1 : next_j], bool(anchors))
        pairs += [*((i + 1 + a, j + 1 + b) for a, b in same), (next_i, next_j)]
    if any(re.search(r"\w", old[at]) for at, _ in pairs[:-1]):
        return pairs[:-1]
    alike = ((_line_similarity(a, b), (i, j)) for i, a in enumerate(old) for j, b in enumerate(new))
    score, pair = max(alike, default=(0, (0, 0)))
    return [pair] if score else []


def _match_equal_lines(old: list[str], new: list[str], is_named: bool) -> list[tuple[int, int]]:
    """Match lines, ignoring outer blanks. If the block names functions, others are skipped."""
    old = list(takewhile(lambda line: not defined_name(line), old)) if is_named else old
    old = [line.strip() for line in old]
    new = [line.strip() for line in new]
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return [(a + n, b + n) for a, b, size in blocks for n in range(size) if old[a + n]]


def _fill_gap(old: list[str], new: list[str]) -> list[str]:
    """Choose the lines between two matched ones. Paragraphs that a block omits are kept."""
    written = [line for line in new if line.strip() and not _ELISION.match(line)]
    if not written:
        is_skipped = any(map(_ELISION.match, new)) or not all(map(str.strip, old))
        return old if is_skipped else new
    if (end := next((at for at, line in enumerate(old) if defined_name(line)), None)) is not None:
        blanks = len(list(takewhile(lambda line: not line.strip(), old[:end][::-1])))
        return [*written, *old[end - blanks :]]
    is_part = any(map(_ELISION.match, new)) or _count_paragraphs(old) > _count_paragraphs(new)
    return _merge(old, written) if is_part and _match_lines(old, written) else new


def _count_paragraphs(lines: list[str]) -> int:
    return sum(has_text for has_text, _ in groupby(lines, key=lambda line: bool(line.strip())))


def _count_replaced(old: list[str], new: list[str]) -> int:
    """Count the old lines at an edge that the new ones resemble. Other new lines are added."""
    return len(list(takewhile(lambda pair: _line_similarity(*pair), zip(old, new, strict=False))))


def _is_repeat(end: list[str], rest: list[str]) -> bool:
    """Tell whether a block ends with a paragraph that the file has further on."""
    text = "\n".join(end).strip()
    return not end[0].strip() and bool(text) and text in "\n".join(rest)


def _body_length(lines: list[str], header: str) -> int:
    inside = takewhile(lambda line: not line.strip() or _indent(line) > _indent(header), lines)
    return max((at for at, line in enumerate(inside, 1) if line.strip()), default=0)


def _block_similarity(block: str, text: str) -> float:
    """Return the share of a block's lines that are in a text, or nearly so."""
    known = text.splitlines()
    lines = [line for line in block.splitlines() if re.search(r"\w", line)]
    best = (max((_line_similarity(line, other) for other in known), default=0) for line in lines)
    return sum(best) / max(1, len(lines))


def _line_similarity(one: str, other: str) -> float:
    """Return the similarity of two lines, or 0 if it is below the threshold."""
    matcher = SequenceMatcher(None, one.strip(), other.strip())
    is_possible = one.strip() and matcher.quick_ratio() >= _MIN_LINE_SIMILARITY
    ratio = matcher.ratio() if is_possible else 0
    return ratio if ratio >= _MIN_LINE_SIMILARITY else 0


def defined_name(line: str) -> str:
    """Return the name of the function or class that a line begins, or nothing."""
    found = _DEFINITION.match(line[:200])
    return found[1] if found else ""


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
