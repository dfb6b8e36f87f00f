"""Changing several files so that either all of them change or none does."""

import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from quire.core.errors import ToolError, explain
from quire.core.records import Record
from quire.workspace.files import replace_content


class FileChange(Record, frozen=True):
    """A change to one file's bytes, with None for no file. A moved file has a `source`."""

    path: Path
    before: bytes | None
    after: bytes | None
    source: Path | None = None


def save_all(changes: Sequence[FileChange]) -> None:
    """Make the changes. If one fails, put back those before it and raise `ToolError`."""
    unrestored: list[str] = []
    try:
        modes = {each.path: _file_mode(each.path) for each in changes if each.before is not None}
        with ExitStack() as undo:
            # Deletions come last, so that content on the move is always somewhere on disk.
            for change in sorted(changes, key=lambda each: each.after is None):
                _save_change(change, modes, undo, unrestored)
            undo.pop_all()
    except OSError as error:
        state = "No file was changed."
        if unrestored:
            state = f"These files changed, and could not be put back: {', '.join(unrestored)}."
        raise ToolError(f"{explain(error)}. {state}") from None


def _save_change(
    change: FileChange, modes: Mapping[Path, int], undo: ExitStack, unrestored: list[str]
) -> None:
    path = change.path
    for folder in reversed(path.parents):
        if not folder.exists():
            undo.callback(_remove_if_empty, folder)
    if change.after is None:
        path.unlink()
    else:
        replace_content(path, change.after)
    undo.callback(_roll_back, change, modes.get(path), unrestored)
    if change.source and change.after is not None:
        path.chmod(modes[change.source])


def _roll_back(change: FileChange, mode: int | None, unrestored: list[str]) -> None:
    try:
        if change.before is None:
            change.path.unlink()
        else:
            replace_content(change.path, change.before)
        if mode is not None and mode != _file_mode(change.path):
            change.path.chmod(mode)
    except OSError:
        unrestored.append(str(change.path))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _file_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)
