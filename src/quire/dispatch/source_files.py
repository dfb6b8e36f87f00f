"""Comparing the source files of a node's copy with the project's, by their content.

The ids of their trees cannot say whether the two are the same. A tree enters data files by size
and time, and others as git's filters store them.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from quire.dispatch.protocol import REPORT_FOLDERS
from quire.workspace.git import tree_entries
from quire.workspace.undo.sources import unread_id
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import present_version, with_content


async def files_by_content(store: UndoStore, tree: str) -> dict[str, str]:
    """Return the mode and the id of each file of a tree that has just been taken.

    A file that it has by size and time is read, if it is still as it was.
    """
    files = await tree_entries(store, tree)

    def read_data_files() -> None:
        for name, entry in files.items():
            with suppress(OSError):
                if entry.endswith(unread_id(present_version(store.root / name))):
                    files[name] = _entry_of(store.root / name) or entry

    await asyncio.to_thread(read_data_files)
    return files


async def differing_files(store: UndoStore, tree: str, theirs: Mapping[str, str]) -> list[str]:
    """Name the files in which a tree that has just been taken differs from `files_by_content`."""
    ours = await tree_entries(store, tree)

    def differs(name: str) -> bool:
        if name.startswith(REPORT_FOLDERS):
            return False
        entry = theirs.get(name)
        if entry is None or name.startswith("/") or ".." in name.split("/"):
            return True
        return entry != ours.get(name) and entry != _entry_of(store.root / name)

    return await asyncio.to_thread(lambda: sorted(filter(differs, ours.keys() | theirs.keys())))


def _entry_of(path: Path) -> str | None:
    with suppress(OSError):
        version = present_version(path)
        version = with_content(path, version) if version.kind == "file" else version
        return f"{version.git_mode} {version.content}" if version.content else None
    return None
