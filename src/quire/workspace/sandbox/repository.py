"""The parts of a git repository that a commit must write, and those that name programs."""

import os
from collections.abc import Iterator
from pathlib import Path

from quire.core.process import Runner, ignore
from quire.core.records import Record
from quire.workspace.files import real_path
from quire.workspace.git import git_fields, git_launch

_CONTROLS = ("config", "config.worktree", "commondir", "gitdir", "hooks")


class GitFolders(Record, frozen=True):
    """The paths of a repository that a sandbox must open or guard.

    `controls` decide what git runs later, outside the sandbox. Not all of them exist.
    """

    writable: tuple[Path, ...] = ()
    controls: tuple[Path, ...] = ()


async def find_git_folders(root: Path, runner: Runner) -> GitFolders:
    """Ask git for the folders and control files of the repository that holds `root`."""
    queries = ("--show-toplevel", "--git-dir", "--git-common-dir")
    output = bytearray()
    launch = git_launch(root, "rev-parse", "--path-format=absolute", *queries)
    if await runner.run(launch, output.extend, ignore) != 0:
        return GitFolders()
    lines = os.fsdecode(bytes(output)).splitlines()
    if len(lines) != len(queries):
        return GitFolders()
    top, git_dir, common = map(Path, lines)
    listed = await git_fields(runner, root, "config", "-z", "--show-origin", "--list")
    entries = [(origin, *entry.partition("\n")[::2]) for origin, entry in _pairs(listed)]
    named = [
        top / os.path.expanduser(value if key == "core.hookspath" else origin[5:])  # noqa: PTH111
        for origin, key, value in entries
        if origin.startswith("file:")
    ]
    worktrees = [git_dir / value for _, key, value in entries if key == "core.worktree"]
    if (git_dir / "gitdir").is_file():
        worktrees.append((git_dir / (git_dir / "gitdir").read_text().strip()).parent)
    # A `.git` file could name any repository. One that names this folder in turn is really its.
    points_back = git_dir == top / ".git" or top in (real_path(path) for path in worktrees)
    is_ours = points_back and git_dir.is_relative_to(common)
    controls = [
        *controls_of(common),
        *(path for path in set(named) if not root.is_relative_to(real_path(path))),
        *([top / ".git"] if git_dir != top / ".git" else []),
    ]
    return GitFolders((common,) if is_ours else (), tuple(controls))


def controls_of(git_folder: Path) -> Iterator[Path]:
    """Yield the controls of a git folder, its linked work trees and its submodules."""
    yield from (git_folder / name for name in _CONTROLS)
    for folder, inner, names in (
        step for kind in ("worktrees", "modules") for step in os.walk(git_folder / kind)
    ):
        if "HEAD" in names:
            inner.clear()
            yield from controls_of(Path(folder))


def _pairs(items: list[str]) -> Iterator[tuple[str, str]]:
    return zip(items[::2], items[1::2], strict=True)
