"""One project's private object store. It shares nothing with the project's own repository."""

import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.process import Runner
from quire.core.records import Record, new_id
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import UndoSettings
from quire.workspace.files import store_blob
from quire.workspace.git import git_launch, git_output, split_fields
from quire.workspace.processes import Processes

# These attributes outrank the project's, so that bytes are kept as they are.
_SKELETON = {
    "HEAD": "ref: refs/heads/none\n",
    "config": "[core]\nrepositoryformatversion = 0\n",
    "info/attributes": "* -text -eol -filter -ident -working-tree-encoding !diff\n",
}
_SETTINGS = {
    **dict.fromkeys(("core.fileMode", "core.symlinks", "core.trustCtime"), "true"),
    **dict.fromkeys(("core.ignoreCase", "core.protectNTFS", "core.protectHFS"), "false"),
    **dict.fromkeys(("core.splitIndex", "core.ignoreStat", "core.sparseCheckout"), "false"),
    "core.checkStat": "default",
    "core.compression": "1",
}
_INHERITED = ("GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_ALTERNATE_OBJECT_DIRECTORIES")


class SnapshotError(ToolError):
    """A failure to read or write the store."""


class SnapshotNotes(Record, frozen=True):
    """The facts about a snapshot that a git tree cannot hold. Paths are relative to the project."""

    modes: dict[str, int] = {}
    """The permissions of files that differ from `0o666` or `0o777` less the `umask`."""
    umask: int = 0
    folders: dict[str, int] = {}
    """Every folder, with its permissions."""
    inodes: dict[str, int] = {}
    """The inodes of the files that have other hard links."""
    uncopied: dict[str, str] = {}
    """What is there and was not copied, with a code for why. With none, a path is absent."""


class Snapshot(Record, frozen=True, gc=False):
    """The project at one moment: a git tree, and the name of its notes."""

    tree: str
    notes: str


def encode_record(record: Record) -> bytes:
    """Encode as JSON in ASCII, in which a file name that is not UTF-8 survives."""
    return json.dumps(msgspec.to_builtins(record), sort_keys=True).encode()


def decode_record(data: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(data), kind)


class SnapshotStore:
    """A bare git folder that holds one project's snapshots, their notes and the turns' logs."""

    def __init__(self, paths: Paths, root: Path, runner: Runner, limits: UndoSettings) -> None:
        self.folder = paths.snapshots_of(root).resolve()
        self.paths = paths
        self.root = root
        self.runner = runner
        self.limits = limits

    def create(self) -> None:
        """Create the store atomically, unless it exists."""
        if self.folder.exists():
            return
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder.with_name(new_id())
        try:
            for name in ("objects", "refs", "info", "turns", "work"):
                (draft / name).mkdir(parents=True)
            for name, text in _SKELETON.items():
                (draft / name).write_text(text)
            draft.rename(self.folder)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not self.folder.exists():  # else another Quire was quicker
                raise

    async def output(
        self, *arguments: str, index: Path | None = None, stdin: bytes = b"", max_status: int = 0
    ) -> bytes:
        """Run git on the store. A status above `max_status` raises."""
        launch = git_launch(self.root, *arguments, settings=_SETTINGS)
        places = {
            "GIT_DIR": str(self.folder),
            "GIT_WORK_TREE": str(self.root),
            "GIT_INDEX_FILE": str(index or self.folder / "index"),
        }
        environment = {**launch.env, **dict.fromkeys(_INHERITED), **places}
        launch = replace(launch, env=environment, stdin=stdin, timeout=None)
        return await git_output(self.runner, launch, max_status, SnapshotError)

    async def fields(
        self,
        *arguments: str,
        index: Path | None = None,
        given: Iterable[str] = (),
        max_status: int = 0,
    ) -> list[str]:
        """Run git with NUL-ended fields going in and coming out."""
        stdin = os.fsencode("".join(f"{field}\0" for field in given))
        output = await self.output(*arguments, index=index, stdin=stdin, max_status=max_status)
        return split_fields(output)

    async def write_tree(self, index: Path) -> str:
        return (await self.output("write-tree", index=index)).decode().strip()

    def save_notes(self, notes: SnapshotNotes) -> str:
        """Store the notes and return their name, which thousands of snapshots may share."""
        return sys.intern(store_blob(self.folder / "notes", encode_record(notes), "").name)

    def notes(self, snapshot: Snapshot) -> SnapshotNotes:
        try:
            notes: SnapshotNotes = decode_record(
                (self.folder / "notes" / snapshot.notes).read_bytes(), SnapshotNotes
            )
        except (OSError, ValueError) as error:
            raise SnapshotError(f"A snapshot in {self.folder} is damaged: {error}.") from None
        return notes


@asynccontextmanager
async def open_store(paths: Paths, folder: Path) -> AsyncIterator[SnapshotStore]:
    """Open the snapshots of the nearest folder, this one or one above it, that has any."""
    roots = (each for each in (folder, *folder.parents) if paths.snapshots_of(each).exists())
    root = next(roots, folder)
    async with aclosing(Processes(root)) as runner:
        yield SnapshotStore(paths, root, runner, load_configuration(paths, root).settings.undo)
