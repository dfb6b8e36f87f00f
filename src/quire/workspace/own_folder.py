"""Folders of Quire's own within a project."""

from pathlib import Path

from quire.core.errors import UsageError
from quire.settings.paths import PROJECT_FOLDER
from quire.workspace.files import real


def own_folder(root: Path, name: str, *, is_ignored: bool = False) -> Path:
    """Create a folder in `.quire`, refusing a link that would send its writes elsewhere."""
    folder = root / PROJECT_FOLDER / name
    if real(folder) != folder or any(map(Path.is_symlink, folder.glob("*"))):
        raise UsageError(f"{folder} is a link, or has one. Remove that.")
    folder.mkdir(parents=True, exist_ok=True)
    if is_ignored:
        (folder / ".gitignore").write_text("*\n")
    return folder
