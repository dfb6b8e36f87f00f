"""Applying a patch to files: planned in memory, then saved so that all change or none does."""

import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from quire.core.errors import ToolError, describe_error
from quire.core.patches import FilePatch
from quire.core.records import Record
from quire.workspace.editing import diff
from quire.workspace.files import display_path, replace_content, resolve, resolve_entry
from quire.workspace.hunks import apply_hunks
from quire.workspace.textfile import TextFile

_CONTEXT_LINES = 5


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
        raise ToolError(f"{describe_error(error)}. {state}") from None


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


@dataclass
class PatchedFile:
    """A file `before` a patch and `after` it, with None for no file.

    `lines` are those that hunks changed, and `exact` tells whether they all plainly fitted.
    One that `is_added` has all its text from the patch. It `overwrites` a file not deleted first.
    """

    path: Path
    before: TextFile | None
    after: TextFile | None
    source: "PatchedFile | None" = None
    lines: list[int] = field(default_factory=list)
    exact: bool = True
    is_added: bool = False
    overwrites: bool = False

    @property
    def texts(self) -> tuple[str, str]:
        """The text before, wherever it was then, and after."""
        before = (self.source or self).before
        return before.text if before else "", self.after.text if self.after else ""

    @property
    def change(self) -> FileChange:
        before = self.before.data if self.before else None
        after = self.after.data if self.after else None
        return FileChange(self.path, before, after, self.source.path if self.source else None)


def plan_patch(root: Path, patches: Sequence[FilePatch]) -> list[PatchedFile]:
    """Return the files that would differ, or raise `ToolError`. Nothing is written."""
    files: dict[Path, PatchedFile] = {}
    for patch in patches:
        try:
            _apply(patch, root, files)
        except ToolError as error:
            raise ToolError(f"No file was changed. {patch.path}: {error}") from None
    if changed := [file for file in files.values() if file.before != file.after]:
        return changed
    raise ToolError("No file was changed: they already read as the patch would leave them.")


def without_move_sources(files: Sequence[PatchedFile]) -> list[PatchedFile]:
    """Leave out the deletions that are only the first half of a move."""
    sources = {file.source.path for file in files if file.source and file.after}
    return [file for file in files if file.after or file.path not in sources]


def files_diff(root: Path, files: Sequence[PatchedFile], most: int | None) -> str:
    """Return a diff for people, with a heading for each file as git writes it."""
    parts = []
    for file in without_move_sources(files):
        old = display_path(root, (file.source or file).path)
        parts.append(f"diff --git a/{old} b/{display_path(root, file.path)}")
        if file.after is None:
            parts.append("deleted file")
        elif file.source:
            parts.append(f"rename from {old}")
        parts.append(diff(*file.texts, most=most))
    return "\n".join(filter(None, parts))


def _apply(patch: FilePatch, root: Path, files: dict[Path, PatchedFile]) -> None:
    if (patch.action == "delete" or patch.move_to) and resolve_entry(root, patch.path).is_symlink():
        raise ToolError("it is a link. Move or remove it with bash.")
    file = _load(resolve(root, patch.path), files)
    if patch.action == "add":
        old = file.before or TextFile()
        old.check_can_hold(patch.content)
        file.overwrites = file.after is not None and not file.is_added
        file.after = old.with_text(file.path, old.with_line_ends(patch.content), is_whole=True)
        file.is_added = True
        file.source = None
        return
    if file.after is None:
        is_update = patch.action == "update"
        advice = "To make it, use `*** Add File`." if is_update else "Check the path."
        raise ToolError(f"there is no such file. {advice}")
    if patch.action == "delete":
        file.after = None
        return
    edited = apply_hunks(file.after, patch.hunks, _CONTEXT_LINES)
    file.after = file.after.with_text(file.path, edited.text)
    file.lines += edited.lines
    file.exact &= edited.exact
    if patch.move_to:
        _move(file, _load(resolve(root, patch.move_to), files))


def _move(file: PatchedFile, target: PatchedFile) -> None:
    if target is file:
        return
    if target.after is not None:
        raise ToolError(f"{target.path} exists. To move a file onto it, delete it first.")
    target.after = file.after
    target.source = None if file.is_added else file.source or file
    target.lines = file.lines
    target.exact = file.exact
    file.after = None


def _load(path: Path, files: dict[Path, PatchedFile]) -> PatchedFile:
    if path not in files:
        before = TextFile.load(path) if path.exists() else None
        files[path] = PatchedFile(path, before, before)
    return files[path]
