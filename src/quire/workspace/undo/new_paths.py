"""Classifying the paths that the index does not know: which to copy and which to leave."""

import asyncio
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from quire.core.records import Record
from quire.settings.paths import PROJECT_FOLDER, WORKTREES
from quire.workspace.git import git_fields
from quire.workspace.undo.build_files import CACHES
from quire.workspace.undo.build_output import BuildOutput
from quire.workspace.undo.store import UndoStore

# Why a path has no copy. These codes are stored, and `report.py` has their descriptions.
IGNORED = "ignored"
OVER_BUDGET = "overBudget"
OWN = "own"
REPOSITORY = "repository"

_ALWAYS_IGNORED = "\n".join(f"{name}/" for name in sorted({*CACHES, ".venv", "node_modules"}))


class NewPaths(Record, frozen=True):
    """The files, links and folders `found` to copy, and why each of the `uncopied` is left."""

    found: dict[str, os.stat_result] = {}
    uncopied: dict[str, str] = {}


def path_and_parents(path: str) -> Iterator[str]:
    """Yield a relative path and the folders above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def is_in_git_folder(path: str) -> bool:
    return ".git" in path.lower().split("/")


class NewPathClassifier:
    """A classifier of new paths. It caches verdicts, so ignored files cost git calls only once."""

    def __init__(self, store: UndoStore) -> None:
        self._store = store
        self._root = store.root
        inside = (own for own in map(Path.resolve, store.paths.roots) if store.root in own.parents)
        self._own = {str(folder.relative_to(store.root)): OWN for folder in inside}
        self._own |= dict.fromkeys((f"{PROJECT_FOLDER}/{WORKTREES}", store.folder_in_project), OWN)
        self._verdicts: dict[str, str | None] = {}
        self._tracked: dict[str, set[str]] = {}

    def forget(self) -> None:
        """Clear the cached verdicts, since the ignore rules may have changed."""
        self._verdicts = dict(self._own)
        self._tracked = {}
        rules = _ALWAYS_IGNORED.encode()
        with suppress(OSError):
            rules += b"\n" + (self._root / ".git/info/exclude").read_bytes()
        if not (path := self._store.folder / "info/exclude").exists() or path.read_bytes() != rules:
            path.write_bytes(rules)

    def is_own(self, path: str) -> bool:
        """Tell whether a path is in one of Quire's own folders."""
        return any(each in self._own for each in path_and_parents(path.rstrip("/")))

    async def ignored(self, paths: list[str], new: Collection[str] = ()) -> set[str]:
        """Choose the paths that git ignores and does not track. It tracks none of the `new`."""
        parents = {path: self._root / path.rpartition("/")[0] for path in paths}
        real = {parent for parent in set(parents.values()) if not _is_beyond_link(parent)}
        asked = [f"./{path}" for path in paths if parents[path] in real]  # git refuses the others
        options = ("--no-index", "--stdin", "-z")
        named = await self._store.fields("check-ignore", *options, given=asked, max_status=1)
        found = (name[2:] for name in named)
        return {path for path in found if path in new or not await self.is_tracked(path)}

    async def built(self, paths: Iterable[str], known: Collection[str] = ()) -> dict[str, str]:
        """Choose the build output that git does not track, as `BuildOutput.tops` gives it."""
        tops = await asyncio.to_thread(BuildOutput(self._root, known).tops, paths)
        return {path: top for path, top in tops.items() if not await self.is_tracked(path)}

    async def classify(self, tops: list[str], files: int, size: int) -> NewPaths:
        """Classify all under these paths. Where they pass the budget, the largest are left out."""
        result = NewPaths()
        counts = Counter[str]()
        sizes = Counter[str]()
        level = {top: top for top in tops}
        top_of = {}
        while level:
            await self._classify([path for path in level if path not in self._verdicts])
            below: dict[str, str] = {}
            for path, top in level.items():
                if reason := self._verdicts[path]:
                    result.uncopied[path] = reason
                elif self._verdicts[top] is None and (status := self._visit(path, top, below)):
                    result.found[path] = status
                    top_of[path] = top
                    counts[top] += 1
                    if status.st_size <= self._store.limits.max_file_bytes:
                        sizes[top] += status.st_size
            waiting = Counter(below.values())
            for top in {*_over_budget(counts + waiting, files), *_over_budget(sizes, size)}:
                self._verdicts[top] = result.uncopied[top] = OVER_BUDGET
                del counts[top], sizes[top]
            level = {path: top for path, top in below.items() if self._verdicts[top] is None}
        kept = {p: s for p, s in result.found.items() if self._verdicts[top_of[p]] is None}
        return NewPaths(kept, result.uncopied)

    def _visit(self, path: str, top: str, below: dict[str, str]) -> os.stat_result | None:
        """Return a path's status, and add a folder's children to `below`."""
        try:
            status = os.lstat(f"{self._root}/{path}")
            if stat.S_ISDIR(status.st_mode):
                below |= {f"{path}/{name}": top for name in os.listdir(f"{self._root}/{path}")}  # noqa: PTH208
        except OSError:
            return None
        return status

    async def _classify(self, paths: list[str]) -> None:
        for path in paths:
            above = filter(None, map(self._verdicts.get, path_and_parents(path)))
            is_repository = path.rpartition("/")[2].lower() == ".git"
            self._verdicts[path] = REPOSITORY if is_repository else next(above, None)
        if asked := [path for path in paths if self._verdicts[path] is None]:
            self._verdicts |= dict.fromkeys(await self.ignored(asked), IGNORED)

    async def is_tracked(self, path: str) -> bool:
        """Tell whether the project's repository, or one inside it, holds a path."""
        above = [*path_and_parents(path)][1:]
        folder = next((f for f in above if os.path.lexists(f"{self._root}/{f}/.git")), "")
        if folder not in self._tracked:
            names = await git_fields(self._store.runner, self._root / folder, "ls-files", "-z")
            self._tracked[folder] = {*names, *(f for name in names for f in path_and_parents(name))}
        return path.removeprefix(f"{folder}/") in self._tracked[folder]


def _is_beyond_link(folder: Path) -> bool:
    """Tell whether a folder's path has a link in it, even one that leads nowhere but to itself."""
    return any(map(os.path.islink, (folder, *folder.parents)))


def _over_budget(weights: Counter[str], budget: int) -> Iterator[str]:
    """Yield the heaviest keys, until the rest fit the budget."""
    total = weights.total()
    for top, weight in weights.most_common() if total > budget else ():
        if total > budget and weight:
            total -= weight
            yield top
