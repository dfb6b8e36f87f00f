"""Putting earlier versions back. Each file is replaced whole, and any step can be repeated."""

import asyncio
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from quire.core.records import new_id
from quire.settings.project_ids import STAMP_NAME
from quire.storage.saving import sync_folder
from quire.workspace.files import digest, real_path
from quire.workspace.interception.operations import Action, Operation
from quire.workspace.undo.attributes import write_attributes
from quire.workspace.undo.build_files import CACHES
from quire.workspace.undo.changes import Changes, PathChange
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.hard_links import HardLinks
from quire.workspace.undo.log import Saved, TurnLog
from quire.workspace.undo.saved_files import copy_file, is_intact, place_of
from quire.workspace.undo.saver import Saver, Writer
from quire.workspace.undo.store import UndoStore, UndoStoreError
from quire.workspace.undo.versions import (
    ABSENT,
    SMALL,
    FileVersion,
    Inode,
    inode_of,
    present_version,
    status_of,
    version_of,
)

_FULL_ACCESS = os.R_OK | os.W_OK | os.X_OK


class _Content(NamedTuple):
    """Where a version's content is. It `is_original` if that is the very file, saved by a link."""

    place: Path
    size: int | None = None
    """How much of it to take, if it was appended to."""
    is_original: bool = False


def pending_changes(store: UndoStore, changes: Changes) -> Changes:
    """Return the changes that are not yet reversed, with what is there now as their `after`."""
    pending = {}
    folders = {p: _look(store, p, c) for p, c in changes.items() if c.after.kind == "folder"}
    with _opened_folders(store, changes):
        found = {p: _look(store, p, c) for p, c in changes.items()}
    found |= {path: version for path, version in folders.items() if version != ABSENT}
    for path, change in changes.items():
        present = found[path]
        is_untouched_since = present.is_same(change.after)
        if is_untouched_since or not present.matches(change.before):
            pending[path] = replace(change, after=present)
    return pending


def _look(store: UndoStore, path: str, change: PathChange) -> FileVersion:
    """Return the state of a path, in enough detail to compare it with both sides of a change."""
    with suppress(OSError):
        present = present_version(store.root / path, change.after)
        return present if present.content else present_version(store.root / path, change.before)
    return ABSENT


