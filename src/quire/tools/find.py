"""The `find` tool."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from quire.core.text import KB
from quire.core.tool import ToolContext, ToolResult, tool
from quire.workspace.files import display_path, resolve
from quire.workspace.tool_helpers import (
    NotEmpty,
    Positive,
    check_path,
    list_result,
    reads_path,
    require_folder,
)
from quire.workspace.tree_search import FoundPaths, search_tree, with_remarks


@tool(capability="read-only", kind="search", effects=reads_path, cap=8 * KB)
async def find(
    session: ToolContext,
    pattern: NotEmpty,
    path: str = ".",
    *,
    order: Literal["path", "mtime"] = "path",
    limit: Positive = 500,
    include_ignored: bool = False,
) -> ToolResult:
    """Find files and folders by a glob, such as `*.f90` or `src/**/test_*`.

    `order` is by path, or newest first. What git ignores is skipped unless `include_ignored`
    is set. Linked folders are searched last.
    """
    check_path(session.root, path, session.hidden)
    top = require_folder(resolve(session.root, path))
    found: list[Path] = []

    async def collect(paths: FoundPaths) -> bool:
        async for name, _ in paths:
            found.append(name)
            if order == "path" and len(found) > limit:
                return True
        return False

    remarks = await search_tree(session, top, pattern, include_ignored, collect)
    if order == "mtime":
        found.sort(key=_changed_at, reverse=True)
    names = [display_path(session.root, each) + "/" * os.path.isdir(each) for each in found]  # noqa: PTH112
    return with_remarks(list_result(names, "paths", limit, counted_all=order == "mtime"), remarks)


def _changed_at(path: Path) -> int:
    with suppress(OSError):  # a running job may have removed it
        return path.lstat().st_mtime_ns
    return 0
