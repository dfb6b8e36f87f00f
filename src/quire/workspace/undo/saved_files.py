"""The saved content of files: hard links where a file is deleted, and copies where it is written.

A turn has a folder `saved/<turn>` in the store. A link must be on its file's own file system, so
for another one the folder is beside the files. Within it are `links`, `copies`, which count against
the budget, and `rebuildable`, which gives way to everything else.
"""

import errno
import fcntl
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from quire.core.text import MB, format_size
from quire.storage.saving import sync_folder
from quire.workspace.undo.log import Saved
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import FileVersion, file_id, object_hash

REBUILDS_KEPT = 3
"""How many turns keep the compiler's output that they replaced."""

_FICLONE = 0x40049409
_CHUNK = 1 * MB
_SPARE_BYTES = 1 * MB  # so that the log can still be written


class NotSavedError(OSError):
    """A file could not be saved. `strerror` says why, for the model and the user."""


class SavedFiles:
    """Saves files for one turn. Without a `budget` in bytes, only the disk limits its copies."""

    def __init__(self, store: UndoStore, turn: str, budget: int | None) -> None:
        self._store = store
        self._turn = turn
        self._budget = budget
        self._copied: int | None = None
        """The bytes of all turns' copies, which are counted when one is first made."""
        self._rebuildable = 0
        self._folders: dict[tuple[str, str], str] = {}
        """Where each folder of saved files has been made."""

    def link(self, path: str, version: FileVersion, beside: str) -> Saved | None:
        """Save a file that is about to lose its name, or return None if no link can be made.

        `beside` is the folder to use if the store is on another file system.
        """
        if version.product == "rebuildable" and not self._admit_rebuildable(version):
            return None
        file = self._file_name(version, "links")
        for folder in dict.fromkeys(("", beside)):
            saved = Saved(version.saved, file, os.lstat(path).st_size, folder=folder)
            try:
                os.link(path, self._make_place(saved))
            except OSError as error:
                if error.errno != errno.EXDEV:
                    break
            else:
                return saved
        return None

    def copy(self, path: str, version: FileVersion) -> Saved | None:
        """Save a file that is about to be written, or raise `NotSavedError`.

        Return None for one that a build will make again, if there is no room for it.
        """
        saved = Saved(version.saved, self._file_name(version, "copies"), 0)
        try:
            if version.product != "rebuildable":
                return self._copy(path, saved, is_budgeted=True)
            with suppress(OSError):
                if self._admit_rebuildable(version):
                    return self._copy(path, saved, is_budgeted=False)
        except NotSavedError:
            raise
        except OSError as error:
            why = f"it could not be copied to {self._store.folder}: {error.strerror}"
            raise NotSavedError(error.errno, why) from None
        return None

    def detach(self, path: str, besides: Iterable[str]) -> None:
        """Turn any turn's link to a file into a copy, since the file is about to be written."""
        status = os.lstat(path)
        for folder in ("", *besides):
            for link in locate(self._store, folder).glob(f"*/*/{status.st_ino}.*"):
                if link.suffix != ".draft" and os.path.samestat(link.lstat(), status):
                    draft = link.with_suffix(".draft")
                    self._require_room(_disk_bytes(status), link.parent, is_budgeted=False)
                    copy_file(link, draft)
                    shutil.copystat(link, draft)
                    draft.replace(link)
                    sync_folder(link.parent)

    def discard(self, saved: Saved) -> None:
        """Delete a save that has turned out to be needless."""
        with suppress(OSError):
            place_of(self._store, saved).unlink()
        self._copied = None if "/copies/" in saved.file else self._copied

    def _copy(self, path: str, saved: Saved, *, is_budgeted: bool) -> Saved:
        place = Path(self._make_place(saved))
        size = _disk_bytes(os.lstat(path))
        self._require_room(size, place.parent, is_budgeted=is_budgeted)
        content = copy_file(Path(path), place)
        sync_folder(place.parent)
        if is_budgeted and self._copied is not None:
            self._copied += size
        return Saved(saved.name, saved.file, place.stat().st_size, content)

    def _require_room(self, size: int, folder: Path, *, is_budgeted: bool) -> None:
        if is_budgeted and self._budget is not None:
            if self._copied is None or self._copied + size > self._budget:
                self._copied = sum(map(folder_bytes, locate(self._store).glob("*/copies")))
            if self._copied + size > self._budget:
                raise NotSavedError(
                    errno.EDQUOT,
                    f"a copy needs {format_size(size)}, and undo.maxBytes leaves "
                    f"{format_size(max(0, self._budget - self._copied))}",
                )
        if shutil.disk_usage(folder).free < size + _SPARE_BYTES and is_budgeted:
            drop_rebuildable(self._store, keep=0)
            self._folders.clear()
        if (free := shutil.disk_usage(folder).free) < size + min(size, _SPARE_BYTES):
            why = f"a copy needs {format_size(size)}, and {folder} has {format_size(free)} free"
            raise NotSavedError(errno.ENOSPC, why)

    def _admit_rebuildable(self, version: FileVersion) -> bool:
        """Tell whether there is room for a build's file. Those get a quarter of the budget."""
        if self._budget is None:
            return True
        if not self._rebuildable:
            drop_rebuildable(self._store, keep=REBUILDS_KEPT - 1)
        self._rebuildable += version.size + 1
        return self._rebuildable <= self._budget // 4 // REBUILDS_KEPT

    def _file_name(self, version: FileVersion, kind: str) -> str:
        kind = "rebuildable" if version.product == "rebuildable" else kind
        return f"{self._turn}/{kind}/{version.saved}"

    def _make_place(self, saved: Saved) -> str:
        folder, _, name = saved.file.rpartition("/")
        if (saved.folder, folder) not in self._folders:
            top = locate(self._store, saved.folder)
            if saved.folder and os.path.realpath(top) != str(top):
                raise OSError(errno.ELOOP, "it is a link", str(top))
            top.mkdir(mode=0o700, parents=True, exist_ok=True)
            if saved.folder:
                (top / ".gitignore").write_text("*\n")
            (made := top / folder).mkdir(parents=True, exist_ok=True)
            for each in (made.parent, top):
                sync_folder(each)
            self._folders[saved.folder, folder] = str(made)
        return f"{self._folders[saved.folder, folder]}/{name}"


