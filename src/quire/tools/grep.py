"""The `grep` tool."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.errors import ToolError
from quire.core.text import KB
from quire.core.tool import ResultExtent, ToolContext, ToolResult, tool
from quire.workspace.files import display_path, open_regular, resolve
from quire.workspace.formats import SNIFF_BYTES
from quire.workspace.search import Hit, Query, search
from quire.workspace.tool_helpers import NotEmpty, Positive, list_result, reads_path
from quire.workspace.walk import SEARCH_SECONDS, walk

_BATCH = 500  # files for one child process


@tool(
    capability="read-only",
    kind="search",
    effects=reads_path,
    cap=lambda args: (16 if args.mode == "content" else 8) * KB,
)
async def grep(
    session: ToolContext,
    pattern: NotEmpty,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    context: Annotated[int, Meta(ge=0, le=100)] = 0,
    limit: Positive = 100,
    *,
    mode: Literal["content", "files", "count"] = "content",
    literal: bool = False,
    include_ignored: bool = False,
) -> ToolResult:
    """Search files for a regular expression, with `context` lines around each match.

    `glob` narrows the files, as in `*.{c,h}`. `mode` shows matching lines, file names or
    counts. Binary and secret files are skipped, and so is what git ignores unless
    `include_ignored` is set.
    """
    top = resolve(session.root, path)
    folder = top if top.is_dir() else top.parent
    query = Query(pattern, literal, ignore_case, context, count=mode != "content")
    hits: list[Hit] = []
    try:
        async with asyncio.timeout(SEARCH_SECONDS):
            async for names in _batches(session, top, glob, include_ignored):
                wanted = limit + 1 - sum(hit.matches for hit in hits)
                if not wanted:
                    break
                hits += await search(query, session.root, folder, names, wanted, session.runner)
    except TimeoutError:
        raise ToolError(f"The search took over {SEARCH_SECONDS} s. Narrow path or glob.") from None
    rows = [(display_path(session.root, folder / hit.path), hit) for hit in hits]
    if mode == "content":
        return _lines(rows, limit)
    items = [name if mode == "files" else f"{name}: {hit.number}" for name, hit in rows]
    return list_result(items, "files", limit, counted_all=False)


def _lines(rows: list[tuple[str, Hit]], limit: int) -> ToolResult:
    found = sum(hit.matches for _, hit in rows)
    cut = found > limit
    lines = [
        f"{name}:{hit.number}: {hit.text}" if hit.matches else f"{name}-{hit.number}- {hit.text}"
        for name, hit in (rows[:-1] if cut else rows)
    ]
    found = min(found, limit)
    extent = ResultExtent("matches", found, found, cut, f"limit={2 * limit}" if cut else None)
    return ToolResult("\n".join(lines) or "No matches.", extent=extent)


async def _batches(
    session: ToolContext, top: Path, glob: str | None, everything: bool
) -> AsyncIterator[list[str]]:
    """Yield the names of text files, relative to the folder that is searched."""
    if not top.is_dir():
        open_regular(top).close()
        yield [f"./{top.name}"]
        return
    names: list[str] = []
    async for entry in walk(top, session.root, session.runner, glob, everything):
        if not session.hidden(Path(entry.path)) and _is_text(entry):
            names.append("./" + entry.path.removeprefix(str(top)).lstrip("/"))
        if len(names) == _BATCH:
            yield names
            names = []
    if names:
        yield names


def _is_text(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file(follow_symlinks=False):
        return False
    try:
        with Path(entry.path).open("rb", buffering=0) as file:
            return b"\0" not in file.read(SNIFF_BYTES)
    except OSError:
        return False
