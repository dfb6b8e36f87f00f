"""Small, pure helpers for text that people and models read."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TypeVar, cast

from quire.core.patterns import lazy_pattern

_T = TypeVar("_T")

KB = 1024
MB = 1024 * KB

# C0 and C1 controls other than tab and newline, and the marks that reorder text on screen.
_CONTROLS = lazy_pattern(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

CUT_MARK = lazy_pattern(r"\[… [\w. ]{1,30} (?:cut|not kept) …\]")
"""What stands in a result in place of the part of a line that was left out."""
READ_WHOLE_LINE = 'To see a long line whole, call read with its offset and options={"column":1}.'
HIDDEN_KEY = "[key hidden]"
"""What stands in a result in place of a secret."""

Span = tuple[int, int]


def repair_unicode(text: str) -> str:
    """Join split surrogate pairs and replace lone ones, so that the text can be encoded."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def fold_name(name: str) -> str:
    """Normalise a name for comparison: in lower case, and without underscores."""
    return name.strip().casefold().replace("_", "")


def byte_length(text: str) -> int:
    """Return the size of the text in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def line_count(text: str) -> int:
    """Count lines, including a last one that has no line end."""
    return text.count("\n") + (text[-1:] not in ("", "\n"))


def escape_controls(text: str) -> str:
    """Spell out control characters, so that the text cannot command a terminal."""
    lines = repair_unicode(text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], lines)


def one_line(text: str, width: int) -> str:
    """Collapse white space and shorten to `width` characters."""
    line = " ".join(text.split(maxsplit=width))
    return line if len(line) <= width else line[: width - 1] + "…"


def clip_line(line: str, width: int) -> str:
    """Shorten an overlong line, keeping both of its ends."""
    if len(line) <= width:
        return line
    kept = max(1, (width - 40) // 2)
    return f"{line[:kept]}[… {len(line) - 2 * kept} characters cut …]{line[-kept:]}"


def format_size(size: float) -> str:
    """Format a number of bytes: 152B, 3.8KB, 16KB, 1.2GB."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < KB:
            return f"{size:.1f}".removesuffix(".0") + unit
        size /= KB
    return f"{size:.1f}TB"


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular noun: 1 line, 2 lines."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_list(items: Sequence[str], most: int) -> str:
    """Format a list: a, b and 3 more."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def as_list(given: Iterable[_T]) -> list[_T]:
    """Return a list, treating a lone string or path as one item and not as a sequence."""
    return [cast("_T", given)] if isinstance(given, str | PurePath) else list(given)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or else lists them all."""
    from difflib import get_close_matches

    by_fold = {choice.casefold(): choice for choice in choices}
    longer = [choice for choice in by_fold if word[2:] and choice.startswith(f"{word.casefold()}-")]
    if nearest := longer or get_close_matches(word.casefold(), by_fold, n=1):
        return f"Did you mean `{by_fold[nearest[0]]}`?"
    return f"The choices are: {', '.join(by_fold.values()) or 'none'}."


def redact_userinfo(url: str) -> str:
    """Hide the name and password in an address."""
    return re.sub(r"^(\w+://)?[^/]*@", r"\1[hidden]@", url)


def collapse_redraws(output: str) -> str:
    """Keep only the last state of each progress bar, which redraws after a carriage return."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n"))


def format_dollars(amount: float | None, estimated: bool = False) -> str:
    """Format a cost, which may be unknown or an estimate."""
    if amount is None:
        return "unknown"
    dollars = f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"
    return f"{dollars} (estimated)" if estimated else dollars


def format_duration(seconds: float) -> str:
    """Format a length of time: 40ms, 2.5s, 3m 05s, 1h 20m."""
    if seconds < 0.1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def wrap_in_tag(tag: str, lines: Sequence[str]) -> str:
    """Wrap lines in an XML-style tag, or return "" if there are none."""
    return "\n".join([f"<{tag}>", *lines, f"</{tag}>"]) if lines else ""


def format_table(rows: list[list[str]]) -> str:
    """Lay out rows in columns."""
    rows = [[escape_controls(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
