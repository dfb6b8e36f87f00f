"""The `read` tool."""

import io
import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec.structs import replace

from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.paths import as_path
from quire.core.text import KB, MB, format_count, format_list, format_size
from quire.core.tool import ResultExtent, ToolContext, ToolResult, tool
from quire.workspace import formats
from quire.workspace.files import MAX_WHOLE_FILE, digest, display_path, fingerprint, open_regular
from quire.workspace.lines import MAX_LINES, last_lines, line_part, next_lines, skip_lines
from quire.workspace.textfile import TextFile, is_notebook
from quire.workspace.tool_helpers import NotEmpty, Positive, check_path, reads_path

if TYPE_CHECKING:
    from quire.workspace.notebooks import Notebook

_MOST_PLOTS = 8
_ROOM_FOR_A_PLOT = 6 * KB


@tool(capability="read-only", kind="read", effects=reads_path, cap=50 * KB)
async def read(
    session: ToolContext,
    path: NotEmpty,
    offset: Positive = 1,
    limit: Positive = MAX_LINES,
    tail: Positive | None = None,
    *,
    column: Positive | None = None,
    pages: str | None = None,
    variable: str | None = None,
) -> ToolResult:
    """Read a file: `limit` lines from line `offset`, or the last `tail` lines.

    Files may be of any size. A notebook is shown as cells, and a PDF as text: all of it, or its
    `pages`, as in "2,5-7". NumPy, HDF5 and NetCDF files are summarised: all variables, or those
    that fit `variable`, a name, group or glob. An image or a notebook's plot is shown to a model
    that can see, and any other binary file is described. A long line is shortened: with `column`,
    line `offset` alone is shown unshortened, from that byte of it on.
    """
    (judged,) = session.effects
    assert isinstance(judged, Reads)
    target = as_path(str(judged.path))
    if not os.path.lexists(target):
        check_path(session.root, path, session.hidden)
        if near := _neighbours(session, target):
            raise ToolError(f"{path}: No such file or directory. {near}")
    limit = min(limit, MAX_LINES)
    hashes = {}
    notebook = None
    source: BinaryIO
    with open_regular(target) as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(formats.SNIFF_BYTES)
        if kind := formats.data_format(start, target.suffix):
            from quire.workspace.data import DataRequest, describe

            most = (sys.maxsize, MAX_WHOLE_FILE) if tail else (limit, session.limit)
            request = DataRequest(kind, pages, variable, 0 if tail else offset - 1, *most)
            text, is_counted = await describe(target, request, session.runner)
            source = io.BytesIO(text)
        elif kind := formats.binary_kind(start):
            return _binary(session, file, f"{path} is {format_size(size)}: {kind}.", size)
        else:
            source, notebook, hashes[str(target)] = _text_of(target, file, start, size)
            is_counted = size <= MAX_WHOLE_FILE or notebook is not None
        source.seek(0)
        total = await skip_lines(source, sys.maxsize) if is_counted else None
        source.seek(0)
        if column:
            result = await _part_of_line(source, offset, column, session.limit)
        elif tail:
            result = _tail(source, min(tail, MAX_LINES), total, session.limit)
        else:
            result = await _page(source, offset, limit, total, session.limit)
    assert result.extent is not None
    extent = replace(result.extent, total_bytes=None if column or not hashes else size)
    result = ToolResult(result.text or f"{path} is empty.", extent=extent, hashes=hashes)
    if notebook and session.vision and not column:
        first = extent.offset or extent.total - extent.shown + 1
        return _with_plots(session, result, notebook, range(first, first + extent.shown))
    return result


