"""The `write` tool."""

from pathlib import Path

from quire.core.errors import ToolError
from quire.core.text import format_count, line_count
from quire.core.tool import ToolContext, ToolResult, tool
from quire.tools.common.changes import check_may_overwrite, check_no_secret_lost, errors_note
from quire.tools.common.shortened import check_no_cut_marks, check_no_shortened_line_lost
from quire.workspace.files import digest, replace_content, resolve
from quire.workspace.textfile import TextFile
from quire.workspace.tool_helpers import NotEmpty, check_path, writes_path

_UNCHANGED = "The file is unchanged."


def overwrite_diff(target: Path, content: str) -> str:
    """Return the whole diff that writing this content would make."""
    from quire.workspace.editing import diff

    before = TextFile.load(target) if target.exists() else TextFile()
    if before.notebook:
        content = before.with_text(target, content, is_whole=True).text
    return diff(before.text, content, most=None)


@tool(
    capability="workspace-edit",
    kind="edit",
    effects=writes_path,
    preview=lambda args, root: overwrite_diff(resolve(root, args.path), args.content),
)
async def write(session: ToolContext, path: NotEmpty, content: str) -> ToolResult:
    """Create a file, or overwrite one that you have read.

    Missing folders are created. An existing file keeps its mode, links, byte-order mark
    and line ends. A notebook is written as `read` shows it, with `# %% [code]` or
    `# %% [markdown]` above each cell. It keeps its metadata, and the outputs of unchanged cells.
    """
    from quire.workspace.editing import diff

    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give the file's name too.")
    target = resolve(session.root, path)
    remark = check_path(session.root, path, session.hidden, creates=True)
    existed = target.exists()
    before = TextFile.load(target) if existed else TextFile()
    check_may_overwrite(session, target, before, _UNCHANGED)
    check_no_cut_marks(session, target, before.text, content, _UNCHANGED)
    before.check_can_hold(content)
    saved = before.with_text(target, before.with_line_ends(content), is_whole=True)
    if before.notebook and content.lstrip().startswith("{"):
        remark += " Only the cells' types and text were taken. Change metadata with a script."
    content = saved.text if saved.notebook else content
    for check in (check_no_shortened_line_lost, check_no_secret_lost):
        check(session, target, before.text, content, _UNCHANGED)
    replace_content(target, saved.data)
    remark += saved.changes_since(before)
    lines = format_count(line_count(content), "line")
    note = await errors_note(session, target, before.text, content)
    return ToolResult(
        f"{'Overwrote' if existed else 'Created'} {path} ({lines}).{remark}{note}",
        hashes={str(target): digest(saved.data)},
        details={"diff": diff(before.text, content), "paths": [str(target)]},
    )