class Restorer:
    """Reverses changes. What it replaces is saved in a span of `log`, so it can be reversed too."""

    def __init__(
        self, store: UndoStore, log: TurnLog, span: int, saves: Mapping[str, Saved]
    ) -> None:
        self.failures: dict[str, str] = {}
        """The reason for each path that could not be restored."""
        self.unbuilt: set[str] = set()
        """The paths of a build's files that have no copy any more, and are left absent."""
        self._store = store
        self._log = log
        self._saves = dict(saves)
        self._saver = Saver(store, log, is_limited=False)
        folders = {Path(each.folder).parent for each in saves.values() if each.folder[:1] == "/"}
        # A temporary or a granted folder may lie under /dev or /run.
        self._writer = Writer(span, Coverage(store, granted=folders, everywhere=True, system=()))
        self._contents: dict[str, _Content] = {}
        self._changes: Changes = {}
        self._in_place: set[Inode] = set()
        self._links = HardLinks(str(store.root))
        self._names = defaultdict[int, list[Path]](list)
        """The paths that are back already, by the inode that they had with other names."""

    async def fetch(self, logged: Changes, pending: Changes, scratch: Path) -> None:
        """Find and check the earlier content of each `pending` path, and change nothing yet.

        `logged` has all the changes as the turn left them, which show where a file was moved to.
        """
        self._changes = dict(pending)
        for path in logged.keys() - pending.keys():
            self._note_name(self._store.root / path, logged[path].before)
        for path in logged:  # an attempt that was killed may have left one where nothing is pending
            with suppress(OSError):
                _draft_of(self._store.root / path).unlink()
        scanned = {p: c.before for p, c in pending.items() if _is_in_snapshot(c.before)}
        if scanned:
            await self._check_out(scanned, scratch)
        with _opened_folders(self._store, logged):
            await asyncio.to_thread(self._find_saved, logged)

    async def restore(self) -> None:
        """Take each path whose content was found from its present state back to the earlier."""
        await asyncio.to_thread(self._restore)

    def drop_restored_links(self) -> None:
        """Delete the store's links to files that are back in place, which are one file again."""
        for saved in (*self._saves.values(), *self._log.saves.values()):
            link = status_of(place_of(self._store, saved))
            if link and inode_of(link) in self._in_place:
                self._saver.files.discard(saved)

    async def _check_out(self, versions: dict[str, FileVersion], scratch: Path) -> None:
        """Fetch content from a snapshot's objects. Git stops at the first that is damaged."""
        store, index = self._store, scratch / "index"
        rows = [f"{v.git_mode} {v.content}\t{n}" for n, v in enumerate(versions.values())]
        await store.fields("update-index", "-z", "--index-info", index=index, given=rows)
        command = "checkout-index", "--force", f"--prefix={scratch}/"
        try:
            await store.fields(*command, "--all", index=index)
        except UndoStoreError:
            for number, path in enumerate(versions):
                try:
                    await store.fields(*command, str(number), index=index)
                except UndoStoreError as error:
                    self.failures[path] = str(error).rstrip(".")
        self._contents = {path: _Content(scratch / str(n)) for n, path in enumerate(versions)}

    def _find_saved(self, logged: Changes) -> None:
        homes = homes_of(logged)
        for path, change in list(self._changes.items()):
            version = change.before
            if version.kind != "file" or path in self._contents:
                continue
            saved = self._saves.get(version.saved)
            is_sound = saved is not None and is_intact(self._store, saved)
            if not is_sound and (home := homes.get(path)):
                saved = self._save_from(home, logged[home].after, version, saved)
                is_sound = saved is not None
            if saved and is_sound:
                size = version.size if saved.size > version.size else None
                place = place_of(self._store, saved)
                self._contents[path] = _Content(place, size, "/copies/" not in saved.file)
            elif version.product == "rebuildable":  # without it, the next build makes it again
                self._changes[path] = replace(change, before=ABSENT)
                self.unbuilt.add(path)
            else:
                self.failures[path] = "its saved copy is damaged or gone"
                if homes.get(path, path) != path:
                    self.failures[homes[path]] = f"it is all that is left of {path}"

    def _save_from(
        self, home: str, left: FileVersion, version: FileVersion, earlier: Saved | None
    ) -> Saved | None:
        """Save the content of a file that was only renamed or appended to, from where it lives.

        A file that was saved `earlier` may have been written since, unless its time shows not.
        """
        if (earlier or version.product) and (left.size, left.mtime) != (
            version.size,
            version.mtime,
        ):
            return None
        if earlier and "/copies/" in earlier.file:
            return None
        place = self._store.root / home
        with suppress(OSError):
            present = present_version(place, left)
            is_whole = present.inode == version.inode and (
                present.size >= version.size or left.size == version.size
            )
            if present.kind == "file" and (is_whole or present.matches(left)):
                named = replace(present, saved=f"{present.inode}.{new_id(6)}")
                beside = self._writer.coverage.zone(str(place)).beside
                link = self._saver.files.link(str(place), named, beside)
                link = link and replace(link, size=min(left.size, link.size))
                if saved := link or self._saver.files.copy(str(place), named):
                    self._saves[version.saved] = saved = replace(saved, name=version.saved)
                    self._log.append(saved, sync=True)
                    return saved
        return None

    def _restore(self) -> None:
        changes = self._changes
        present = [path for path in sorted(changes) if changes[path].after != ABSENT]
        wanted = [path for path in sorted(changes) if changes[path].before != ABSENT]
        try:
            # All at the start, since a change to one name of a file shows in the others.
            self._for_each(present, self._note_and_open)
            self._for_each(reversed(present), self._remove_obstacle)  # contents before the folder
            self._for_each(sorted(wanted, key=lambda path: _rank(changes[path])), self._put_back)
            self._for_each(wanted, self._note_in_place)
            self._for_each(reversed(wanted), self._set_folder_access)
            for folder in {(self._store.root / path).parent for path in changes}:
                sync_folder(folder)
        finally:
            self._saver.settle(self._writer, is_final=True)

    def _for_each(
        self, paths: Iterable[str], step: Callable[[str, Path, PathChange], None]
    ) -> None:
        for path in (path for path in paths if path not in self.failures):
            try:
                step(path, self._store.root / path, self._changes[path])
            except OSError as error:
                self.failures[path] = error.strerror or str(error)

    def _save(self, action: Action, target: Path) -> None:
        self._saver.before(self._writer, Operation(action, str(target)))

    def _note_and_open(self, _: str, target: Path, change: PathChange) -> None:
        is_closed = change.after.kind == "folder" and not os.access(target, _FULL_ACCESS)
        if is_closed or change.after.kind == "file":
            self._save("metadata", target)
        if is_closed:
            target.chmod(change.after.mode | stat.S_IRWXU)

    def _remove_obstacle(self, _: str, target: Path, change: PathChange) -> None:
        """Remove what is to be absent, and what a rename cannot replace."""
        wanted = change.before.kind
        if change.after.kind == "folder" and wanted != "folder":
            for cache in CACHES:
                shutil.rmtree(target / cache, ignore_errors=True)
            if target.name == ".git":
                (target / STAMP_NAME).unlink(missing_ok=True)
            # A folder that holds more than the turn put there stays.
            if wanted != "absent" or not any(target.iterdir()):
                self._save("unlink", target)
                with _writable(target.parent):
                    target.rmdir()
        elif change.after.kind != "folder" and wanted in ("absent", "folder"):
            self._save("unlink", target)
            with _writable(target.parent):
                target.unlink()

    def _put_back(self, path: str, target: Path, change: PathChange) -> None:
        wanted = change.before
        if target.parent != real_path(target.parent):
            raise NotADirectoryError("a folder above it is a link")
        for folder in reversed([each for each in target.parents if not each.exists()]):
            self._save("create", folder)
            folder.mkdir()
        if wanted.names > 1 and (other := self._other_name(wanted, self._contents[path])):
            self._contents[path] = _Content(other, is_original=True)
        if wanted.kind == "folder":
            self._save("metadata", target)
            with _writable(target.parent):
                target.mkdir(mode=stat.S_IRWXU, exist_ok=True)
        elif wanted.kind == "file" and self._must_keep_inode(target, wanted, self._contents[path]):
            self._overwrite(target, wanted, self._contents[path])
        else:
            draft = _draft_of(target)
            with _writable(target.parent):
                try:
                    draft.unlink(missing_ok=True)
                    self._save("unlink", target)
                    self._write_draft(draft, change, self._contents.get(path))
                    draft.replace(target)
                finally:
                    draft.unlink(missing_ok=True)
        self._note_name(target, wanted)

    def _note_name(self, target: Path, version: FileVersion) -> None:
        if version.names > 1:
            self._names[version.inode].append(target)

    def _other_name(self, wanted: FileVersion, content: _Content) -> Path | None:
        """Find a name that a file had besides, if that is back or never left, and is as wanted."""

        def names() -> Iterator[Path]:
            yield from self._names[wanted.inode]
            if content.place.lstat().st_ino != wanted.inode:  # else that is the file itself
                listed = self._links.listed(wanted.inode)
                name_of = self._writer.coverage.name
                yield from (Path(each) for each in listed if name_of(each) not in self._changes)

        return next((each for each in names() if _holds(each, wanted.mode, content)), None)

    def _note_in_place(self, _: str, target: Path, __: PathChange) -> None:
        self._in_place.add(inode_of(target.lstat()))

    def _write_draft(self, draft: Path, change: PathChange, content: _Content | None) -> None:
        wanted = change.before
        if wanted.kind == "link":
            draft.symlink_to(content.place.readlink() if content else wanted.target)
            return
        # A source file gets a new time, so that the next build sees that it has changed.
        is_edited_source = change.after != ABSENT and wanted.size <= SMALL and not wanted.product
        if not content:
            os.mkfifo(draft)
        elif not _link_back(draft, content, wanted, is_edited_source):
            copy_file(content.place, draft, content.size)
            if wanted.mtime and not is_edited_source:
                os.utime(draft, ns=(wanted.mtime, wanted.mtime))
        _set_access(draft, wanted)

    def _must_keep_inode(self, target: Path, wanted: FileVersion, content: _Content) -> bool:
        """Tell whether replacing a file would part it from its other names, owner or group."""
        status = status_of(target)
        if not status or not stat.S_ISREG(status.st_mode):
            return False
        if content.size is None and os.path.samestat(status, content.place.stat()):
            return False
        if wanted.inode not in (0, status.st_ino) and status.st_nlink > 1:
            return False  # it is some other file, whose other names must keep their content
        is_linked = wanted.names > 1 and status.st_ino == wanted.inode
        if is_linked and status.st_nlink == 1 and content.is_original:
            is_linked = False  # it has no name to part from, and joins those that are back
        is_in_group = status.st_gid in (os.getegid(), *os.getgroups())
        return is_linked or status.st_uid != os.geteuid() or not is_in_group

    def _overwrite(self, target: Path, wanted: FileVersion, content: _Content) -> None:
        mode = stat.S_IMODE(target.stat().st_mode)
        if not os.access(target, os.W_OK):
            self._save("metadata", target)
            target.chmod(mode | stat.S_IWUSR)
        self._save("write", target)
        with content.place.open("rb") as reader, target.open("r+b") as writer:
            shutil.copyfileobj(reader, writer)
            writer.truncate(content.size)
            os.fsync(writer.fileno())
        if wanted.size > SMALL:
            with suppress(OSError):
                os.utime(target, ns=(wanted.mtime, wanted.mtime))
        _set_access(target, wanted)

    def _set_folder_access(self, _: str, target: Path, change: PathChange) -> None:
        wanted = change.before
        if wanted.kind == "folder" and not wanted.is_same(version_of(target, target.stat())):
            self._save("metadata", target)
            _set_access(target, wanted)


