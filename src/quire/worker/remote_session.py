"""The surroundings of a worker in a node's copy of the project, which shares no files."""

import asyncio
import json
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.records import to_json
from quire.dispatch import protocol
from quire.dispatch.folder_names import FolderRenamer
from quire.dispatch.workdir import TURN_LINKS
from quire.ledger.entries import ToolReturned
from quire.settings.paths import Paths
from quire.settings.project_ids import project_key
from quire.settings.trust import hash_project_folder, update_consent
from quire.workspace.files import real_path

_BLOB_NAME = re.compile(rb"\b[0-9a-f]{16}\.\w+")


class RemoteSession:
    """Gives a run folders of its own on the node, and speaks to the orchestrator in its paths.

    Output is written by a thread, so that a long frame on a slow line holds up no heartbeat.
    """

    def __init__(self, spec: protocol.Spec, write: Callable[[bytes], None]) -> None:
        assert spec.remote
        self._setup = setup = spec.remote
        self._root = root = real_path(Path(spec.root))
        shared = Paths.from_environment()
        # One worker at a time holds a copy, so each clears away what a killed one has left.
        self._folder = folder = real_path(shared.state / "runs" / project_key(root))
        self._added_list = folder / "added"
        self._stores = root.parent / TURN_LINKS / "stores"
        """Where undo's logs outlast the run, since the merge reads its deletions from them."""
        self.paths = Paths(folder / "config", folder / "data", folder / "state", shared.cache)
        places = {setup.root: root, setup.config: self.paths.config, setup.blobs: self.paths.blobs}
        self.inward = FolderRenamer({there: str(here) for there, here in places.items()})
        self.outward = FolderRenamer({str(here): there for there, here in places.items()})
        moved = self.inward(replace(spec, remote=None))
        own = str(self.paths.sessions)
        self.spec = replace(moved, root=str(root), project=str(root), folder=own, remote=setup)
        self._write = write
        self._writer = ThreadPoolExecutor(1)
        self._sent_blobs: set[bytes] = set()

    @asynccontextmanager
    async def set_up(self) -> AsyncIterator[None]:
        """Put the user's files and consent in place for a block, and then finish the output."""
        try:
            await asyncio.to_thread(self._put_files)
            yield
        finally:
            await asyncio.to_thread(self._clear)
            await asyncio.to_thread(self._writer.shutdown)

    def send(self, frame: protocol.Output) -> None:
        """Send a frame, after the blobs that it names. The model goes by the node's paths."""
        if isinstance(frame, protocol.Recorded) and isinstance(frame.entry, ToolReturned):
            hashes = {self.outward(path): known for path, known in frame.entry.hashes.items()}
            frame = protocol.Recorded(replace(self.outward(frame.entry), hashes=hashes))
        elif not isinstance(frame, protocol.ModelAsked):
            frame = self.outward(frame)
        line = protocol.encode_frame(frame)
        if isinstance(frame, protocol.Recorded | protocol.ModelAsked):
            for name in set(_BLOB_NAME.findall(line)) - self._sent_blobs:
                with suppress(OSError):  # then it only looks like a blob's name
                    path = self.paths.blobs / name.decode()
                    self.send(protocol.BlobStored(path.suffix, path.read_bytes()))
                    self._sent_blobs.add(name)
        self._writer.submit(self._write, line)

    def reports(self, written: Iterable[Path]) -> tuple[protocol.SentFile, ...]:
        """Return the files in the `REPORT_FOLDERS` among those that the run has written.

        No link is followed, since this process sees what the sandbox hides.
        """
        files = {str(path).removeprefix(f"{self._root}/"): path for path in sorted(written)}
        return tuple(
            protocol.SentFile(name, path.read_bytes())
            for name, path in files.items()
            if name.startswith(protocol.REPORT_FOLDERS)
            and path.is_file()
            and real_path(path) == path
        )

    def _put_files(self) -> None:
        setup, root = self._setup, self._root
        self._clear()
        self._folder.mkdir(mode=0o700, parents=True)
        self._stores.mkdir(parents=True, exist_ok=True)
        self.paths.state.mkdir()
        self.paths.snapshots.symlink_to(self._stores)
        plain = [f for f in setup.project_files if real_path(root / f.path) == root / f.path]
        missing = [each for each in plain if not (root / each.path).exists()]
        _save(root, [*missing, *(f for f in plain if f.path.startswith(protocol.REPORT_FOLDERS))])
        added = {each.path: (root / each.path).lstat().st_ctime_ns for each in missing}
        self._added_list.write_bytes(to_json(added))
        _save(self.paths.config, setup.config_files)
        if (hooks := self.paths.config / "hooks.yaml").exists():
            hooks.write_text(self.inward(hooks.read_text()))
        trusted = {}
        with suppress(QuireError):
            if (found := hash_project_folder(root)).items() <= setup.trusted.items():
                trusted = found
        grants = self.inward(setup.grants)
        update_consent(self.paths, root, lambda old: replace(old, trusted=trusted, grants=grants))

    def _clear(self) -> None:
        """Remove the run's folders, and the files added to the copy that nobody wrote since."""
        with suppress(OSError, ValueError):
            for name, added in json.loads(self._added_list.read_bytes()).items():
                with suppress(OSError):
                    if (self._root / name).lstat().st_ctime_ns == added:
                        (self._root / name).unlink()
        for folder in (self._folder, *self._stores.glob("*/saved")):
            shutil.rmtree(folder, ignore_errors=True)


def _save(folder: Path, files: Iterable[protocol.SentFile]) -> None:
    for file in files:
        (path := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.data)
        if file.is_executable:
            path.chmod(path.stat().st_mode | 0o100)
