"""The user's consent in a project: trust in its `.quire` folder, and standing approvals.

Only a trusted folder may loosen policy and run commands.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from quire.core.effects import Grant
from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.core.text import MB, format_size
from quire.settings.paths import PROJECT_FOLDER, TRUST_EXEMPT, Paths
from quire.settings.project_ids import project_key
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

VERSION = 2

MAX_ENTRIES = 5_000
MAX_BYTES = 64 * MB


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


def update_consent(paths: Paths, project: Path, change: Callable[[Consent], Consent]) -> None:
    """Apply a change to the stored consent, under its lock."""
    path = _consent_path(paths, project)
    with file_lock(path):
        consent = msgspec.structs.replace(change(load_consent(paths, project)), version=VERSION)
        save_atomically(path, msgspec.json.format(to_json(consent)) + b"\n")


def _consent_path(paths: Paths, project: Path) -> Path:
    """Name the file by the path and not by the project's id, so that consent does not move."""
    return paths.config / "projects" / f"{project_key(project)}.json"


def is_trusted(paths: Paths, project: Path) -> bool:
    """Tell whether every file is as it was at `quire trust`, with none added or removed."""
    trusted = load_consent(paths, project).trusted
    try:
        return bool(trusted) and trusted == hash_project_folder(project)
    except (UsageError, OSError):
        return False


def was_trusted(paths: Paths, project: Path, file: Path) -> bool:
    """Tell whether the user's last `quire trust` covered a file of this name."""
    return os.path.relpath(file, project / PROJECT_FOLDER) in load_consent(paths, project).trusted


def describe_lapse(file: Path, loss: str) -> str:
    """Say that nothing starts, since a file that kept the user safe is no longer trusted."""
    return (
        f"{file} {loss}, but {PROJECT_FOLDER} has changed since you trusted it. Read the changes "
        "and run `quire trust`, or `quire trust --revoke` to go on without the file."
    )


def hash_project_folder(project: Path) -> dict[str, str]:
    """Return the SHA-256 of each file that trust covers. Links are followed."""
    top = project / PROJECT_FOLDER
    digests: dict[str, str] = {}
    entries = size = 0
    for folder, inner, names in os.walk(top, followlinks=True):
        if Path(folder) == top:
            inner[:] = set(inner) - TRUST_EXEMPT
            names[:] = set(names) - TRUST_EXEMPT
        files = [path for name in names if (path := Path(folder, name)).is_file()]
        entries += len(inner) + len(names)
        size += sum(path.stat().st_size for path in files)
        if entries > MAX_ENTRIES or size > MAX_BYTES:
            raise UsageError(
                f"{top} holds over {MAX_ENTRIES:,} entries or {format_size(MAX_BYTES)}, which is "
                "too much to trust. Move what is not configuration out of it."
            )
        for path in files:
            digests[str(path.relative_to(top))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return dict(sorted(digests.items()))
