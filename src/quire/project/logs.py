"""A log as plain text, in which patterns can be sought."""

import re

from quire.core.text import clip_line, escape_controls

_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]*+[A-Za-z]|\]8;[^\x07\x1b\n]*+(?:\x07|\x1b\\))")
_LINE_WIDTH = 300


def plain_log(log: str) -> str:
    """Return a log without colours, and with its lines clipped."""
    lines = _COLOUR.sub("", log).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return escape_controls("\n".join(clip_line(line.rstrip(), _LINE_WIDTH) for line in lines))