def _holds(path: Path, mode: int, content: _Content) -> bool:
    """Tell whether a path is a file with just this mode and content."""
    with suppress(OSError):
        status = path.lstat()
        source = content.place.lstat()
        size = source.st_size if content.size is None else content.size
        if (status.st_mode, status.st_size) != (stat.S_IFREG | mode, size):
            return False
        if os.path.samestat(status, source):
            return True
        with path.open("rb") as ours, content.place.open("rb") as theirs:
            chunks = iter(partial(ours.read, SMALL), b"")
            return all(chunk == theirs.read(len(chunk)) for chunk in chunks)
    return False


def _set_access(path: Path, wanted: FileVersion) -> None:
    if wanted.attributes:
        write_attributes(path, wanted.attributes)
    if stat.S_IMODE(path.stat().st_mode) != wanted.mode:
        path.chmod(wanted.mode)


def homes_of(changes: Changes) -> dict[str, str]:
    """Return, for each path whose earlier file still exists, the path at which it was left."""
    # A tool writes a new file, which may get the number that another one has just given up.
    kept = {path: change for path, change in changes.items() if not change.named}
    places = {c.after.inode: path for path, c in kept.items() if c.after.kind == "file"}
    return {
        path: places[change.before.inode]
        for path, change in changes.items()
        if change.before.saved
        and change.before.inode in places
        and changes[places[change.before.inode]].after.size >= change.before.size
    }


