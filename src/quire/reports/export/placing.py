"""Where an export goes, and writing it there without harm to other files."""

import re
import stat
from contextlib import suppress
from pathlib import Path

from quire.core.errors import UsageError
from quire.ledger.entries import Header
from quire.settings.paths import PROJECT_FOLDER
from quire.storage.saving import save
from quire.workspace.files import entry_at, real

SIGNATURE = "<!-- A session exported by Quire -->"
"""The first line of every export, by which a later one knows that it may replace it."""

_EXPORTS = Path(PROJECT_FOLDER, "exports")


def place_for(header: Header, destination: Path | None, suffix: str) -> Path:
    """Return the absolute path of the file."""
    name = re.sub(r"[^\w-]", "_", header.id) + f".{suffix}"  # the ledger may be someone else's
    if destination is not None:
        path = entry_at(Path.cwd(), str(destination))
        with suppress(OSError):  # which writing the file will report
            if path.is_dir():
                return path / name
        return path
    if not Path(header.cwd).is_dir():
        raise UsageError(
            f"The session's project, {header.cwd}, is not here. Name another place for the export."
        )
    return header.cwd / _EXPORTS / name


def write_export(path: Path, text: str, project: Path) -> None:
    """Save a file that only its owner can read. Git passes over the project's own exports."""
    try:
        if not _is_replaceable(path):
            raise UsageError(
                f"{path} exists and is not an earlier export, so it is unchanged. "
                "Choose another name, or remove it."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        if real(path.parent) == real(project) / _EXPORTS:
            with suppress(FileExistsError), path.with_name(".gitignore").open("x") as rules:
                rules.write("*\n")
        save(path, text.encode())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Name another place for the export."
        ) from None


def _is_replaceable(path: Path) -> bool:
    """A link is not: the agent may write to the exports folder, and could aim one anywhere."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return False
    except FileNotFoundError:
        return True
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()
