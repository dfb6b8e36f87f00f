"""What the user has agreed to in one project: its `.quire` files, and standing approvals."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from quire.core.effects import Grant
from quire.core.records import Record, to_json
from quire.settings.paths import Paths, project_key
from quire.storage.saving import locked, save
from quire.storage.stored import read_stored

VERSION = 1


class Consent(Record, frozen=True):
    """What the user agreed to in a project. `trusted` has each `.quire` file's SHA-256 then."""

    version: int
    project: str
    trusted: dict[str, str] = {}
    grants: tuple[Grant, ...] = ()


def load_consent(paths: Paths, project: Path) -> Consent:
    path = _consent_path(paths, project)
    if not path.exists():
        return Consent(VERSION, str(project))
    remedy = "Delete it, then trust and approve again"
    return read_stored(path, Consent, newest=VERSION, remedy=remedy)


def amend_consent(paths: Paths, project: Path, change: Callable[[Consent], Consent]) -> None:
    """Apply a change to the stored consent, under its lock."""
    path = _consent_path(paths, project)
    with locked(path):
        save(path, msgspec.json.format(to_json(change(load_consent(paths, project)))) + b"\n")


def _consent_path(paths: Paths, project: Path) -> Path:
    return paths.config / "projects" / f"{project_key(project)}.json"