def _rank(change: PathChange) -> tuple[bool, bool]:
    """Put folders first, and then a file that is still there before the names that it has lost."""
    return change.before.kind != "folder", change.before.inode != change.after.inode


def _draft_of(target: Path) -> Path:
    return target.with_name(f".quire-undo-{digest(os.fsencode(target.name))}")


def _is_in_snapshot(version: FileVersion) -> bool:
    return version.kind in ("file", "link") and not (
        version.mtime or version.saved or version.target
    )


def _link_back(draft: Path, content: _Content, wanted: FileVersion, is_edited_source: bool) -> bool:
    """Give the original file its name again, if that is better than a copy and can be done."""
    if not content.is_original or content.size is not None:
        return False
    if is_edited_source and wanted.names == 1 and os.access(content.place, os.R_OK):
        return False
    with suppress(OSError):
        draft.hardlink_to(content.place)
        return True
    return False


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    """Open a read-only folder for a moment, as the command that changed it must have."""
    if os.access(folder, os.W_OK | os.X_OK):
        yield
        return
    mode = stat.S_IMODE(folder.stat().st_mode)
    folder.chmod(mode | stat.S_IRWXU)
    try:
        yield
    finally:
        folder.chmod(mode)


@contextmanager
def _opened_folders(store: UndoStore, changes: Changes) -> Iterator[None]:
    """Open the folders that a turn left closed, for a look at what it changed inside them."""
    with ExitStack() as stack:
        for path in sorted(p for p, change in changes.items() if change.after.kind == "folder"):
            if not os.access(store.root / path, os.X_OK):
                with suppress(OSError):
                    stack.enter_context(_writable(store.root / path))
        yield


def back_up(store: UndoStore, changes: Changes) -> Path | None:
    """Copy the small files that an automatic rollback will replace, and return the folder."""
    kept = store.paths.set_aside / new_id()
    for path, change in changes.items():
        if (
            change.after.kind in ("file", "link")
            and change.after.size <= store.limits.max_file_bytes
        ):
            with suppress(FileNotFoundError):
                store.paths.set_aside.mkdir(mode=0o700, parents=True, exist_ok=True)
                (copy := kept / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(store.root / path, copy, follow_symlinks=False)
    return kept if kept.exists() else None
