"""Merging the files that came from a node into the project, with no trust in their names."""

import asyncio
import hashlib
import os
import shutil
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from itertools import count
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.records import Record, new_id
from quire.core.text import escape_controls, format_list
from quire.dispatch.copies.holds import CopyRecord
from quire.dispatch.copies.remote_folder import LINK, PLAIN, PROGRAM, FetchedFile
from quire.dispatch.copies.source_store import LARGEST_UNTRACKED, SourceStore
from quire.safety.paths import BUILT_IN, Operation
from quire.settings.paths import PROJECT_FOLDER
from quire.workspace.files import real_path
from quire.workspace.undo.new_paths import path_and_parents
from quire.workspace.undo.versions import object_id

Recording = Callable[[list[Path]], AbstractAsyncContextManager[object]]

_ABSENT = ""
_NO_FILE = "other"
_MOST_NAMED = 10


class MergeResult(Record, frozen=True):
    """What came back from a node. `text` says so to the model and the user, if anything did.

    `conflicts` are the files whose version from the node was not taken. `outputs` are those that
    were asked for, and are now here as they are there.
    """

    changed: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    text: str = ""


class _Write(Record, frozen=True):
    """A file to put at `target`, if that is still as it was `seen`."""

    name: str
    target: str
    file: FetchedFile
    seen: object


def is_project_path(name: str) -> bool:
    """Tell whether a name stays in the project, and out of git's and Quire's folders."""
    # Some file systems ignore letter case, and characters that have no width.
    plain = name if name.isascii() else "".join(c for c in name if unicodedata.category(c) != "Cf")
    return not {"", ".", "..", ".git", PROJECT_FOLDER}.intersection(plain.casefold().split("/"))


