"""An item's workspace: making it, and recording the patch that a runner leaves in it."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from shlex import quote

from quire.core.errors import QuireError
from quire.evals.metrics import Metrics, metric_group
from quire.evals.suite import TaskWorkspace
from quire.workspace.files import real_path
from quire.workspace.undo.new_paths import OVER_BUDGET
from quire.workspace.undo.scanner import TOO_LARGE, TreeScanner
from quire.workspace.undo.store import Snapshot, UndoStore

# Only the one commit is left in the workspace, since a later one may hold the answer.
# A submodule comes from the source's own checkout of it, and stays empty if there is none.
_CHECK_OUT = """check_out() {
  git init -q && if ! git fetch -q --depth=1 -- "$1" "$2"; then
    git clone -q --mirror -- "$1" .git/all &&
    git fetch -q --depth=1 .git/all "$(git -C .git/all rev-parse --verify "$2^0" || echo none)"
  fi && rm -rf .git/all && git checkout -q FETCH_HEAD &&
  git ls-tree -rdz HEAD | while IFS=$'\\t' read -rd '' entry path; do
    if [[ $entry == 160000* && -e $1/$path/.git ]]; then
      (cd "./$path" && check_out "$1/$path" "${entry##* }" </dev/null) || exit
    fi
  done
}; check_out"""
_LONG_AGO = 1_000_000_000


def populate(root: Path, workspace: TaskWorkspace, folder: Path) -> list[str]:
    """Copy a workspace's files to `root`, and return the commands that finish setting it up."""
    if workspace.kind == "temp-copy":
        source = real_path(folder / workspace.path)
        for path in (
            path for path in _contents(source, workspace) if not path.is_relative_to(root)
        ):
            _copy(path, source, root)
    if workspace.kind != "git":
        return workspace.setup
    url = str(folder / workspace.url) if os.path.exists(folder / workspace.url) else workspace.url  # noqa: PTH110
    revision = workspace.commit or workspace.checkout or "HEAD"
    removing = (f"rm -rf -- {quote(name)}" for name in workspace.excludes)
    return [
        f"{_CHECK_OUT} {quote(url)} {quote(revision)}",
        *removing,
        *workspace.setup,
    ]


def carry_over(names: Collection[str], worked: Path, fresh: Path) -> None:
    """Make the files `names` of a fresh checkout what they are in `worked`, following no link.

    A new file gets an old date, so that `make` builds it again if it is a product.
    """

    def is_file(path: Path) -> bool:
        return real_path(path.parent) == path.parent and (path.is_symlink() or path.is_file())

    old = {name for name in names if is_file(fresh / name)}
    for name in old:
        (fresh / name).unlink()
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # an empty one goes, since a file may take its place
                (fresh / folder).rmdir()
    for name in (name for name in names if is_file(worked / name)):
        if real_path(folder := (fresh / name).parent) != folder:
            raise QuireError(f"{name} cannot be checked, since its folder is a link.")
        folder.mkdir(parents=True, exist_ok=True)
        (worked / name).rename(fresh / name)
        dates = None if name in old else (_LONG_AGO, _LONG_AGO)
        os.utime(fresh / name, dates, follow_symlinks=False)


def workspace_digest(workspace: TaskWorkspace, folder: Path) -> str:
    """Return a hash of the files that a copied workspace starts with."""
    digest = hashlib.sha256()
    source = real_path(folder / workspace.path)
    for path in _contents(source, workspace):
        if ".git" not in (name := path.relative_to(source)).parts and path.is_file():
            with path.open("rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _contents(source: Path, workspace: TaskWorkspace) -> Iterator[Path]:
    """Yield the paths to copy. A worktree's `.git` file leads to the original, so is left out."""
    excluded = {source / name for name in workspace.excludes}
    if (source / ".git").is_file():
        excluded.add(source / ".git")
    for parent, folders, files in os.walk(source):
        folders[:] = sorted(name for name in folders if Path(parent, name) not in excluded)
        paths = (Path(parent, name) for name in (*folders, *sorted(files)))
        yield from (path for path in paths if path not in excluded)


def _copy(path: Path, source: Path, root: Path) -> None:
    """Copy one path. A link points to its target's copy, or to the original if there is none."""
    copy = root / path.relative_to(source)
    if path.is_symlink():
        target = Path(os.path.normpath(path.parent / path.readlink()))
        target = target if target.is_relative_to(source) else real_path(target)
        copy.symlink_to(
            os.path.relpath(target, path.parent) if target.is_relative_to(source) else target
        )
    elif path.is_dir():
        copy.mkdir()
    elif path.is_file():
        shutil.copy2(path, copy)


_PATHS_AT_ONCE = 200
_TEST_PATH = re.compile(r"(?i)(^|/)(tests?/.|test_[^/]*$|conftest\.py$)|[._-](test|spec)s?\.\w+$")


class PatchRecorder:
    """Recorder of what a runner changed, whether it staged that, committed it or left it new."""

    def __init__(self, store: UndoStore) -> None:
        self._store = store
        self._since = 0.0
        self._before: Snapshot
        self.paths: list[str] = []
        """What the patch changes."""

    async def begin(self) -> None:
        """Take the first snapshot. Its time is a file's, since the clock can be a little ahead."""
        self._before = await self._snapshot()
        (mark := self._store.folder / "began").touch()
        self._since = mark.stat().st_ctime

    async def patch(self) -> tuple[str, Metrics]:
        """Return the patch for `git apply`, and its metrics unless a change was too large."""
        after = await self._snapshot()
        diff_command = "diff-tree", "-r", "--no-renames", self._before.tree, after.tree
        fields = await self._store.fields(*diff_command, "-z", "--name-status")
        paths = self.paths = fields[1::2]
        patch = ""
        for start in range(0, len(paths), _PATHS_AT_ONCE):
            patch += await self._diff_text(diff_command, paths[start : start + _PATHS_AT_ONCE])
        if {TOO_LARGE, OVER_BUDGET} & set(self._touched_without_a_copy(after).values()):
            return patch, {}
        # A new conftest.py can overrule every test.
        old = (
            p for p, how in zip(paths, fields[::2], strict=True) if how != "A" or "conftest" in p
        )
        tests = sum(
            bool(_TEST_PATH.search(p)) for p in (*old, *self._touched_without_a_copy(self._before))
        )
        sizes = {"bytes": len(patch.encode()), "filesChanged": len(paths)}
        return patch, metric_group("patch", testFilesModified=tests, **sizes)

    async def _snapshot(self) -> Snapshot:
        with closing(TreeScanner(self._store)) as scanner:
            return await scanner.take()

    def _touched_without_a_copy(self, snapshot: Snapshot) -> dict[str, str]:
        touched = {}
        for name, why in self._store.notes(snapshot).uncopied.items():
            with suppress(OSError):
                path = self._store.root / name
                if path.is_file() and path.stat().st_ctime > self._since:
                    touched[name] = why
        return touched

    async def _diff_text(self, diff_command: tuple[str, ...], paths: list[str]) -> str:
        command = "--literal-pathspecs", *diff_command, "-p", "--binary", "--", *paths
        try:
            return (await self._store.output(*command)).decode()
        except UnicodeError:  # JSON cannot carry it as text
            if paths[1:]:
                return "".join([await self._diff_text(diff_command, [path]) for path in paths])
            as_ascii = "-c", "diff.default.binary=true", "-c", "core.quotePath=true"
            return (await self._store.output(*as_ascii, *command)).decode()
