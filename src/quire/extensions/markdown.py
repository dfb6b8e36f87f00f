"""The Markdown files of other agents, whose front matter is not always valid YAML."""

import re
from pathlib import Path
from typing import Any

from quire.core.errors import UsageError
from quire.core.text import KB, size_label
from quire.storage.documents import FRONT_MATTER, parse_mapping, read_start

MAX_BYTES = 256 * KB

_PLAIN_KEY = re.compile(r"""(?m)^([\w-]+):[ \t]+([^\s|>"'].*)$(?!\n+[ \t]+\S)""")
_PROSE_KEYS = ("description", "argument-hint")
"""The keys whose values may hold a `#`. In any other value, that starts a comment."""


def read_markdown(path: Path) -> tuple[dict[str, Any], str]:
    """Return a file's front matter, with keys in lower case, and its body.

    Other agents' front matter is not always valid YAML, so a key on a plain line is taken as it
    stands: a colon or a bracket in it is common.
    """
    text = read_start(path, MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {size_label(MAX_BYTES)}.")
    if not (parts := re.fullmatch(FRONT_MATTER, text)):
        return {}, text.strip()
    values: dict[str, Any] = {}
    for key, value in _PLAIN_KEY.findall(parts[1]):
        is_prose = key.lower() in _PROSE_KEYS
        values[key] = (value if is_prose else re.split(r"(?:^|\s)#", value)[0]).strip()
    if _PLAIN_KEY.sub("", parts[1]).strip():  # else there is no need to load a parser
        values |= parse_mapping(_PLAIN_KEY.sub("", f"\n{parts[1]}").encode(), path, newest=None)
    return {key.lower(): value for key, value in values.items()}, parts[2].strip()
