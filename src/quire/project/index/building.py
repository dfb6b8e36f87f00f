"""Incremental updates of the code index, whoever has changed the files."""

import asyncio
import os
import sqlite3
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path, PurePath

import msgspec

from quire.core.errors import ToolError
from quire.core.events import Progress
from quire.core.process import Launch, Runner
from quire.core.records import to_json
from quire.core.text import one_line, repair_unicode
from quire.project.index.records import ScannedFile
from quire.project.index.store import IndexStore
from quire.project.languages import index_grammar_for, is_unread_source
from quire.workspace.capture import OutputCapture
from quire.workspace.walk import walk

MAX_FILES = 200_000
MAX_PROCESSES = 4  # a login node may allow few

_FILES_PER_PROCESS = 150
_BATCH = 100
_TOO_NEW_SECONDS = 0.05
"""A file this new could change again, unseen, within one tick of the file system's clock."""
_SCANNER = (sys.executable, "-X", "utf8", "-P", "-m", "quire.project.index.scanning")


@asynccontextmanager
async def current_index(
    database: Path, root: Path, runner: Runner, show: Callable[[Progress], object]
) -> AsyncIterator[IndexStore]:
    """Yield the index of the files as they are. A build that is cut short keeps what it did."""
    try:
        with closing(_open_store(database)) as store:
            await _update(store, root, runner, show)
            yield store
    except sqlite3.Error as error:
        if not isinstance(error, sqlite3.OperationalError):
            database.unlink(missing_ok=True)
        raise ToolError(f"The index in {database} failed: {error}. Try again.") from None


def _open_store(database: Path) -> IndexStore:
    try:
        return IndexStore(database)
    except sqlite3.OperationalError:  # it is busy or out of reach, and not damaged
        raise
    except sqlite3.DatabaseError:
        database.unlink(missing_ok=True)
        return IndexStore(database)


async def _update(
    store: IndexStore, root: Path, runner: Runner, show: Callable[[Progress], object]
) -> None:
    stamps = await _file_stamps(root, runner)
    known = dict(store.rows("SELECT path, stamp FROM files"))
    if gone := known.keys() - stamps.keys():
        store.remove(gone)
    stale = [path for path, stamp in stamps.items() if not stamp or known.get(path) != stamp]
    found: list[tuple[str, str, ScannedFile]] = []
    done = 0

    def on_scanned(path: str, scanned: ScannedFile) -> None:
        nonlocal done
        found.append((path, stamps[path], scanned))
        done += 1

    def flush() -> None:
        batch = found[:]
        found[:] = []
        store.put(batch)
        if len(stale) > _BATCH:
            show(Progress("indexing the code", done, len(stale)))

    count = min(MAX_PROCESSES, os.cpu_count() or 1, -(-len(stale) // _FILES_PER_PROCESS))
    scans = [
        asyncio.create_task(_run_scanner(deque(stale[n::count]), root, runner, on_scanned))
        for n in range(count)
    ]
    try:
        while scans and not all(scan.done() for scan in scans):
            await asyncio.wait(scans, timeout=0.1)
            flush()
        await asyncio.gather(*scans)
    finally:
        for scan in scans:
            scan.cancel()
        await asyncio.gather(*scans, return_exceptions=True)


async def _file_stamps(root: Path, runner: Runner) -> dict[str, str]:
    stamps = {}
    recent = time.time() - _TOO_NEW_SECONDS
    async for entry in walk(root, root, runner, None, everything=False):
        path = entry.path[len(str(root).rstrip("/")) + 1 :]
        has_suffix = "." in entry.name
        name = PurePath(entry.name)
        is_source = not has_suffix or index_grammar_for(name) or is_unread_source(name)
        if is_source and entry.is_file(follow_symlinks=False) and repair_unicode(path) == path:
            with suppress(OSError):
                status = entry.stat()
                if has_suffix or status.st_mode & 0o100:
                    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                    stamps[path] = "" if recent < status.st_ctime < recent + 1 else stamp
        if len(stamps) > MAX_FILES:
            raise ToolError(
                f"{root} has over {MAX_FILES:,} source files, which is too many to index. Work in "
                "a part of it, or have git ignore some."
            )
    return stamps


async def _run_scanner(
    paths: deque[str], root: Path, runner: Runner, on_scanned: Callable[[str, ScannedFile], None]
) -> None:
    """Scan files in a child process. If it dies, skip the file it was reading and start another."""
    decode = msgspec.json.Decoder(ScannedFile).decode
    unfinished = bytearray()
    errors = OutputCapture()

    def on_output(chunk: bytes) -> None:
        *lines, unfinished[:] = (unfinished + chunk).split(b"\n")
        for line in lines:
            on_scanned(paths.popleft(), decode(line))

    while paths:
        unfinished.clear()
        status = await runner.run(
            Launch(_SCANNER, root, stdin=to_json(list(paths))), on_output, errors
        )
        if status > 0:
            why = one_line(errors.text.strip().rpartition("\n")[2], 200)
            raise ToolError(f"The parser cannot start: {why}.")
        if paths and status:
            skipped = ScannedFile(fault="more than the parser can take", is_skipped=True)
            on_scanned(paths.popleft(), skipped)
