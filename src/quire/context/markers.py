"""Markers: the lines that replace evicted results. A marker holds no time and no counter."""

import re
from collections.abc import Iterable
from itertools import islice

from quire.context.units import Unit
from quire.core.messages import EVICTED
from quire.core.text import byte_length, line_count, one_line, size_label

MARKER_REF = re.compile(re.escape(EVICTED) + r"(\w+) reason=")

_PREVIEW = 120
_MAX_REFS = 8


def marker_for(unit: Unit, reason: str, by: str | None) -> str:
    """Return a result's marker, which holds no time and no counter.

    `by` is the ref of the result that made it redundant.
    """
    assert unit.call is not None
    body = unit.message.text
    lines = line_count(body)
    offload = unit.observation.get("offloadPath")
    fields = {
        "reason": reason,
        "by": by,
        "tool": unit.call.name,
        "path": unit.named_path,
        "size": f"{lines} lines/{size_label(byte_length(body))}",
        "offload": offload,
        "recall": f'context(scope="recall", ref="{unit.ref}")',
    }
    if not offload and reason == "failure_resolved":
        fields["first_line"] = _quoted_preview(body.lstrip().partition("\n")[0])
    elif not offload:
        fields["preview"] = _quoted_preview(body)
    written = (f"{key}={one_line(value, 400)}" for key, value in fields.items() if value)
    return f"{EVICTED}{unit.ref} {' '.join(written)}]"


def ref_rows(newest_first: Iterable[tuple[str, str]], count: int) -> list[str]:
    """List the newest of `count` refs with their labels, and count the rest."""
    rows = [f"{ref} ({label})" for ref, label in islice(newest_first, _MAX_REFS)][::-1]
    more = count - len(rows)
    return rows + ([f"and {more} more"] if more else [])


def _quoted_preview(text: str) -> str:
    start = " ".join(text.split(maxsplit=_PREVIEW)[:_PREVIEW])[:_PREVIEW]
    return '"' + start.replace("\\", "\\\\").replace('"', '\\"') + '"'
