"""Candidates' worktrees: copies of the user's files as they are now, removed on every path."""

import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.process import Runner
from quire.dispatch.records import CandidateEdit, StoredFile, load_batch, save_batch
from quire.settings.paths import PROJECT_FOLDER, WORKTREES, Paths
from quire.settings.schema import UndoSettings
from quire.storage.owners import is_alive, this_process
from quire.workspace.files import create_quire_folder, real_path, store_blob
from quire.workspace.git import PLAIN_DIFF, git_fields, git_launch, git_output
from quire.workspace.undo.new_paths import NewPathClassifier
from quire.workspace.undo.pruning import delete_store
from quire.workspace.undo.scanner import TOO_LARGE, TreeScanner
from quire.workspace.undo.store import Snapshot, UndoStore, decode_record, encode_record

_OWNER = "owner"
_MAX_PATCHED = 300  # files, which is more than a judge is shown
_ELSEWHERE_SECONDS = 7 * 24 * 3600  # for which another machine's are left alone


class Worktree:
    """A candidate's copy of the project. It has no branch, and submodules are plain files."""

    def __init__(self, paths: Paths, path: Path, runner: Runner, limits: UndoSettings) -> None:
        self.path = path
        self._paths = paths
        self._store = UndoStore(paths, path, runner, limits)
        self._start = self._store.folder / "start"

    async def fill(self, project: UndoStore, tree: str) -> None:
        """Make the worktree, with the files of one of the project's snapshots."""
        runner = project.runner
        self.path.mkdir()
        if (project.root / ".git").exists():  # so that git works there; one with no commit refuses
            adding = ("worktree", "add", "--detach", "--no-checkout", str(self.path))
            await git_fields(runner, project.root, *adding)
        if (self.path / ".git").exists():
            await git_output(runner, git_launch(self.path, "read-tree", "HEAD"))
        with project.scratch_folder() as folder:
            index = folder / "index"
            await project.output("read-tree", tree, index=index)
            names = await project.fields("ls-files", "-z", index=index)
            # A build's folder names the place where it was made, so a copy of it is of no use.
            built = await NewPathClassifier(project).built(names)
            wanted = (name for name in names if built.get(name, name) == name)
            copying = ("checkout-index", f"--prefix={self.path}/", "-z", "--stdin")
            await project.fields(*copying, index=index, given=wanted)

    async def begin(self) -> None:
        """Take what is there now, after any set-up, as the start."""
        with closing(TreeScanner(self._store)) as scanner:
            self._start.write_bytes(encode_record(await scanner.take()))

    async def changes(self) -> tuple[list[CandidateEdit], str]:
        """Save what has changed, apart from build output, and return it as edits and a patch."""
        start: Snapshot = decode_record(self._start.read_bytes(), Snapshot)
        with closing(TreeScanner(self._store)) as scanner:
            trees = start.tree, (await scanner.take()).tree
        known = self._store.notes(start).uncopied
        too_large = {
            p for p, why in scanner.uncopied.items() if why == TOO_LARGE and p not in known
        }
        raw = await self._store.fields("diff-tree", "-r", "-z", "--no-renames", *trees)
        built = await NewPathClassifier(self._store).built({*too_large, *raw[1::2]}, raw[1::2])
        uncopied = (too_large | (scanner.uncopied.keys() & raw[1::2])) - built.keys()
        edits = [CandidateEdit(path, None, None, is_uncopied=True) for path in sorted(uncopied)]
        for about, path in zip(raw[::2], raw[1::2], strict=True):
            if path in uncopied or path in built:
                continue
            old_mode, new_mode, old, new, _ = about[1:].split()
            edits.append(
                CandidateEdit(
                    path,
                    await self._store_blob(old, old_mode),
                    await self._store_blob(new, new_mode),
                )
            )
        shown = (f":(literal){edit.path}" for edit in edits[:_MAX_PATCHED])
        patching = ("diff-tree", "-r", "-p", *PLAIN_DIFF, *trees, "--", *shown)
        patch = await self._store.output(*patching) if edits else b""
        return edits, patch.decode(errors="replace")

    async def _store_blob(self, blob: str, mode: str) -> StoredFile | None:
        if not int(mode):
            return None
        content = await self._store.output("cat-file", "blob", blob)
        return StoredFile(store_blob(self._paths.blobs, content, ".bin").name, mode)


async def snapshot_tree(store: UndoStore) -> str:
    with closing(TreeScanner(store)) as scanner:
        return (await scanner.take()).tree


def new_group(root: Path, name: str) -> Path:
    """Make the folder for one batch's worktrees, marked as this process's."""
    group = create_quire_folder(root, WORKTREES, is_ignored=True) / name
    group.mkdir()
    (group / _OWNER).write_text(this_process())
    return group


async def remove_group(paths: Paths, runner: Runner, root: Path, group: Path) -> None:
    for path in (path for path in group.iterdir() if path.is_dir() and not path.is_symlink()):
        for folder, _, _ in os.walk(path):  # a build may have left one that cannot be emptied
            Path(folder).chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
        await git_fields(runner, root, "worktree", "remove", "--force", "--force", str(path))
        delete_store(paths, paths.snapshots_of(path))
    shutil.rmtree(group, ignore_errors=True)


async def clear_abandoned_worktrees(
    paths: Paths, runner: Runner, root: Path, limits: UndoSettings
) -> None:
    """Remove what killed orchestrators left, after adding the candidates' work to their batches."""
    for group in _abandoned_groups(root):
        for path in filter(Path.is_dir, group.iterdir()):
            with suppress(QuireError, OSError, ValueError):  # as when it had not begun
                record = load_batch(paths, root, group.name)
                edits, _ = await Worktree(paths, path, runner, limits).changes()
                save_batch(
                    paths, replace(record, candidates={path.name: edits} | record.candidates)
                )
        await remove_group(paths, runner, root, group)


def _abandoned_groups(root: Path) -> list[Path]:
    found = []
    for mark in (root / PROJECT_FOLDER / WORKTREES).glob(f"*/{_OWNER}"):
        with suppress(OSError, ValueError):
            if real_path(mark) == mark and not is_alive(mark.read_text(), mark, _ELSEWHERE_SECONDS):
                found.append(mark.parent)
    return found