class ProjectMerge:
    """One merge. Where both sides have changed a file in ways that do not join, both are kept.

    `brought` grows as files are dealt with, so that a later merge starts from there.
    """

    def __init__(
        self,
        store: SourceStore,
        node: str,
        copy: CopyRecord,
        sent: Mapping[str, str],
        is_guarded: Callable[[Path], object],
        earlier: Collection[str],
    ) -> None:
        """`earlier` are the outputs that were already in the copy when it was sent."""
        self._earlier = earlier
        self.brought = dict(copy.brought)
        self._store = store
        self._root = store.root
        self._node = node
        self._sent = sent
        self._sent_at = copy.sent_at
        self._is_guarded = is_guarded
        self._aside = store.paths.set_aside / f"{copy.name}-{new_id()}"
        rules = store.policy.rules  # as for a command, which may write `dist`, for example
        self._policy = store.policy.with_rules(
            rule for rule in rules if rule.mask != "never" or rule.origin != BUILT_IN
        )
        self._changed: list[str] = []
        self._conflicts: list[str] = []
        self._notes: dict[str, list[str]] = defaultdict(list)

    def note(self, heading: str, names: Collection[str]) -> None:
        self._notes[heading] += names

    def keep(self, names: Collection[str]) -> None:
        """Name the files that have gone from the copy, as in a purge, and that stay here."""
        heading = f"Gone from {self._node}, but not known to be this work's deletion, and so kept"
        for name in sorted(names):
            if self._base(name) and os.path.lexists(self._root / name):
                self._conflict(name, heading)
        self.brought |= dict.fromkeys(names, _ABSENT)

    async def delete(self, names: Collection[str], record: Recording) -> None:
        going = await asyncio.to_thread(lambda: list(filter(self._may_delete, sorted(names))))
        if going:
            async with record([self._root / name for name in going]):
                for name in going:
                    (self._root / name).unlink(missing_ok=True)
                    self._changed.append(name)
                    with suppress(OSError):
                        for folder in list(path_and_parents(name))[1:]:
                            (self._root / folder).rmdir()
        self.brought |= dict.fromkeys(names, _ABSENT)

    async def write(
        self, files: Mapping[str, FetchedFile], outputs: Collection[str], record: Recording
    ) -> None:
        planned = [await self._plan(name, files[name], name in outputs) for name in sorted(files)]
        if writes := list(filter(None, planned)):
            async with record([self._root / each.target for each in writes]):
                for each in writes:
                    await asyncio.to_thread(self._apply, each)
                    self.brought[each.name] = files[each.name].entry
        self.brought |= {name: file.entry for name, file in files.items()}

    def result(self, outputs: Collection[str]) -> MergeResult:
        arrived = sorted(set(outputs).difference(self._conflicts))
        changed = sorted({n for n in self._changed if n in self._sent or n not in outputs})
        lists = {f"Merged from {self._node}": changed, "Outputs fetched": arrived, **self._notes}
        lines = (f"{h}: {format_list(names, _MOST_NAMED)}." for h, names in lists.items() if names)
        text = "\n".join(map(escape_controls, lines))
        return MergeResult(tuple(changed), tuple(sorted(self._conflicts)), tuple(arrived), text)

    def _base(self, name: str) -> str:
        return self.brought.get(name, self._sent.get(name, _ABSENT))

    def _may_delete(self, name: str) -> bool:
        if not self._base(name) or self._is_blocked(name):
            return False
        if not (ours := _entry_of(self._root / name)):
            return False
        if self._is_refused(name, "delete"):
            self._conflict(name, f"Deleted on {self._node}, but protected here and so kept")
        elif ours != self._base(name):
            self._conflict(name, f"Conflict: deleted on {self._node}, but changed here and so kept")
        else:
            return True
        return False

    async def _plan(self, name: str, theirs: FetchedFile, is_output: bool) -> _Write | None:
        path, base = self._root / name, self._base(name)
        is_data = is_output and name not in self._sent
        if theirs.entry == base and (not is_data or os.path.lexists(path)):
            return None
        if self._is_blocked(name):
            self._set_aside(name, theirs, "a link or a file stands where its folder would")
            return None
        seen = _signature(path)
        if (ours := await asyncio.to_thread(_entry_of, path)) == theirs.entry:
            return None
        if why := self._objection(name, theirs):
            self._set_aside(name, theirs, why)
            return None
        if not is_output and theirs.place.stat().st_size <= LARGEST_UNTRACKED:
            self._store.write_object(theirs.place.read_bytes())  # the base of a later merge
        is_old = ours != _NO_FILE and (not ours or path.lstat().st_ctime_ns < self._sent_at)
        if ours and name in self._earlier and path.lstat().st_mtime > theirs.written_at:
            is_old = False  # a job that wrote nothing must not bring an old result back over it
        if ours == base or (is_data and is_old):
            return _Write(name, name, theirs, seen)
        if not is_data and (joined := await self._join(path, base, ours, theirs)):
            return _Write(name, name, joined, seen)
        names = (f"{name}.from-{self._node}{f'-{n}' if n > 1 else ''}" for n in count(1))
        beside = next(each for each in names if not os.path.lexists(self._root / each))
        if self._is_refused(beside, "write"):
            self._set_aside(name, theirs, "it was changed here too")
            return None
        return _Write(name, beside, theirs, None)

    async def _join(
        self, path: Path, base: str, ours: str, theirs: FetchedFile
    ) -> FetchedFile | None:
        """Return a file with the changes of both sides, if they do not overlap."""
        if not all(each.startswith((PLAIN, PROGRAM)) for each in (base, ours, theirs.mode)):
            return None
        (base_mode, base_blob), (our_mode, our_blob) = base.split(), ours.split()
        mode = our_mode if theirs.mode == base_mode else theirs.mode
        if our_blob in (base_blob, theirs.blob):
            return FetchedFile(mode, "", theirs.place)
        joined, older = (theirs.place.with_name(new_id()) for _ in range(2))
        shutil.copy(path, joined)
        with suppress(QuireError):  # which is how git reports a conflict, or a binary file
            if theirs.blob != base_blob:
                older.write_bytes(await self._store.output("cat-file", "blob", base_blob))
                await self._store.output("merge-file", *map(str, (joined, older, theirs.place)))
            return FetchedFile(mode, "", joined)
        return None

    def _apply(self, write: _Write) -> None:
        path = self._root / write.target
        if self._is_blocked(write.target) or _signature(path) != write.seen:
            return self._set_aside(write.name, write.file, "it was changed here just then")
        _put_in_place(write.file, path)
        if write.target == write.name:
            return self._changed.append(write.name)
        heading = f"Conflict: changed here too. Yours is as it was, and that of {self._node} is in"
        return self._conflict(write.name, heading, write.target)

    def _is_blocked(self, name: str) -> bool:
        above = (self._root / each for each in list(path_and_parents(name))[1:])
        return any(p.is_symlink() or (p.exists() and not p.is_dir()) for p in above)

    def _is_refused(self, name: str, operation: Operation) -> bool:
        path = self._root / name
        return bool(self._is_guarded(path) or self._policy.rule_against(str(path), operation))

    def _objection(self, name: str, file: FetchedFile) -> str | None:
        if self._is_refused(name, "write"):
            return "it is protected here"
        if file.mode == LINK:
            end = real_path((self._root / name).parent / os.fsdecode(file.place.read_bytes()))
            if not end.is_relative_to(self._root):
                return "it is a link that leads out of the project"
        return None

    def _set_aside(self, name: str, file: FetchedFile, why: str) -> None:
        (place := self._aside / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file.place, place)
        self._conflict(name, f"Not merged, as {why}, but saved under {self._aside}")

    def _conflict(self, name: str, heading: str, shown: str | None = None) -> None:
        self._conflicts.append(name)
        self.note(heading, [shown or name])


def _signature(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _entry_of(path: Path) -> str:
    """Return the mode and the id that git would give a file."""
    if not os.path.lexists(path):
        return _ABSENT
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return f"{LINK} {object_id(os.readlink(bytes(path)))}"  # noqa: PTH115
    if not (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)):
        return _NO_FILE
    with path.open("rb") as file:
        blob = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % status.st_size))
    return f"{PROGRAM if status.st_mode & 0o100 else PLAIN} {blob.hexdigest()}"


def _put_in_place(file: FetchedFile, path: Path) -> None:
    """Replace a file in one step. It keeps its permissions, apart from whether it is a program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".quire-{new_id()}")
    try:
        if file.mode == LINK:
            draft.symlink_to(os.fsdecode(file.place.read_bytes()))
        else:
            model = path if path.is_file() and not path.is_symlink() else file.place
            mode = model.stat().st_mode & 0o777
            if bool(mode & 0o100) != (file.mode == PROGRAM):
                mode = mode | (mode & 0o444) >> 2 if file.mode == PROGRAM else mode & 0o666
            file.place.chmod(mode)
            shutil.move(file.place, draft)
            os.utime(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
