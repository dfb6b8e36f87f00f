"""The `apply_patch` tool, which is never offered: the models that use it know it by heart."""

from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from quire.core.effects import Effect, Writes
from quire.core.patches import parse_patch
from quire.core.text import KB
from quire.core.tool import ToolContext, ToolResult, tool
from quire.tools.common.changes import (
    check_may_overwrite,
    check_no_secret_lost,
    errors_note,
    hash_if_known,
    show_change_if_unseen,
)
from quire.tools.common.shortened import check_no_cut_marks, check_no_shortened_line_lost
from quire.workspace.files import digest, display_path
from quire.workspace.tool_helpers import NotEmpty, check_path

if TYPE_CHECKING:
    from quire.workspace.patching import PatchedFile

_MAX_DIFF = 32 * KB
_COMPILE_SECONDS = 2
"""How long after saving a patch the compiler is still started on another of its files."""


def _effects(args: Any) -> list[Effect]:
    is_deleted: dict[str, bool] = {}
    for patch in parse_patch(args.patch, args.cwd):
        is_deleted[patch.path] = patch.action == "delete" or patch.move_to is not None
        if patch.move_to:
            is_deleted[patch.move_to] = False
    return [Writes(path, deletes) for path, deletes in is_deleted.items()]


def _preview(args: Any, root: Path) -> str:
    from quire.workspace.patching import files_diff, plan_patch

    return files_diff(root, plan_patch(root, parse_patch(args.patch, args.cwd)), most=None)


@tool(capability="workspace-edit", kind="edit", effects=_effects, preview=_preview)
async def apply_patch(session: ToolContext, patch: NotEmpty, cwd: str = ".") -> ToolResult:
    """Add, update, move and delete files, by a patch from `*** Begin Patch` to `*** End Patch`.

    Paths are relative to `cwd`. Either all of the files change or none does.
    """
    from quire.workspace.patching import files_diff, plan_patch, save_all, without_move_sources

    patches = parse_patch(patch, cwd)
    for each in patches:
        check_path(session.root, each.path, session.hidden, creates=each.action == "add")
        check_path(session.root, each.move_to or ".", session.hidden, creates=True)
    files = plan_patch(session.root, patches)
    for file in files:
        _check_nothing_lost(session, file)
    save_all([file.change for file in files])
    hashes: dict[str, str] = {}
    for file in files:
        if file.after and file.is_added:
            hashes[str(file.path)] = digest(file.after.data)
        elif file.after and file.before:
            hashes |= hash_if_known(session, file.path, file.before, file.after)
    listed = without_move_sources(files)
    # What was done comes first, since a long report is cut at its end.
    report = [_what_was_done(session.root, file) for file in listed]
    deadline = monotonic() + _COMPILE_SECONDS
    report += filter(None, [await _remarks(session, f, monotonic() < deadline) for f in listed])
    details = {
        "diff": files_diff(session.root, files, most=_MAX_DIFF),
        "paths": [str(file.path) for file in files],
    }
    return ToolResult("\n".join(report), hashes=hashes, details=details)


def _check_nothing_lost(session: ToolContext, file: "PatchedFile") -> None:
    """Apply the checks of `write`. To delete a file and put another there overwrites it too."""
    state = "No file was changed."
    if file.overwrites and file.before:
        check_may_overwrite(session, file.path, file.before, state)
    check_no_cut_marks(session, file.path, *file.texts, state)
    if file.before and file.after and (file.is_added or file.source):
        for check in (check_no_shortened_line_lost, check_no_secret_lost):
            check(session, file.path, file.before.text, file.after.text, state)


def _what_was_done(root: Path, file: "PatchedFile") -> str:
    name = display_path(root, file.path)
    if file.after is None:
        return f"Deleted {name}."
    if file.source:
        return f"Moved {display_path(root, file.source.path)} to {name}."
    if file.is_added or not file.lines:
        return f"{'Overwrote' if file.before else 'Created'} {name}."
    return f"Edited {name} at line {file.lines[0]}."


async def _remarks(session: ToolContext, file: "PatchedFile", may_compile: bool) -> str:
    from quire.workspace.editing import EditResult

    if file.after is None:
        return ""
    before, after = file.texts
    origin = file.source or file
    remarks = file.after.changes_since(origin.before) if origin.before else ""
    if file.lines and origin.before and not file.is_added:
        edited = EditResult(after, tuple(file.lines), file.exact)
        remarks += show_change_if_unseen(session, origin.path, origin.before, edited)
    remarks += await errors_note(session, file.path, before, after, may_compile=may_compile)
    return f"{display_path(session.root, file.path)}:{remarks}" if remarks else ""
