"""Values that are kept on disk because the library that computes them is slow to load."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from quire.core.records import Record
from quire.core.version import VERSION
from quire.storage.saving import save_atomically

_T = TypeVar("_T")


class _CachedValue(Record, frozen=True):
    """A value, with the digest of its `source` and the version of Quire that computed it."""

    version: str
    digest: str
    value: msgspec.Raw


def cached_value(
    folder: Path, name: str, source: bytes, compute: Callable[[], _T], kind: Any = Any
) -> _T:
    """Return the value of this name, and compute it only if its `source` has changed.

    The cache is passed over if it is damaged or cannot be written. The parent of `folder` is not
    made for it.
    """
    place = folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"
    digest = hashlib.sha256(source).hexdigest()
    with suppress(OSError, ValueError):
        kept = msgspec.json.decode(place.read_bytes(), type=_CachedValue)
        if (kept.version, kept.digest) == (VERSION, digest):
            found: _T = msgspec.json.decode(kept.value, type=kind)
            return found
    value = compute()
    with suppress(OSError, ValueError, TypeError, OverflowError):
        data = msgspec.json.encode(value)
        if msgspec.json.decode(data, type=kind) == value:  # JSON has no dates or infinities
            folder.mkdir(mode=0o700, exist_ok=True)
            entry = _CachedValue(VERSION, digest, msgspec.Raw(data))
            save_atomically(place, msgspec.json.encode(entry), sync=False)
    return value
