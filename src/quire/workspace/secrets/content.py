"""Telling by its content whether a file with a suspect name holds a secret."""

import os
import re
import stat
from functools import lru_cache
from pathlib import Path

from quire.workspace.secrets.files import secrets_in_file
from quire.workspace.secrets.names import is_path, is_placeholder
from quire.workspace.secrets.shapes import shape_spans

_MOST_READ = 256 * 1024
_KEY_HEADER = re.compile(r"-----BEGIN[A-Z ]*PRIVATE KEY|PuTTY-User-Key-File|AGE-SECRET-KEY-1")
_BARE_KEY = re.compile(r"(?:[\w+/=.:-]{16,}\s+)+")


def holds_secret(path: str) -> bool:
    """Tell whether a file holds a secret. One that is absent, or cannot be read, gives none."""
    try:
        status = os.stat(path)  # noqa: PTH116
        return stat.S_ISREG(status.st_mode) and _judge(path, status.st_ctime_ns, status.st_size)
    except (OSError, ValueError):
        return False


@lru_cache(maxsize=100_000)
def _judge(path: str, _changed: int, _size: int) -> bool:
    with Path(path).open("rb") as file:
        text = file.read(_MOST_READ).decode("latin-1")
    name = Path(path).name.lower()
    if name.endswith((".key", ".pem")):
        return bool(_KEY_HEADER.search(text)) or (name.endswith(".key") and _is_bare_key(text))
    values = (text[start:end] for start, end in shape_spans(text, eager=True))
    literal = (v for v in values if not (is_path(v) or is_placeholder(v) or v.startswith("$")))
    return any(literal) or bool(secrets_in_file(name, text))


def _is_bare_key(text: str) -> bool:
    """Recognise a key with no label: a few kilobytes of raw bytes, or of long words."""
    if len(text) > 8192:
        return False
    is_raw = re.search(r"[\0-\x08\x0e-\x19]", text)
    return bool(is_raw or (_BARE_KEY.fullmatch(f"{text}\n") and re.search("[A-DF-Za-df-z]", text)))
