"""What was learned from the refusals of each server and model, kept for later sessions."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from quire.core.records import Record, to_json
from quire.models.adapt.adaptations import Adaptation, Adaptations
from quire.models.route import server_name
from quire.models.runtimes import runtime_id
from quire.settings.paths import Paths
from quire.settings.schema import Target
from quire.storage.saving import save

VERSION = 1

_LIFETIME_SECONDS = 7 * 24 * 3600  # servers are upgraded, and learning again costs one refusal
# A flag of the server can end the need for these, and they cost too much to keep on a guess.
_FOR_ONE_SESSION = ("calls_as_text", "without_images")


class _AdaptationsFile(Record, frozen=True):
    version: int
    adaptations: list[Adaptation]


class SavedAdaptations:
    """The adaptations learned for one model on one server, in a file for later sessions.

    The file is only a cache, so a faulty one counts as empty.
    """

    def __init__(self, paths: Paths, target: Target, model: str) -> None:
        self._path = _adaptations_folder(paths, target) / f"{_digest(model)}.json"

    def load(self) -> Adaptations:
        with suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_AdaptationsFile)
            is_fresh = time.time() - self._path.stat().st_mtime < _LIFETIME_SECONDS
            if stored.version == VERSION and is_fresh:
                return frozenset(stored.adaptations)
        return frozenset()

    def add(self, learned: Adaptations) -> None:
        if lasting := {each for each in learned if each.kind not in _FOR_ONE_SESSION}:
            data = to_json(_AdaptationsFile(VERSION, [*self.load() | lasting]))
            with suppress(OSError):  # a full or read-only disk costs the next session a refusal
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                save(self._path, data, sync=False)


def forget_adaptations(paths: Paths, target: Target) -> None:
    """Delete the saved adaptations of every model on a target's server."""
    for file in _adaptations_folder(paths, target).glob("*.json"):
        with suppress(OSError):
            file.unlink()


def _adaptations_folder(paths: Paths, target: Target) -> Path:
    return paths.cache / "adapted" / _digest(f"{runtime_id(target.runtime)} {server_name(target)}")


def _digest(name: str) -> str:
    """Return a file name for text: an address can hold a password, and a model's name a slash."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
