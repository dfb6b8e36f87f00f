"""Checking the folders that the user grants at the start of a session."""

from collections.abc import Iterable
from pathlib import Path

from quire.core.errors import UsageError
from quire.workspace.files import resolve


def existing_folders(start: Path, given: Iterable[str | Path]) -> list[Path]:
    """Return the real paths of folders, or raise `UsageError` for one that cannot be granted."""
    folders = [resolve(start, str(each)) for each in given]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"Cannot add {folder}, which is not a folder. Make it first.")
        if folder == folder.parent:
            raise UsageError("Cannot add /. Name the folders that the work needs.")
    return folders
