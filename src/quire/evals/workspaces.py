"""Making an item's workspace."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from quire.evals.suite import TaskWorkspace
from quire.workspace.files import real

# Only the one commit is left in the workspace, since a later one may hold the answer.
_CHECK_OUT = """git init -q && if ! git fetch -q --depth=1 -- {url} {revision}; then
  git clone -q --mirror -- {url} .git/all &&
  git fetch -q --depth=1 .git/all "$(git -C .git/all rev-parse --verify {revision}^0 || echo none)"
fi && rm -rf .git/all && git checkout -q FETCH_HEAD"""


def fill(root: Path, wanted: TaskWorkspace, folder: Path) -> list[str]:
    """Copy what is to be copied, and return the commands that do the rest."""
    if wanted.kind == "temp-copy":
        source = real(folder / wanted.path)
        for path in (path for path in _contents(source, wanted) if not path.is_relative_to(root)):
            _copy(path, source, root)
    if wanted.kind != "git":
        return wanted.setup
    url = str(folder / wanted.url) if os.path.exists(folder / wanted.url) else wanted.url  # noqa: PTH110
    revision = wanted.commit or wanted.checkout or "HEAD"
    removing = (f"rm -rf -- {quote(name)}" for name in wanted.excludes)
    return [_CHECK_OUT.format(url=quote(url), revision=quote(revision)), *removing, *wanted.setup]


def digest_of(wanted: TaskWorkspace, folder: Path) -> str:
    """Identify the files that a copy starts with."""
    digest, source = hashlib.sha256(), real(folder / wanted.path)
    for path in _contents(source, wanted):
        if ".git" not in (name := path.relative_to(source)).parts and path.is_file():
            with path.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _contents(source: Path, wanted: TaskWorkspace) -> Iterator[Path]:
    """A worktree's `.git` is a file, by which git would reach the original, so it is left out."""
    left = {
        source / name
        for name in (*wanted.excludes, *([".git"] if (source / ".git").is_file() else []))
    }
    for above, folders, files in os.walk(source):
        folders[:] = sorted(name for name in folders if Path(above, name) not in left)
        yield from (
            p for name in (*folders, *sorted(files)) if (p := Path(above, name)) not in left
        )


def _copy(path: Path, source: Path, root: Path) -> None:
    """A link leads to the copy of what it led to, or to the original if that has none."""
    copy = root / path.relative_to(source)
    if path.is_symlink():
        goal = Path(os.path.normpath(path.parent / path.readlink()))
        goal = goal if goal.is_relative_to(source) else real(goal)
        copy.symlink_to(os.path.relpath(goal, path.parent) if goal.is_relative_to(source) else goal)
    elif path.is_dir():
        copy.mkdir()
    elif path.is_file():
        shutil.copy2(path, copy)
