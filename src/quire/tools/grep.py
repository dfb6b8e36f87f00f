"""The `grep` tool."""

import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.text import KB
from quire.core.tool import ResultExtent, ToolContext, ToolResult, tool
from quire.workspace.files import display_path, open_regular, resolve
from quire.workspace.formats import SNIFF_BYTES
from quire.workspace.search import Hit, Query, search
from quire.workspace.textfile import is_notebook
from quire.workspace.tool_helpers import NotEmpty, Positive, check_path, list_result, reads_path
from quire.workspace.tree_search import FoundPaths, search_tree, with_remarks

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
    `include_ignored` is set. Linked folders are searched last.
    """
    check_path(session.root, path, session.hidden)
    top = resolve(session.root, path)
    query = Query(pattern, literal, ignore_case, context, count=mode != "content")
    rows: list[tuple[str, Hit]] = []
    searched = set[Path]()

    async def collect(paths: FoundPaths) -> bool:
        async for batch in _batches(session, top, paths, searched):
            folder = Path(os.path.commonpath([os.path.dirname(real) for real in batch]))  # noqa: PTH120
            names = ["./" + str(real).removeprefix(str(folder)).lstrip("/") for real in batch]
            wanted = limit + 1 - sum(hit.matches for _, hit in rows)
            hits = await search(query, session.root, folder, names, wanted, session.runner)
            places = ((folder / hit.path, hit) for hit in hits)
            rows.extend((display_path(session.root, batch.get(at, at)), h) for at, h in places)
            if sum(hit.matches for hit in hits) >= wanted:
                return True
        return False

    if not top.is_dir():
        open_regular(top).close()
    remarks = await search_tree(session, top, glob, include_ignored, collect)
    if mode == "content":
        if any(is_notebook(Path(name)) for name, _ in rows):
            remarks.append("[a notebook's lines are numbered as JSON here, but as cells by read]")
        return with_remarks(_lines(rows, limit), remarks)
    items = [name if mode == "files" else f"{name}: {hit.number}" for name, hit in rows]
    return with_remarks(list_result(items, "files", limit, counted_all=False), remarks)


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
    session: ToolContext, top: Path, paths: FoundPaths, searched: set[Path]
) -> AsyncIterator[dict[Path, Path]]:
    """Yield text files that are not yet `searched`: the name of each, by where it really is."""
    batch: dict[Path, Path] = {}
    async for name, real in paths:
        if real in searched:
            continue
        if name == top or (_is_text(real) and not any(map(session.hidden, {name, real}))):
            searched.add(real)
            batch[real] = name
        if len(batch) == _BATCH:
            yield batch
            batch = {}
    if batch:
        yield batch


def _is_text(path: Path) -> bool:
    try:
        status = path.lstat()
        if not (stat.S_ISREG(status.st_mode) and status.st_size):  # one under /proc may block
            return False
        with path.open("rb", buffering=0) as file:
            return b"\0" not in file.read(SNIFF_BYTES)
    except OSError:
        return False
