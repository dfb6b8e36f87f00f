"""The `find` tool."""

import asyncio
import os
from pathlib import Path
from typing import Literal

from quire.core.errors import ToolError
from quire.core.text import KB
from quire.core.tool import ToolContext, ToolResult, tool
from quire.workspace.files import display_path, resolve
from quire.workspace.tool_helpers import NotEmpty, Positive, list_result, reads_path, require_folder
from quire.workspace.walk import SEARCH_SECONDS, walk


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
    is set.
    """
    top = require_folder(resolve(session.root, path))
    found: list[os.DirEntry[str]] = []
    try:
        async with asyncio.timeout(SEARCH_SECONDS):
            async for entry in walk(top, session.root, session.runner, pattern, include_ignored):
                found.append(entry)
                if order == "path" and len(found) > limit:
                    break
    except TimeoutError:
        raise ToolError(f"The search took over {SEARCH_SECONDS} s. Narrow the path.") from None
    if order == "mtime":
        found.sort(key=lambda entry: -entry.stat(follow_symlinks=False).st_mtime_ns)
    names = [
        display_path(session.root, Path(entry.path)) + ("/" if entry.is_dir() else "")
        for entry in found
    ]
    return list_result(names, "paths", limit, counted_all=order == "mtime")
