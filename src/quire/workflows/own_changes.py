"""Separating a run's changes to a file from the user's uncommitted edits in the same file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from quire.core.errors import QuireError
from quire.core.text import format_list
from quire.receipts.commits.repository import Repository
from quire.workspace.undo.changes import PathChange
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.saved_files import place_of
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import ABSENT, FileVersion, object_id, present_version


class GitEntry(NamedTuple):
    """A file in a tree or an index."""

    mode: str
    blob: str


_NO_ENTRY = GitEntry("0", "")


class PartialCommit(NamedTuple):
    """Rows for `git update-index --index-info`: those to commit, and those to stage afterwards."""

    committed: list[str]
    staged: list[str]


class OwnChanges:
    """Applies a run's changes to the files of `HEAD`, and so leaves out everybody else's."""

    def __init__(self, store: UndoStore, repository: Repository) -> None:
        self._store = store
        self._repository = repository
        self._within = store.root.relative_to(repository.top)
        self._saves = {n: saved for log in read_logs(store) for n, saved in log.saves.items()}

    async def separate(self, changes: Mapping[str, Sequence[PathChange]]) -> PartialCommit | None:
        """Return what to commit of each file, or None if all can be committed whole.

        Raise `QuireError` if a change cannot be had without an edit that is not the run's.
        """
        has_head = await self._repository.line("rev-parse", "-q", "--verify", "HEAD", fine=1)
        head = await self._entries("ls-tree", "-r", "-z", "HEAD") if has_head else {}
        if all(self._is_whole(p, made, head.get(p, _NO_ENTRY)) for p, made in changes.items()):
            return None
        index = await self._entries("ls-files", "--stage", "-z")
        part = PartialCommit([], [])
        entangled = []
        are_whole = True
        for path, made in changes.items():
            old = head.get(path, _NO_ENTRY)
            if (new := await self._applied(path, made, old)) is None:
                entangled.append(path)
                continue
            present = present_version(self._store.root / path)
            are_whole = are_whole and old != new == await self._entry(path, present, (), old)
            if new != old:
                staged = await self._merged(index.get(path, _NO_ENTRY), old, new) or new
                part.committed.append(self._row(path, new, old))
                part.staged.append(self._row(path, staged, new if new.blob else old))
        if entangled:
            raise QuireError(
                f"the run's changes to {format_list(entangled, 5)} cannot be separated from your "
                "uncommitted work there, so nothing was committed. Commit that yourself, and go "
                "on with --resume"
            )
        return None if are_whole else part

    def _row(self, path: str, entry: GitEntry, other: GitEntry) -> str:
        """Return an entry's row. A removal needs an id too, and takes the `other` entry's."""
        return f"{entry.mode} {entry.blob or other.blob}\t{self._within / path}"

    async def _entries(self, *listing: str) -> dict[str, GitEntry]:
        """Return the project's files in a listing of a tree or of the index."""
        prefix = f"{self._within}/".removeprefix("./")
        found = {}
        for row in await self._repository.names(*listing, "--", prefix or "."):
            facts, _, path = row.partition("\t")
            mode, *rest = facts.split()
            found[path.removeprefix(prefix)] = GitEntry(mode, max(rest, key=len))
        return found

    def _is_whole(self, path: str, made: Sequence[PathChange], head: GitEntry) -> bool:
        """Tell whether it is plain that only these changes lie between `HEAD` and the file."""
        first = made[0].before
        last = made[-1].after
        return (
            head == (_NO_ENTRY if first == ABSENT else (first.git_mode, first.content))
            and all(one.after.matches(following.before) for one, following in pairwise(made))
            and present_version(self._store.root / path, last).matches(last)
        )

    async def _applied(
        self, path: str, made: Sequence[PathChange], head: GitEntry
    ) -> GitEntry | None:
        """Return `head` with the changes, or None if one of them does not apply."""
        versions = [version for change in made for version in (change.before, change.after)]
        entries = [await self._entry(path, each, versions, head) for each in versions]
        result: GitEntry | None = head
        for before, after in zip(entries[::2], entries[1::2], strict=True):
            if head in (before, after):  # all up to here is committed
                result = after
            elif result and before and after:
                result = await self._merged(result, before, after)
            else:
                result = None
        return result

    async def _entry(
        self, path: str, version: FileVersion, known: Sequence[FileVersion], head: GitEntry
    ) -> GitEntry | None:
        """Store a version as `git add` would. Return None if there is no copy of it."""
        if version.kind in ("absent", "folder"):
            return _NO_ENTRY
        if head.blob and version.content == head.blob:
            return GitEntry(version.git_mode, head.blob)
        if (content := await self._content(path, version, known)) is None:
            return None
        if object_id(content) == head.blob:
            return GitEntry(version.git_mode, head.blob)
        filters = "--no-filters" if version.kind == "link" else f"--path={self._within / path}"
        return GitEntry(version.git_mode, await self._write_blob(content, filters))

    async def _content(
        self, path: str, version: FileVersion, known: Sequence[FileVersion]
    ) -> bytes | None:
        if version.kind == "link" and version.target:
            return os.fsencode(version.target)
        if version.kind not in ("file", "link"):
            return None
        with suppress(QuireError):
            if version.content:
                return await self._store.output("cat-file", "blob", version.content)
        saves = (self._saves.get(each.saved) for each in known if each.matches(version))
        files = [place_of(self._store, saved) for saved in saves if saved]
        if present_version(self._store.root / path, version).matches(version):
            files.insert(0, self._store.root / path)
        for file in files:
            with suppress(OSError), file.open("rb") as reader:
                return reader.read(version.size)
        return None

    async def _merged(self, ours: GitEntry, base: GitEntry, theirs: GitEntry) -> GitEntry | None:
        """Merge three ways. Return None on a conflict."""
        mode = ours.mode if theirs.mode == base.mode else theirs.mode
        if ours.blob in (base.blob, theirs.blob):
            return GitEntry(mode, theirs.blob) if theirs.blob else _NO_ENTRY
        if not all(each.mode.startswith("100") for each in (ours, base, theirs)):
            return None
        with self._store.scratch_folder() as folder:
            files = [folder / name for name in ("ours", "base", "theirs")]
            for file, entry in zip(files, (ours, base, theirs), strict=True):
                file.write_bytes(await self._repository.output("cat-file", "blob", entry.blob))
            try:
                content = await self._repository.output("merge-file", "-p", *map(str, files))
            except QuireError:
                return None
        return GitEntry(mode, await self._write_blob(content, "--no-filters"))

    async def _write_blob(self, content: bytes, filters: str) -> str:
        hashing = "hash-object", "-w", filters, "--stdin"
        return (await self._repository.output(*hashing, stdin=content)).decode().strip()
