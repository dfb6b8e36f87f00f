"""Fixed-form Fortran's last column, after which a compiler drops code without a word."""

import re
from collections.abc import Iterator

from quire.project.compilers.faults import Fault

_STANDARD = 72
_MANY = 3
_LENGTH_FLAG = re.compile(r"fixed-line-length-(\w{1,9})|(?<![\w-])-(?:extend.source|132\b|Mextend)")
_FREE_FLAG = re.compile(
    r"""(?<![\w-])-(?:ffree-form|free|Mfree)\b|FORMAT\s+"?FREE|source-form\s*=\s*.free"""
)
_FREE_STATEMENT = re.compile(
    r"(?im)^ {0,4}(?:program|module|subroutine|function|use|implicit|end)\b"
)
_TAB_FORMAT = re.compile(r"([ \d]{0,5})\t([1-9]?)")
_SEQUENCE_NUMBER = re.compile(r"(?=.{5,8}$)\w* *\d+")


def is_free_form(flags: str, text: str) -> bool:
    """Tell whether a file is in free form, though its suffix says fixed."""
    return bool(_FREE_FLAG.search(flags) and _FREE_STATEMENT.search(text)) or (
        len(_FREE_STATEMENT.findall(text)) > 1
    )


def last_column(flags: str, before: str) -> int | None:
    """Return the last column that the build reads, or None if it seems to read them all."""
    if given := _LENGTH_FLAG.findall(flags):
        length = given[-1] or "132"
        return int(length) or None if length.isdecimal() else None
    return None if len(list(_overlong(before, _STANDARD))) >= _MANY else _STANDARD


def new_overlong_lines(before: str, after: str, last: int) -> list[Fault]:
    """Return the changed lines whose code passes the `last` column."""
    old = set(before.split("\n"))
    return [
        (number, f"code passes column {last}, so `{lost}` is ignored. Use a continuation line.")
        for number, line, lost in _overlong(after, last)
        if line not in old
    ]


def _overlong(text: str, last: int) -> Iterator[tuple[int, str, str]]:
    """Yield the number and text of each line that loses code, and what it loses."""
    lines = text.split("\n")
    is_numbered = any(_has_sequence_number(line, last) for line in lines)
    quote = ""
    for number, line in enumerate(lines, 1):
        card = line.rstrip()
        if tab := _TAB_FORMAT.match(card):
            card = f"{tab[1]:5}{tab[2]:1}{card[tab.end() :]}"
        if not card or card[0] in "cCdD*#" or "!" in card[:5]:
            continue
        quote = "" if card[5:6] in " 0" else quote
        for column, character in enumerate(card[6:last], 6):
            if character == "!" and not quote:
                card = card[:column]
                break
            if character in "'\"" and quote in ("", character):
                quote = "" if quote else character
        lost = (card[last:] if quote else card[last:].partition("!")[0]).strip()
        fills_field = len(card) == last + 8 and _SEQUENCE_NUMBER.fullmatch(lost)
        is_label = _has_sequence_number(card, last) or (is_numbered and fills_field)
        if lost not in ("", "&") and not is_label:  # `&` is for a file that suits both forms
            yield number, line, lost


def _has_sequence_number(card: str, last: int) -> bool:
    """Tell whether what follows the last column is a label that stands apart from the code."""
    field = card[last:].strip()
    if card[last - 4 : last].isspace() and re.fullmatch(r"[\w .]{1,8}", field):
        return True
    is_apart = card[last - 1 : last].isspace() and card[:last].rstrip()[-1:] not in "+-*/=,("
    return is_apart and bool(_SEQUENCE_NUMBER.fullmatch(field))
