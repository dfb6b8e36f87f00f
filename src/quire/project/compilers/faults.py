"""An error in a file, and the rule for which errors a change is to blame for."""

import re
from collections.abc import Sequence

Fault = tuple[int, str]
"""The number of a line, and what is wrong there."""

_INCIDENTAL = re.compile(r"line \d+|; did you mean .*| \(first use in this function\)")


def line_at(text: str, number: int) -> str:
    return "".join(text.split("\n", number)[number - 1 : number])


def gist(message: str) -> str:
    """Return a message without the parts that an unrelated change can alter."""
    return _INCIDENTAL.sub("", message)


def on_changed_lines(
    faults: Sequence[Fault], old: Sequence[Fault], before: str, after: str
) -> list[Fault]:
    """Choose the new faults of a file that had some, since one error hides or displaces others."""
    old_lines = {line.strip() for line in before.split("\n")}
    known = {gist(message) for _, message in old}
    return [
        (number, message)
        for number, message in faults
        if gist(message) not in known and line_at(after, number).strip() not in old_lines
    ]
