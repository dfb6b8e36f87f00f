"""Putting hidden values back where the model repeats the marker that it was shown for them."""

import re
from collections.abc import Collection, Sequence

from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.text import HIDDEN_KEY, Span

_MARKER = lazy_pattern(re.escape(HIDDEN_KEY))
_LAST_WORD = lazy_pattern(r"\W*+\w*")


def label_before(text: str, at: int) -> str:
    """Return the last word before a place in its line, with the signs after it but no blanks."""
    line = text[max(0, at - 80) : at].rpartition("\n")[2]
    found = _LAST_WORD.match(line[::-1])
    return "".join(found[0][::-1].split()) if found else ""


def marker_labels(text: str) -> set[str]:
    """Return the labels of the markers in text that is already redacted."""
    return {label_before(text, marker.start()) for marker in _MARKER.finditer(text)}


def restore_values(text: str, original: str, spans: Sequence[Span], shown: Collection[str]) -> str:
    """Replace each marker in new text for a file by the value that has its label in the `original`.

    `spans` are the secrets of the original, and `shown` the labels of all that has been hidden. Any
    other marker is ordinary text, in a file without secrets. Raise `ToolError` where it is unclear.
    """
    values: dict[str, set[str]] = {}
    redacted = ""
    done = 0
    for start, end in sorted([*spans, *(found.span() for found in _MARKER.finditer(original))]):
        redacted = redacted[-80:] + original[done:start]
        values.setdefault(label_before(redacted, len(redacted)), set()).add(original[start:end])
        redacted += HIDDEN_KEY
        done = end

    def restore(marker: re.Match[str]) -> str:
        label = label_before(text, marker.start())
        # A passage may start so near the marker that it has only the end of the label.
        starts_here = "\n" not in text[: marker.start()] and not re.search(r"\w", label)
        fitting = (
            each for each in values if each == label or (starts_here and each.endswith(label))
        )
        if len(meant := {value for each in fitting for value in values[each]}) == 1:
            return next(iter(meant))
        if spans or label in shown:
            raise ToolError(
                f"Nothing was done: `{HIDDEN_KEY}` stands for a key or password that you were not "
                "shown. Edit the text around it, one file at a time, or copy the file with bash."
            )
        return marker[0]

    return _MARKER.sub(restore, text)
