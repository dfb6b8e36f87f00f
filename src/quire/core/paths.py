"""Paths that are made once, since each call's checks would make the same ones again and again."""

from functools import lru_cache
from pathlib import Path


@lru_cache(maxsize=256)
def as_path(name: str) -> Path:
    return Path(name)