def _text_of(
    path: Path, file: BinaryIO, start: bytes, size: int
) -> "tuple[BinaryIO, Notebook | None, str]":
    """Return what to show of a file whose `start` has been read, and its fingerprint."""
    may_be_cells = is_notebook(path) and size <= 10 * MAX_WHOLE_FILE
    if not may_be_cells and size > MB:
        return file, None, fingerprint(file)
    rest = max(0, (size or MAX_WHOLE_FILE) - len(start))  # files in /proc have no size
    data = start + file.read(rest)
    notebook = TextFile.of(path, data).notebook if may_be_cells else None
    source = io.BytesIO(notebook.text.encode() if notebook else data)
    return source, notebook, digest(data) if size <= MAX_WHOLE_FILE else fingerprint(file)


def _with_plots(
    session: ToolContext, result: ToolResult, notebook: "Notebook", lines: range
) -> ToolResult:
    """Add the first plots that these lines name."""
    most = min(_MOST_PLOTS, max(1, session.limit // _ROOM_FOR_A_PLOT))
    plots = list(islice(notebook.plots(lines), most + 1))
    images = tuple(formats.store_image(session.blobs, *plot[1:]) for plot in plots[:most])
    rest = "".join(
        f"[The first {most} of the plots are shown. For more: offset={line}]\n"
        for line, *_ in plots[most:]
    )
    return replace(result, text=result.text + rest, images=images)


def _neighbours(session: ToolContext, missing: Path) -> str | None:
    """Say what is near a missing file of the project, for a model that has guessed its name."""
    folder = next(filter(os.path.isdir, missing.parents))
    if not folder.is_relative_to(session.root):
        return None
    seen = (each for each in islice(folder.glob("[!.]*"), 1_000) if not session.hidden(each))
    names = sorted(display_path(session.root, each) for each in seen)
    return f"Nearby: {format_list(names, 12)}." if names else None


async def _page(
    file: BinaryIO, offset: int, limit: int, total: int | None, room: int
) -> ToolResult:
    skipped = await skip_lines(file, offset - 1)
    page = await next_lines(file, limit, room)
    if offset > 1 and not page.lines:
        raise ToolError(f"The file has only {format_count(skipped, 'line')}. Use a smaller offset.")
    end = skipped + len(page.lines)
    more = f"offset={end + 1}" if page.more else None
    extent = ResultExtent("lines", len(page.lines), total or end, total is None and page.more, more)
    extent = replace(extent, offset=offset)
    return ToolResult("".join(page.lines), extent=extent)


async def _part_of_line(file: BinaryIO, number: int, column: int, room: int) -> ToolResult:
    skipped = await skip_lines(file, number - 1)
    if not file.read(1):
        raise ToolError(f"The file has only {format_count(skipped, 'line')}. Use a smaller offset.")
    file.seek(-1, os.SEEK_CUR)
    part = await line_part(file, column, room)
    if column > max(1, part.length):
        size = format_count(part.length, "byte")
        raise ToolError(f"Line {number} has only {size}. Use a smaller column.")
    following = column + part.size
    more = (
        f'offset={number}, options={{"column":{following}}}' if following <= part.length else None
    )
    extent = ResultExtent("bytes", part.size, part.length, next=more, column=column)
    return ToolResult(part.text or "\n", extent=extent)


def _tail(file: BinaryIO, count: int, total: int | None, room: int) -> ToolResult:
    page = last_lines(file, count, room)
    shown = len(page.lines)
    extent = ResultExtent(
        "lines", shown, total or shown, total is None and page.more, from_end=True
    )
    return ToolResult("".join(page.lines), extent=extent)


def _binary(session: ToolContext, file: BinaryIO, description: str, size: int) -> ToolResult:
    file.seek(0)
    media_type = formats.image_type(file.read(formats.SNIFF_BYTES))
    if media_type is None:
        return ToolResult(description)
    if not session.vision:
        return ToolResult(f"{description} This model cannot see images.")
    if size > formats.MAX_IMAGE_BYTES:
        most = format_size(formats.MAX_IMAGE_BYTES)
        return ToolResult(f"{description} Images over {most} are not shown. Make a smaller copy.")
    file.seek(0)
    image = formats.store_image(session.blobs, file.read(), media_type)
    return ToolResult(description, images=(image,))
