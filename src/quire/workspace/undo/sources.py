"""The project's source files: which changes are to source, and a git tree of it all.

The tree answers "is this the tree that was tested". It holds ids and not content, so it copies
nothing. It starts from the project's own index, so that a file which git knows is not even read.
"""

import asyncio
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from quire.core.records import new_id
from quire.core.text import KB
from quire.storage.owners import this_process
from quire.workspace.git import git_fields, git_folder
from quire.workspace.sandbox.host_resources import download_prefixes, temporary_folders
from quire.workspace.undo.build_files import BuildFolders
from quire.workspace.undo.build_output import BuildOutput
from quire.workspace.undo.changes import Changes, PathChange
from quire.workspace.undo.git_files import repository_of
from quire.workspace.undo.log import Saved
from quire.workspace.undo.new_paths import NewPathClassifier
from quire.workspace.undo.saved_files import place_of
from quire.workspace.undo.store import UndoStore, UndoStoreError
from quire.workspace.undo.versions import ABSENT, SMALL, FileVersion, object_id, present_version

_INDEX = "source-index"
_LARGEST_READ = 256 * KB
_DATA_SUFFIXES = (
    *(".h5", ".hdf5", ".nc", ".npy", ".npz", ".mat", ".fits", ".root", ".parquet", ".pt", ".pkl"),
    *(
        ".bin",
        ".raw",
        ".chk",
        ".vtk",
        ".vtu",
        ".dcd",
        ".xtc",
        ".png",
        ".jpg",
        ".tif",
        ".gz",
        ".zip",
    ),
)


async def source_changes(store: UndoStore, changes: Changes) -> Changes:
    """Choose the changes to source: in the project, and neither ignored by git nor built."""

    def may_be_source(path: str, change: PathChange) -> bool:
        is_lost = change.scanned and not change.is_restorable
        return _is_in_work_tree(path) and not (change.is_folder or is_lost)

    built = await built_changes(store, changes)
    possible = {p: c for p, c in changes.items() if p not in built and may_be_source(p, c)}
    asked = [path for path, change in possible.items() if not (change.named or change.scanned)]
    if not asked:
        return possible
    (classifier := NewPathClassifier(store)).forget()
    ignored = await classifier.ignored(asked, {p for p in asked if changes[p].before == ABSENT})
    return {path: change for path, change in possible.items() if path not in ignored}


async def built_changes(store: UndoStore, changes: Changes) -> dict[str, str]:
    """Choose the changes to build output, each with its build's folder or else its own path.

    What a tool such as `write` made is never build output.
    """
    unnamed = {p: c for p, c in changes.items() if _is_in_work_tree(p) and not c.named}
    asked = (f"{path}/" if change.is_folder else path for path, change in unnamed.items())
    classifier = NewPathClassifier(store)
    tops = await classifier.built(asked, changes)
    gone = [p for p, c in unnamed.items() if c.after == ABSENT and _was_built(p, c, changes)]
    deleted = {path: path for path in gone if not await classifier.is_tracked(path)}
    return deleted | {path.removesuffix("/"): top for path, top in tops.items()}


def _is_in_work_tree(path: str) -> bool:
    return path[0] != "/" and not repository_of(path)


def _was_built(path: str, change: PathChange, changes: Changes) -> bool:
    """Tell whether a file that can no longer be read was compiled, or listed an object's inputs."""
    return bool(change.before.product) or (path.endswith(".d") and f"{path[:-1]}o" in changes)


def data_changes(store: UndoStore, changes: Changes, renewed: Collection[str]) -> Iterator[str]:
    """Yield the files that were deleted or overwritten, whether or not git ignores them.

    Overwriting does not count in a build or temporary folder, among downloads, or for the
    `renewed` paths. Nor does deleting what is known by its own name as a build's.
    """
    output = BuildOutput(store.root, changes)
    builds = BuildFolders(str(store.root))
    temporary = (*(f"{folder}/" for folder in temporary_folders()), *download_prefixes())
    for path, change in changes.items():
        if change.before.kind not in ("file", "link", "uncopied") or change.before.product:
            continue
        if repository := repository_of(path):
            yield from [repository] * (path == f"{repository}/HEAD" and change.after == ABSENT)
        elif (top := path[0] != "/" and output.top_of(path)) == path or _was_built(
            path, change, changes
        ):
            continue
        elif change.after == ABSENT or not (
            top or path in renewed or builds.contains(path) or path.startswith(temporary)
        ):
            yield path


def store_content(
    store: UndoStore, version: FileVersion, saves: Mapping[str, Saved], places: Iterable[str]
) -> str | None:
    """Put a small version's content among the store's objects and return its id, if it is found.

    It is looked for there, among the saved files, and at the `places` in the project.
    """
    if version.kind == "link":
        return (
            store.write_object(os.fsencode(version.target)) if version.target else version.content
        )
    if version.kind != "file" or version.size > SMALL:
        return None
    if version.content and (not version.mtime or store.has_loose_object(version.content)):
        return version.content
    saved = saves.get(version.saved)
    files = [place_of(store, saved)] if saved else []
    files += (
        store.root / each
        for each in places
        if present_version(store.root / each, version).matches(version)
    )
    for file in files:
        with suppress(OSError), file.open("rb") as reader:
            return store.write_object(reader.read(version.size))
    return None


