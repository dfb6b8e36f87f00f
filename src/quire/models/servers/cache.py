"""The last survey of each server, kept so that a start need not wait for one."""

import hashlib
import math
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.models.route import server_of
from quire.models.runtimes import runtime_id
from quire.models.served import ServedModel
from quire.settings.paths import Paths
from quire.settings.schema import Target
from quire.storage.saving import save

VERSION = 1


class _Survey(Record, frozen=True):
    version: int
    models: list[ServedModel]


def remembered(target: Target, paths: Paths) -> list[ServedModel] | None:
    """Return the last survey, whatever its age, or None if there is none that can be read."""
    try:
        kept = msgspec.json.decode(_file(target, paths).read_bytes(), type=_Survey)
    except (OSError, ValueError, msgspec.DecodeError, UsageError):
        return None
    return kept.models if kept.version == VERSION else None


def age(target: Target, paths: Paths) -> float:
    """Return the seconds since the last survey."""
    try:
        return time.time() - _file(target, paths).stat().st_mtime
    except OSError:
        return math.inf


def remember(target: Target, paths: Paths, models: list[ServedModel]) -> list[ServedModel]:
    """Save a survey, in which a model that is no longer loaded keeps the window that it had."""
    had = {m.name: m.window or m.expected_window for m in remembered(target, paths) or ()}
    models = [
        replace(m, expected_window=m.expected_window or had.get(m.name)) if not m.window else m
        for m in models
    ]
    file = _file(target, paths)
    with suppress(OSError):  # a full or read-only disk costs only the next start some time
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        save(file, to_json(_Survey(VERSION, models)), sync=False)
    return models


def _file(target: Target, paths: Paths) -> Path:
    """Named by a digest, since an address can hold a password."""
    server = f"{runtime_id(target.runtime)} {server_of(target)}"
    return paths.cache / "servers" / f"{hashlib.sha256(server.encode()).hexdigest()[:16]}.json"
