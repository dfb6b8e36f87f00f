"""The `ls` tool."""

import os
from pathlib import Path

from quire.core.text import KB
from quire.core.tool import ToolContext, ToolResult, tool
from quire.workspace.files import display_path, resolve
from quire.workspace.tool_helpers import (
    Positive,
    check_path,
    list_result,
    reads_path,
    require_folder,
)
from quire.workspace.walk import walk


@tool(capability="read-only", kind="read", effects=reads_path, cap=8 * KB)
async def ls(
    session: ToolContext, path: str = ".", *, depth: Positive = 1, limit: Positive = 500
) -> ToolResult:
    """List a folder.

    A `depth` over 1 lists the folders within it too, and leaves out what git ignores.
    """
    check_path(session.root, path, session.hidden)
    top = require_folder(resolve(session.root, path))
    if depth == 1:
        with os.scandir(top) as entries:
            return list_result(
                sorted(_name(e, top) for e in entries), "entries", limit, counted_all=True
            )
    names = []
    async for entry in walk(top, session.root, session.runner, None, everything=False, depth=depth):
        names.append(_name(entry, top))
        if len(names) > limit:
            break
    return list_result(names, "entries", limit, counted_all=False)


def _name(entry: os.DirEntry[str], top: Path) -> str:
    return display_path(top, Path(entry.path)) + ("/" if os.path.isdir(entry) else "")  # noqa: PTH112
