"""One project's store for undo. It shares nothing with the project's own repository."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.process import Runner
from quire.core.records import Record, new_id
from quire.settings.layers import load_configuration
from quire.settings.paths import PROJECT_FOLDER, SAVED, Paths
from quire.settings.schema import UndoSettings
from quire.storage.saving import save_atomically
from quire.workspace.files import digest
from quire.workspace.git import git_launch, git_output, split_fields
from quire.workspace.processes import Processes
from quire.workspace.undo.versions import object_id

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
    "core.fsync": "loose-object",
    "core.fsyncMethod": "batch",
}
_INHERITED = ("GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_ALTERNATE_OBJECT_DIRECTORIES")


class UndoStoreError(ToolError):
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
    """Encode as JSON, in which even a file name that is not UTF-8 survives."""
    try:
        return msgspec.json.encode(record, order="deterministic")
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(record), sort_keys=True).encode()


def decode_record(data: bytes, kind: Any) -> Any:
    if rb"\udc" in data:
        return msgspec.convert(json.loads(data), kind)
    return _decoder(kind).decode(data)


_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


class UndoStore:
    """The folder of a project's turns and saved files. It is also a bare git folder, for trees."""

    folder_in_project = f"{PROJECT_FOLDER}/{SAVED}"
    """Where deleted files are kept if the store is on another file system."""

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
                save_atomically(draft / name, text.encode())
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
        return await git_output(self.runner, launch, max_status, UndoStoreError)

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
        return (await self.output("write-tree", "--missing-ok", index=index)).decode().strip()

    def write_object(self, data: bytes) -> str:
        """Store content as a git object, unless it is there and sound, and return its id."""
        name = object_id(data)
        whole = b"blob %d\0" % len(data) + data
        path = self._object_path(name)
        with suppress(OSError, zlib.error):
            if zlib.decompress(path.read_bytes()) == whole:
                os.utime(path)  # so that it is not pruned before it is logged
                return name
        path.parent.mkdir(exist_ok=True)
        save_atomically(path, zlib.compress(whole, 1), sync=False)
        return name

    def has_loose_object(self, name: str) -> bool:
        with suppress(OSError, zlib.error):
            return (
                hashlib.sha1(zlib.decompress(self._object_path(name).read_bytes())).hexdigest()
                == name
            )
        return False

    def drop_damaged_objects(self, *, reads: bool = False) -> bool:
        """Delete the objects that are empty, as after a loss of power, and tell whether any were.

        Git would take one for the content that it is named after. With `reads`, each one's content
        is checked too.
        """
        damaged: list[Path] = []
        with suppress(OSError):
            for path in self.folder.glob(f"objects/??/{'?' * 38}"):
                name = path.parent.name + path.name
                if not path.stat().st_size or (reads and not self.has_loose_object(name)):
                    damaged.append(path)
        for path in damaged:
            path.unlink(missing_ok=True)
        return bool(damaged)

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Yield a temporary folder inside the store."""
        with tempfile.TemporaryDirectory(dir=self.folder / "work") as folder:
            yield Path(folder)

    def _object_path(self, name: str) -> Path:
        return self.folder / "objects" / name[:2] / name[2:]

    def save_notes(self, notes: SnapshotNotes) -> str:
        """Store the notes and return their name, which thousands of snapshots may share."""
        data = encode_record(notes)
        path = self.folder / "notes" / digest(data)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            save_atomically(path, data)
        return sys.intern(path.name)

    def notes(self, snapshot: Snapshot) -> SnapshotNotes:
        try:
            notes: SnapshotNotes = decode_record(
                (self.folder / "notes" / snapshot.notes).read_bytes(), SnapshotNotes
            )
        except (OSError, ValueError) as error:
            raise UndoStoreError(f"A snapshot in {self.folder} is damaged: {error}.") from None
        return notes


@asynccontextmanager
async def open_store(paths: Paths, root: Path) -> AsyncIterator[UndoStore]:
    """Open a project's store, for a command that belongs to no session."""
    async with aclosing(Processes(root)) as runner:
        yield UndoStore(paths, root, runner, load_configuration(paths, root).settings.undo)
