"""Finding the body of a private key, under any prefix and with either of its ends missing."""

from collections.abc import Iterable, Iterator

from quire.core.patterns import lazy_pattern
from quire.core.text import KB, Span
from quire.workspace.secrets.names import is_random

_ARMOUR = lazy_pattern(r"PRIVATE KEY(?: BLOCK)?-----|Private-Lines: \d")
_RUN = lazy_pattern(r"\\[nr]|([A-Za-z0-9/][A-Za-z0-9+/=]*+)")
_LAST_LINE = lazy_pattern(r"""[\s"',+\\]{0,8}?(?:\n|\\n|$)| $""")
_MAX_KEY = 32 * KB
_MAX_GAP = 400  # characters between two lines of a key, which is room for a long file name


def private_key_spans(text: str) -> Iterator[Span]:
    """Yield each line of base64 that follows a key's header or leads up to its footer."""
    for armour in _ARMOUR.finditer(text):
        start, end = armour.span()
        footer = text.rfind("-----END", max(0, start - 40), start)
        if footer < 0:
            stop = min(end + _MAX_KEY, len(text))
            if after := _ARMOUR.search(text, end, stop):
                stop = after.start()
            dashes = text.find("-----", end, stop)
            yield from _adjacent(_body_lines(text, end, stop if dashes < 0 else dashes), end)
        else:
            first = max(0, footer - _MAX_KEY)
            first = max(first, text.rfind("-----", first, footer))
            yield from _adjacent(reversed(list(_body_lines(text, first, footer))), footer)


def _body_lines(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield the long runs of base64, and the short one with which a key may end."""
    previous = None
    for run in _RUN.finditer(text, start, end):
        if not (body := run[1]):
            continue
        is_long = len(body) >= 40 or (len(body) >= 16 and is_random(body))
        if is_long and body != body.lower():
            previous = run.end()
            yield run.span()
        elif previous and _LAST_LINE.match(text, run.end(), end):
            gap = text[previous : run.start()]
            if gap.count("\n") <= 1 and text.count("\n", run.end(), end) <= 1:
                yield run.span()
            previous = None


def _adjacent(spans: Iterable[Span], edge: int) -> Iterator[Span]:
    """Yield spans for as long as each is near the one before it, starting from an `edge`."""
    last = edge, edge
    for span in spans:
        if max(span[0] - last[1], last[0] - span[1]) > _MAX_GAP:
            return
        yield (last := span)
