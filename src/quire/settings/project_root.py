"""Finding a project's root from any folder in it."""

import os
import stat
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from quire.settings.paths import PROJECT_FOLDER, TRUST_EXEMPT, Paths
from quire.settings.project_ids import ProjectRegistry

ROOT_VARIABLE = "QUIRE_PROJECT_DIR"

# The four folders of `Paths` are there if `QUIRE_HOME` is itself called `.quire`.
_NOT_CONFIGURATION = TRUST_EXEMPT | {"saved", *Paths.__struct_fields__}


def find_project_root(state: Path, start: Path) -> Path:
    """Return the nearest folder, from `start` upwards, that is the top of a project, or `start`.

    The search stops below any folder that holds unrelated things, such as the home folder, and
    passes over what another user has put above the folder.
    """
    if given := os.environ.get(ROOT_VARIABLE):
        root = Path(os.path.realpath(os.path.expanduser(given)))  # noqa: PTH111
        if start.is_relative_to(root):
            return root
    registry = ProjectRegistry(state)
    with suppress(OSError):
        owners = {os.geteuid(), start.stat().st_uid}
        for folder in (start, *start.parents):
            if _is_shared(folder):
                break
            markers = _marker_owners(folder)
            if owners & markers or (markers and folder == start) or _had_git(registry, folder):
                return folder
    return start


def enter_project(state: Path, start: Path, *, stores_data: bool) -> Path:
    """Return the root for `start`, and record where the project is if it has or will have data."""
    root = find_project_root(state, start)
    registry = ProjectRegistry(state)
    subfolders = _folders_between(start, root)
    if stores_data or any(map(registry.has_data, (root, *subfolders))):
        registry.register(root, subfolders)
    return root


def project_folders(state: Path, root: Path) -> list[Path]:
    """Return a project's root, and its subfolders that have data from when they were projects."""
    inner = ProjectRegistry(state).folders_under(root)
    return [root, *(folder for folder in inner if find_project_root(state, folder) == root)]


def first_seen(state: Path, root: Path) -> float:
    """Return the time from which a project's data has been stored for its root."""
    record = ProjectRegistry(state).find(root)
    return datetime.fromisoformat(record.places[0].since).timestamp() if record else 0


def find_undo_root(paths: Paths, root: Path, start: Path) -> Path:
    """Return the folder whose undo history applies in `start`.

    That is the root, unless a subfolder on the way has a history from when it was a project, and
    no turn has been recorded for the root since.
    """
    for folder in _folders_between(start, root):
        if own := _last_turn_time(paths, folder):
            is_superseded = _last_turn_time(paths, root) > max(own, first_seen(paths.state, root))
            return root if is_superseded else folder
    return root


def _last_turn_time(paths: Paths, folder: Path) -> float:
    turns = paths.snapshots_of(folder) / "turns"
    return turns.stat().st_mtime if any(turns.glob("*")) else 0


def _folders_between(start: Path, root: Path) -> list[Path]:
    return [folder for folder in (start, *start.parents) if root in folder.parents]


def _is_shared(folder: Path) -> bool:
    """Tell whether a folder is `/`, a temporary folder, the home folder or one above that."""
    home = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
    temporary = Path(os.path.realpath(os.environ.get("TMPDIR") or "/"))
    is_sticky = bool(folder.stat().st_mode & stat.S_ISVTX)
    return is_sticky or folder == temporary or home.is_relative_to(folder)


def _marker_owners(folder: Path) -> set[int]:
    """Return the owners of a folder's `.git`, and of its `.quire` if that configures anything."""
    owners = set()
    with suppress(OSError):
        if (git := folder / ".git").is_file() or any(git.iterdir()):
            owners.add(git.lstat().st_uid)
    with suppress(OSError):
        if any(map(_is_configuration, (own := folder / PROJECT_FOLDER).iterdir())):
            owners.add(own.lstat().st_uid)
    return owners


def _is_configuration(entry: Path) -> bool:
    name = entry.name.removesuffix(".lock")
    if name.startswith(".") or name in _NOT_CONFIGURATION:
        return False
    return not entry.is_dir() or any(entry.iterdir())


def _had_git(registry: ProjectRegistry, folder: Path) -> bool:
    """Tell whether a folder was a git project. A command that deletes `.git` must not end that."""
    stamped = [record for record in registry.recorded_at(folder) if record.stamp]
    return bool(stamped) and registry.find(folder) in stamped
