"""The `edit` tool."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.schema import RARE
from quire.core.tool import ToolContext, ToolResult, tool
from quire.tools.apply_patch import apply_patch
from quire.tools.common.changes import (
    MARGIN_WHEN_UNSEEN,
    errors_note,
    hash_if_known,
    show_change_if_unseen,
)
from quire.tools.common.shortened import check_no_cut_marks
from quire.workspace.files import replace_content, resolve
from quire.workspace.textfile import TextFile
from quire.workspace.tool_helpers import NotEmpty, check_path, writes_path

if TYPE_CHECKING:
    from quire.workspace.editing import EditResult

Occurrences = Annotated[int, Meta(ge=0), RARE]


class Replacement(Record, frozen=True):
    """One edit. What it leaves out is as the whole call says."""

    old_text: NotEmpty
    new_text: str
    replace_all: Annotated[bool, RARE] | None = None
    expected_replacements: Occurrences = 0


def _apply_edits(
    file: TextFile, edits: Sequence[Replacement], replace_all: bool, expected: int, margin: int
) -> "EditResult":
    from quire.workspace.editing import Edit, apply_edits

    def count(edit: Replacement) -> int | None:
        if edit.expected_replacements or edit.replace_all is not None:
            return edit.expected_replacements or (None if edit.replace_all else 1)
        return expected or (None if replace_all else 1)

    return apply_edits(file, [Edit(e.old_text, e.new_text, count(e)) for e in edits], margin)


def _preview(args: Any, root: Path) -> str:
    from quire.workspace.editing import diff

    check_path(root, args.path, None)
    target = resolve(root, args.path)
    before = TextFile.load(target)
    edited = _apply_edits(
        before, args.edits, args.replace_all, args.expected_replacements, margin=1
    )
    return diff(before.text, before.with_text(target, edited.text).text, most=None)


@tool(
    capability="workspace-edit",
    kind="edit",
    effects=writes_path,
    preview=_preview,
    companions=[apply_patch],
)
async def edit(
    session: ToolContext,
    path: NotEmpty,
    edits: Annotated[list[Replacement], Meta(min_length=1)],
    replace_all: bool = False,
    expected_replacements: Occurrences = 0,
) -> ToolResult:
    """Edit a file: each oldText, which must occur once unless replace_all, becomes its newText.

    All passages are found in the file as it was before the call, and all or none are
    replaced. Line ends, blanks, quotes and indentation may differ from the file's.
    `expected_replacements` is how often each must occur. One edit may have its own of either.
    A notebook is edited as `read` shows it. A line `# %% [code]` or `# %% [markdown]` starts a
    new cell, and removing a cell's heading and text deletes it.
    """
    from quire.workspace.editing import diff

    target = resolve(session.root, path)
    check_path(session.root, path, session.hidden)
    before = TextFile.load(target)
    in_view = bool(session.history.lines_in_view(str(target)))
    margin = 1 if in_view else MARGIN_WHEN_UNSEEN
    try:
        edited = _apply_edits(before, edits, replace_all, expected_replacements, margin)
    except ToolError as error:
        if in_view:
            raise
        if str(target) not in session.known:
            raise ToolError(f"{error}\nRead {path} first, and copy oldText from it.") from None
        raise ToolError(
            f"Your read of {path} was evicted, and may be out of date. {error}"
        ) from None
    check_no_cut_marks(session, target, before.text, edited.text, "The file is unchanged.")
    after = before.with_text(target, edited.text)
    if after.data == before.data:
        raise ToolError("The notebook is unchanged: its cells already read as newText does.")
    replace_content(target, after.data)
    places = f"in {len(edited.lines)} places, the first " if len(edited.lines) > len(edits) else ""
    report = f"Edited {path} {places}at line {edited.lines[0]}.{after.changes_since(before)}"
    report += show_change_if_unseen(session, target, before, edited)
    changes = diff(before.text, after.text)
    return ToolResult(
        report + await errors_note(session, target, before.text, edited.text),
        hashes=hash_if_known(session, target, before, after),
        details={"diff": changes, "firstChangedLine": edited.lines[0], "paths": [str(target)]},
    )