def locate(store: UndoStore, folder: str = "") -> Path:
    """Return the folder that holds the turns' saved files: the store's own, or another."""
    return store.root / folder if folder else store.folder / "saved"


def place_of(store: UndoStore, saved: Saved) -> Path:
    return locate(store, saved.folder) / saved.file


def is_intact(store: UndoStore, saved: Saved) -> bool:
    """Check a saved file before it is relied on.

    A link is the file itself, to which a program that had it open may have added since.
    """
    try:
        place = place_of(store, saved)
        size = place.stat().st_size
        if "/links/" in saved.file and size > saved.size:
            return True
        if size != saved.size or not saved.content:
            return size == saved.size
        with place.open("rb") as file:
            return file_id(file) == saved.content
    except OSError:
        return False


def copy_file(source: Path, destination: Path, size: int | None = None) -> str:
    """Copy a file, or its first `size` bytes, to a new and synced one, and return the content's id.

    Holes stay holes. A file system that can share blocks does so, and then no id is returned.
    """
    try:
        with source.open("rb") as reader, open(_create_private(destination), "wb") as writer:
            whole = os.fstat(reader.fileno()).st_size
            size = whole if size is None else size
            is_shared = size == whole > _CHUNK and _share_blocks(reader, writer)
            content = "" if is_shared else _copy_bytes(reader, writer, size)
            writer.flush()
            os.fsync(writer.fileno())
    except BaseException:
        destination.unlink(missing_ok=True)
        raise
    return content


def _create_private(path: Path) -> int:
    path.unlink(missing_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _share_blocks(reader: BinaryIO, writer: BinaryIO) -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and not fcntl.ioctl(writer, _FICLONE, reader.fileno())
    return False


def _copy_bytes(reader: BinaryIO, writer: BinaryIO, size: int) -> str:
    digest = object_hash(size)
    left = size
    while left and (chunk := reader.read(min(left, _CHUNK))):
        left -= len(chunk)
        digest.update(chunk)
        if chunk.count(0) == _CHUNK:
            writer.seek(_CHUNK, os.SEEK_CUR)
        else:
            writer.write(chunk)
    writer.truncate()
    return "" if left else digest.hexdigest()


def drop_rebuildable(store: UndoStore, *, keep: int) -> None:
    """Delete the compiler's output of all but the newest turns that have any."""
    tops = locate(store), locate(store, store.folder_in_project)
    with suppress(OSError):
        folders = [each for top in tops for each in top.glob("*/rebuildable")]
        for folder in sorted(folders, key=os.path.getmtime, reverse=True)[keep:]:
            shutil.rmtree(folder, ignore_errors=True)


def folder_bytes(folder: Path) -> int:
    """Return the room that the files under a folder take."""
    return sum(map(_disk_bytes, _statuses(folder)))


def _statuses(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield os.lstat(f"{parent}/{name}")


def _disk_bytes(status: os.stat_result) -> int:
    return min(status.st_size, 512 * status.st_blocks + _CHUNK)
