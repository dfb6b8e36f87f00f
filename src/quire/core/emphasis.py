"""Telling Markdown's emphasis from the `*` and `_` of names, patterns and formulas.

Models often write `__init__.py`, `a*b*c` or `*.f90` outside a code span, where CommonMark takes
the marks for emphasis and drops them. Here emphasis must begin and end with whole words.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt

_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("reference")

_PIECE = re.compile(
    r"""(?mx)
      \\. | (?P<ticks>`++)(?s:.*?)(?<!`)(?P=ticks)(?!`) | `++    # an escape, or code
    | <[A-Za-z][\w+.-]*[:@][^\s<>]*>                             # an autolink
    | ^[ \t>]*+\*(?=\s) | (?<!\S)\*++(?!\S)                      # a bullet, or an operator
    | (?<=[^\W_])_++(?=[^\W_])                                   # inside snake_case
    | (?P<name>
        (?<!\w)__[^\W_]\w*__(?!\w)                               # __init__
      | (?<!\*)\*\*?(?:args|kwargs|kwds|kw)\b(?!\*)              # **kwargs
      | \(\*++\w++\)                                             # (*pointer)
      | \*\.\* | \*_\w*+\.\w | _\*(?!\*)                         # patterns of names
      | /\*\*/ | \*\*/[\w.-]++/\*\*                              # and of folders
      )
    | (?P<marks>\*++|_++)
    """
)
_MAX_EXAMINED = 2_000
_CELL = re.compile(r"(?<=[^\\]\|)")
_BEFORE_OPENING = re.compile(r"(?<![A-Za-z0-9)\].\\^=])")
_AFTER_CLOSING = re.compile(r"(?![A-Za-z0-9(]|\.\w)")


def escape_literal_marks(source: str) -> str:
    """Return Markdown with a backslash before each `*` and `_` that would pass for emphasis.

    Code stays as it is, and so does a block in which a parser finds no emphasis.
    """
    if "*" not in source and "_" not in source:
        return source
    lines = re.split(r"\r\n?|\n", source)
    blocks = {
        (token.map[0], token.map[1]): before.type in ("th_open", "td_open")
        for before, token in pairwise(_PARSER.parse(source))
        if token.map and any(each.tag in ("em", "strong") for each in token.children or ())
    }
    for (start, end), is_row in blocks.items():
        text = "\n".join(lines[start:end])
        escaped = "".join(map(_escape_block, _CELL.split(text) if is_row else [text]))
        lines[start:end] = escaped.split("\n")
    return "\n".join(lines)


def _escape_block(text: str) -> str:
    literal = set(_literal_marks(text))
    return "".join(f"\\{each}" if at in literal else each for at, each in enumerate(text))


def _literal_marks(text: str) -> Iterator[int]:
    """Yield the position of each mark that has no partner with which it makes emphasis."""
    unclosed: dict[str, list[int]] = {"*": [], "_": []}
    for piece in _PIECE.finditer(text):
        start, end = piece.span()
        if piece["name"]:
            yield from (at for at in range(start, end) if text[at] in unclosed)
        elif piece["marks"]:
            opened = unclosed[text[start]]
            if opened and _can_close(text, opened[-1] + 1, start, end):
                count = min(len(opened), end - start)
                del opened[-count:]
                yield from range(start, end - count)
            elif _can_open(text, start, end):
                opened += range(start, end)
            else:
                yield from range(start, end)
    yield from unclosed["*"] + unclosed["_"]


def _can_open(text: str, start: int, end: int) -> bool:
    """Tell whether marks stand at the start of a word, and not of a pattern such as `*.c`."""
    is_single = end - start == 1
    if is_single and text.endswith("/", 0, start):
        return False
    not_next = r"\s|$|/\*|[,;)]" + (r"|[./]" if is_single else "")
    return bool(_BEFORE_OPENING.match(text, start)) and not re.compile(not_next).match(text, end)


def _can_close(text: str, opened: int, start: int, end: int) -> bool:
    """Tell whether marks stand at the end of the words that begin at `opened`."""
    words = text[max(opened, start - _MAX_EXAMINED) : start]
    if not words or words[-1].isspace():
        return False
    if end - start > 1:
        is_start_of_word = (words + text[end : end + 1]).isalpha()
        return is_start_of_word or bool(_AFTER_CLOSING.match(text, end))
    is_pattern = words.endswith(("/", "-")) or text.startswith("_/", start)
    is_in_brackets = words.count("(") > words.count(")")
    return not (is_pattern or is_in_brackets) and bool(_AFTER_CLOSING.match(text, end))
