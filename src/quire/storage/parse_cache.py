"""The parsed form of settings files, kept so that a start need not load the YAML parser."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from quire.core.records import Record
from quire.core.version import VERSION
from quire.storage.saving import save_atomically


class _Entry(Record, frozen=True):
    """A file's data, with the digest of its bytes and the version of Quire that parsed them."""

    version: str
    digest: str
    document: Any


def cached_parse(
    source: bytes, path: Path, folder: Path, parse: Callable[[bytes, Path], Any]
) -> Any:
    """Return what `parse` makes of a file's bytes. `folder` must be as private as the file."""
    place = folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.json"
    digest = hashlib.sha256(source).hexdigest()
    with suppress(OSError, ValueError):
        kept = msgspec.json.decode(place.read_bytes(), type=_Entry)
        if (kept.version, kept.digest) == (VERSION, digest):
            return kept.document
    entry = _Entry(VERSION, digest, parse(source, path))
    with suppress(OSError, ValueError, TypeError, OverflowError):
        data = msgspec.json.encode(entry)
        if msgspec.json.decode(data, type=_Entry) == entry:  # JSON has no dates or infinities
            folder.mkdir(mode=0o700, exist_ok=True)
            save_atomically(place, data, sync=False)
    return entry.document
