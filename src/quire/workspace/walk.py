"""Listing the files that a search should cover."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path

from quire.core.errors import ToolError
from quire.core.process import Runner, ignore
from quire.settings.paths import PROJECT_FOLDER
from quire.workspace.git import git_fields

SEARCH_SECONDS = 30

_ALWAYS_SKIPPED = frozenset({".git", PROJECT_FOLDER})
_GENERATED = {
    "node_modules", "dist", "build", "coverage", "target",
    ".venv", ".next", ".cache", ".pytest_cache", ".turbo", "__pycache__",
}  # fmt: skip


async def walk(
    top: Path,
    root: Path,
    runner: Runner,
    glob: str | None,
    everything: bool,
    depth: int | None = None,
    *,
    base: Path | None = None,
    on_link: Callable[[Path, bool], object] = ignore,
) -> AsyncIterator[os.DirEntry[str]]:
    """Yield what is under `top` and fits the glob, in path order. Links are not followed.

    The glob may be relative to `top` or to the project's `root`. Unless `everything` is set,
    what git ignores and the usual generated folders are left out, but never `top` itself. A folder
    in which git tracks something is not taken for a generated one. A `depth` bounds the levels.
    A `base` stands in for `top` in the glob. `on_link` is given each link to a folder that is not
    a generated one, and whether git ignores it.
    """
    fits = compile_glob(glob) if glob else None
    pending = _list_folder(top)
    ignored = set() if everything else await _ignored_paths(top, runner)
    bases = {base or top, root}
    repositories = [top]
    tracked = set[str]()
    while pending:
        entry = pending.pop()
        is_folder = entry.is_dir(follow_symlinks=False)
        if _is_linked_folder(entry, everything):
            on_link(Path(entry.path), entry.path in ignored)
        if entry.name in _ALWAYS_SKIPPED or entry.path in ignored:
            continue
        if is_folder and not everything and entry.name in _GENERATED:
            while repositories:  # most walks never need to ask
                tracked |= await _tracked_paths(repositories.pop(), runner)
            if entry.path not in tracked:
                continue
        if fits is None or any(fits(entry.path.removeprefix(f"{each}/")) for each in bases):
            yield entry
        if is_folder and (depth is None or len(Path(entry.path).relative_to(top).parts) < depth):
            await asyncio.sleep(0)
            with suppress(OSError):  # one unreadable folder should not end the search
                inside = _list_folder(Path(entry.path))
                if not everything and any(item.name == ".git" for item in inside):
                    ignored |= await _ignored_paths(Path(entry.path), runner)
                    repositories.append(Path(entry.path))
                pending += inside


def _is_linked_folder(entry: os.DirEntry[str], everything: bool) -> bool:
    if not entry.is_symlink() or entry.name in _ALWAYS_SKIPPED:
        return False
    return (everything or entry.name not in _GENERATED) and os.path.isdir(entry)  # noqa: PTH112


def compile_glob(pattern: str) -> Callable[[str], bool]:
    """Compile a glob for relative paths. A pattern without a slash matches a name at any depth.

    Characters that look the same match each other.
    """
    from wcmatch import glob

    from quire.workspace.lookalikes import appearance

    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.MATCHBASE
    try:
        match = glob.compile(appearance(pattern).removeprefix("./"), flags=flags).match
    except Exception as error:  # the library's limit errors share no base class
        raise ToolError(f"The glob cannot be used: {error}. Simplify it.") from None
    return lambda path: match(appearance(path))


def _list_folder(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name, reverse=True)


async def _ignored_paths(folder: Path, runner: Runner) -> set[str]:
    """Ask git what it ignores. Outside a repository it fails, and nothing is ignored."""
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {str(folder / name) for name in await git_fields(runner, folder, "ls-files", *options)}


async def _tracked_paths(folder: Path, runner: Runner) -> set[str]:
    """Ask git what it tracks under the names of generated folders, with the folders above that."""
    patterns = (f":(glob)**/{name}{rest}" for name in _GENERATED for rest in ("", "/**"))
    found = set[str]()
    for name in await git_fields(runner, folder, "ls-files", "-z", "--", *patterns):
        while name and name not in found:
            found.add(name)
            name = name.rpartition("/")[0]
    return {str(folder / name) for name in found}