class SourceTree:
    """Takes trees of the source files, with an index that starts as the last one saved."""

    def __init__(self, store: UndoStore) -> None:
        self._store = store
        self._index = store.folder / "work" / f"{this_process()}.{new_id()}"
        self._classifier = NewPathClassifier(store)
        self._lock = asyncio.Lock()

    async def take(self, written: Collection[str] = ()) -> str:
        """Return the tree of the files as they are. The `written` ones are always read."""
        async with self._lock:
            self._store.create()
            self._classifier.forget()
            if not self._index.exists():
                await self._open()
            changed, others = await asyncio.gather(
                self._fields("diff-files", "--name-only", "-z"),
                self._fields("ls-files", "--others", "--exclude-standard", "-z"),
            )
            # An earlier tree may have caught a file before anything showed it to be a build's.
            if built := (await self._classifier.built(changed)).keys() - written:
                await self._fields("update-index", "--force-remove", "-z", "--stdin", given=built)
            sources = {*changed, *written, *await self._untracked(others)} - built
            await self._update(sources, set(written))
            return await self._store.write_tree(self._index)

    async def without(self, changes: Changes, saves: Mapping[str, Saved]) -> str:
        """Return the latest tree with these changes reversed, and keep their content for diffs."""
        moved = {change.after.inode: path for path, change in changes.items()}
        rows = []
        for path, change in changes.items():
            before = change.before
            store_content(self._store, change.after, {}, [path])
            content = store_content(self._store, before, saves, [moved.get(before.inode, path)])
            is_there = before.kind in ("file", "link")
            rows.append(_row(path, before, content) if is_there else f"0 {'0' * 40}\t{path}")
        async with self._lock:
            shutil.copy(self._index, earlier := Path(f"{self._index}-before"))
            try:
                rows.sort(key=lambda row: row[0] != "0")  # removals first
                await self._store.fields(
                    "update-index", "-z", "--index-info", index=earlier, given=rows
                )
                return await self._store.write_tree(earlier)
            finally:
                earlier.unlink()

    def close(self) -> None:
        """Save the index, for the next session to start from."""
        with suppress(OSError):
            self._index.replace(self._store.folder / _INDEX)

    async def _open(self) -> None:
        """Copy the last index or else the project's, with its time, by which git judges entries."""
        self._store.drop_damaged_objects()
        root = self._store.root
        git = git_folder(root) if (root / ".git").exists() else None
        for start in (self._store.folder / _INDEX, *([git / "index"] if git else [])):
            with suppress(OSError, UndoStoreError):  # it is missing, damaged, or of another kind
                shutil.copy2(start, self._index)
                entries = await self._fields("ls-files", "--stage", "-v", "-z")
                # Git does not look at submodules, conflicts, or files that it is told to skip.
                unwatched = [e for e in entries if not e.startswith(("H 100", "H 120"))]
                await self._update({each.partition("\t")[2] for each in unwatched}, set())
                return
        self._index.unlink(missing_ok=True)

    async def _untracked(self, others: list[str]) -> list[str]:
        """List the new files, in inner repositories too, but not Quire's own or a build's."""
        built = await self._classifier.built(others)
        found = []
        for name in others:
            if name in built or self._classifier.is_own(name):
                continue
            if name.endswith("/"):
                listing = "ls-files", "--cached", "--others", "--exclude-standard", "-z"
                inner = await git_fields(self._store.runner, self._store.root / name, *listing)
                found += await self._untracked([name + each for each in inner])
            else:
                found.append(name)
        return found

    async def _update(self, paths: set[str], written: set[str]) -> None:
        """Enter paths as they now are. Data goes by its size and time, and is not read."""
        if not paths:
            return
        await self._fields("update-index", "--force-remove", "-z", "--stdin", given=paths)
        to_read = []
        rows = []
        for path, version in await asyncio.to_thread(self._versions, paths):
            is_data = version.size > _LARGEST_READ or path.endswith(_DATA_SUFFIXES)
            is_readable = version.kind == "link" or os.access(self._store.root / path, os.R_OK)
            if is_readable and (not is_data or (path in written and version.size <= SMALL)):
                to_read.append(path)
            elif version.size <= self._store.limits.max_file_bytes:
                rows.append(_row(path, version, None))
        if rows:
            await self._fields("update-index", "-z", "--index-info", given=rows)
        adding = "update-index", "--add", "--remove", "--replace", "--info-only", "-z", "--stdin"
        for is_last_try in (False, False, True) if to_read else ():
            try:
                await self._fields(*adding, given=to_read)
                return
            except UndoStoreError:  # a running program has removed a file while git read it
                if is_last_try:
                    raise

    def _versions(self, paths: set[str]) -> list[tuple[str, FileVersion]]:
        found = []
        for path in sorted(paths):
            with suppress(OSError):
                if (version := present_version(self._store.root / path)).kind in ("file", "link"):
                    found.append((path, version))
        return found

    async def _fields(self, *arguments: str, given: Iterable[str] = ()) -> list[str]:
        return await self._store.fields(*arguments, index=self._index, given=given)


def _row(path: str, version: FileVersion, content: str | None) -> str:
    """Return an index's row. Content that was not read gets an id from its size and time."""
    return f"{version.git_mode} {content or unread_id(version)}\t{path}"


def unread_id(version: FileVersion) -> str:
    return object_id(b"unread %d %d" % (version.size, version.mtime))


async def present_tree(store: UndoStore) -> str:
    """Return the tree of a project's source files."""
    tree = SourceTree(store)
    try:
        return await tree.take()
    finally:
        tree.close()
