"""The lasting id under which a project's data is stored, wherever its folder is moved.

The registry is in the state folder, where no sandboxed command can write. It knows a project by its
folder's identity. A move to another file system changes that, so a git project also has a stamp
in `.git`, which counts only for a folder that the registry does not know.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, unquote_to_bytes

from msgspec import Meta
from msgspec.structs import replace

from quire.core.records import Record, new_id, now, to_json
from quire.storage.folder_identity import FolderIdentity, identify_folder
from quire.storage.reading import parse_json, parse_stored
from quire.storage.saving import file_lock, save_atomically

VERSION = 1
REGISTRY_NAME = "projects.json"
STAMP_NAME = "quire-id"

_MAX_NEIGHBOURS = 5_000


class ProjectPlace(Record, frozen=True):
    """A place where a project has been `since` some time. Its path is percent-encoded."""

    path: str
    since: str
    identity: FolderIdentity

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.path)))


class ProjectRecord(Record, frozen=True):
    """A project's id, its places with the present one last, and the hash of its git stamp."""

    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    places: Annotated[tuple[ProjectPlace, ...], Meta(min_length=1)]
    stamp: str = ""

    @property
    def place(self) -> ProjectPlace:
        return self.places[-1]


class _RegistryFile(Record, frozen=True):
    version: int
    projects: tuple[ProjectRecord, ...]


class _GitStamp(Record, frozen=True):
    """The hash of a stamp's content and date, and the time when it came to this file system."""

    digest: str = ""
    arrived: float = 0


def project_key(project: Path) -> str:
    """Return the hash of a path. It is the id of the first project that is seen there."""
    return hashlib.sha256(os.fsencode(project)).hexdigest()[:16]


class ProjectRegistry:
    """The projects that have data in a state folder, as they were when this object was made."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._file = state / REGISTRY_NAME
        self._load()

    def id_of(self, root: Path) -> str:
        """Return a project's id, or the one that `register` would give it. Nothing is written."""
        if record := self.find(root):
            return record.id
        names = (Path(f"{root}\0{number}") if number else root for number in count())
        return next(key for key in map(project_key, names) if key not in self._records)

    def find(self, root: Path) -> ProjectRecord | None:
        """Return the record of the project that is in this folder now, or was there last."""
        if root not in self._found:
            self._found[root] = self._search(root)
        return self._found[root]

    def get(self, project_id: str) -> ProjectRecord | None:
        return self._records.get(project_id)

    def recorded_at(self, folder: Path) -> list[ProjectRecord]:
        """Return the projects that were last seen at this path, whether or not they still are."""
        path = _encode_path(folder)
        return [record for record in self._records.values() if record.place.path == path]

    def folders_under(self, root: Path) -> list[Path]:
        """Return the folders inside `root` that have a record of their own."""
        inner = [(record, record.place.folder) for record in self._records_under(root)]
        return [each for record, each in inner if each.is_dir() and self.find(each) == record]

    def locate(self, path: str, at: str) -> Path | None:
        """Return the present place of the folder that had this path at the timestamp `at`.

        That is None if the folder has not been seen since another took its place.
        """
        for folder in (Path(path), *Path(path).parents):
            if not (stays := self._stays.get(_encode_path(folder))):
                continue
            # A first project also owns what was stored for its path before there was a registry.
            begun = [r for place, r in stays if place.since <= at or r.id == project_key(folder)]
            if begun and self.find(present := begun[-1].place.folder) == begun[-1]:
                return present / Path(path).relative_to(folder)
            if folder == Path(path):
                return None
        return Path(path)

    def has_data(self, folder: Path) -> bool:
        """Tell whether a folder has a record, sessions or undo history."""
        return self.find(folder) is not None or self._has_unrecorded_data(folder)

    def register(self, root: Path, subfolders: Iterable[Path] = ()) -> None:
        """Record that a project is here, and so are those of `subfolders` that have data.

        It writes only when something has changed. If it cannot, a later call tries again.
        """
        inner = [each for each in subfolders if self._has_unrecorded_data(each)]
        record = self.find(root)
        if record and not inner and self._is_current(record, root):
            return
        with suppress(OSError), file_lock(self._file):
            self._load()
            if not self.find(root):
                inner += self._unrecorded_session_folders(root)
            self._record(root, self._ensure_stamp(root))
            for folder in inner:
                if not self.find(folder):
                    self._record(folder, "")
            content = _RegistryFile(VERSION, tuple(self._records.values()))
            save_atomically(self._file, to_json(content) + b"\n")

    def _has_unrecorded_data(self, folder: Path) -> bool:
        key = project_key(folder)
        stores = (self._state / kind / key for kind in ("sessions", "snapshots"))
        return key not in self._records and any(map(os.path.exists, stores))

    def _load(self) -> None:
        try:
            records = _parse_registry(self._file.read_bytes(), self._file)
        except (FileNotFoundError, NotADirectoryError):
            records = ()
        self._records = {record.id: record for record in records}
        self._forget_lookups()

    def _forget_lookups(self) -> None:
        self._found: dict[Path, ProjectRecord | None] = {}
        vars(self).pop("_stays", None)

    @cached_property
    def _stays(self) -> dict[str, list[tuple[ProjectPlace, ProjectRecord]]]:
        """The projects that have been at each path, in the order in which they came."""
        stays: dict[str, list[tuple[ProjectPlace, ProjectRecord]]] = {}
        every = ((place, record) for record in self._records.values() for place in record.places)
        for place, record in sorted(every, key=lambda stay: stay[0].since):
            stays.setdefault(place.path, []).append((place, record))
        return stays

    def _records_under(self, root: Path) -> list[ProjectRecord]:
        prefix = _encode_path(root).rstrip("/") + "/"
        return [each for each in self._records.values() if each.place.path.startswith(prefix)]

    def _search(self, root: Path) -> ProjectRecord | None:
        here = sorted(self.recorded_at(root), key=lambda each: each.place.since, reverse=True)
        for record in here:
            if record.place.identity.is_at(root):
                return record
        if (identity := identify_folder(root)) is None:
            return here[0] if here else None
        stamp = _read_stamp(root)
        for record in self._records.values():
            if _was_renamed(record, identity, stamp):
                return record
        for record in here[:1]:
            is_alike = stamp.digest or identity.may_be_renumbered(record.place.identity)
            if is_alike and record.stamp == stamp.digest and _is_gone(record, root):
                return record
        stamped = (each for each in self._records.values() if each.stamp == stamp.digest != "")
        return next((each for each in stamped if self._was_carried(each, root, stamp)), None)

    def _was_carried(self, record: ProjectRecord, root: Path, stamp: _GitStamp) -> bool:
        """Tell whether a folder with a project's stamp is that project, from another file system.

        It is only a copy if the project was used after it arrived. It may be forged if a project
        around it was, since commands could write there.
        """
        around = (each for folder in root.parents for each in self.recorded_at(folder))
        is_later = all(self._last_use(each) <= stamp.arrived for each in (record, *around))
        return is_later and _is_gone(record, root)

    def _last_use(self, record: ProjectRecord) -> float:
        latest = 0.0
        for pattern in (f"sessions/{record.id}/*/*.jsonl", f"snapshots/{record.id}/*"):
            for path in self._state.glob(pattern):
                with suppress(OSError):
                    latest = max(latest, path.stat().st_mtime)
        return latest

    def _is_current(self, record: ProjectRecord, root: Path) -> bool:
        place = record.place
        if place.folder != root or not place.identity.is_at(root):
            return False
        if digest := _read_stamp(root).digest:
            return digest == record.stamp
        return not _can_stamp(root)

    def _ensure_stamp(self, root: Path) -> str:
        """Return the hash of a git project's stamp, made anew if it is missing or is another's."""
        own = self.id_of(root)
        taken = {"", *(each.stamp for each in self._records.values() if each.id != own)}
        if _read_stamp(root).digest in taken and _can_stamp(root):
            _write_stamp(root)
        digest = _read_stamp(root).digest
        return "" if digest in taken else digest

    def _record(self, root: Path, stamp: str) -> None:
        """Bring a project's record up to date, and those of the folders that moved with it."""
        if (identity := identify_folder(root)) is None:
            return
        place = ProjectPlace(_encode_path(root), now(), identity)
        if old := self.find(root):
            record = replace(_moved_to(old, place), stamp=stamp or old.stamp)
            self._move_inner_records(old.place, place)
        else:
            record = ProjectRecord(self.id_of(root), (place,), stamp)
        self._records[record.id] = record
        self._forget_lookups()

    def _move_inner_records(self, old: ProjectPlace, new: ProjectPlace) -> None:
        is_renamed = old.identity.matches(new.identity)
        for inner in self._records_under(old.folder):
            folder = new.folder / inner.place.folder.relative_to(old.folder)
            if (identity := identify_folder(folder)) is None:
                continue
            is_carried = not is_renamed and inner.stamp in ("", _read_stamp(folder).digest)
            if identity.matches(inner.place.identity) or (is_carried and _is_gone(inner, folder)):
                place = ProjectPlace(_encode_path(folder), new.since, identity)
                self._records[inner.id] = _moved_to(inner, place)

    def _unrecorded_session_folders(self, root: Path) -> Iterator[Path]:
        """Yield the folders inside `root` whose sessions are older than the registry."""
        for group in self._state.glob("sessions/*"):
            ledgers = () if group.name in self._records else group.glob("*/*.jsonl")
            for ledger in islice(ledgers, 1):
                with (
                    suppress(OSError, ValueError, LookupError, TypeError),
                    ledger.open("rb") as file,
                ):
                    folder = Path(parse_json(file.readline())["cwd"])
                    if root in folder.parents and project_key(folder) == group.name:
                        yield folder


@lru_cache(maxsize=1)
def _parse_registry(data: bytes, path: Path) -> tuple[ProjectRecord, ...]:
    remedy = "Delete it, after which projects that have moved start without their history"
    return parse_stored(data, path, _RegistryFile, newest=VERSION, remedy=remedy).projects


def _encode_path(folder: Path) -> str:
    """Encode a path so that JSON can hold it even if it is not UTF-8."""
    return quote(os.fsencode(folder))


def _moved_to(record: ProjectRecord, new: ProjectPlace) -> ProjectRecord:
    """Add a place. An original that turns up again drops the places of a copy that stood in."""
    places = list(record.places)
    if any(new.identity.matches(place.identity) for place in places):
        while not new.identity.matches(places[-1].identity):
            places.pop()
    is_unchanged = places[-1].path == new.path and new.identity.matches(places[-1].identity)
    return replace(record, places=tuple(places) if is_unchanged else (*places, new))


def _was_renamed(record: ProjectRecord, identity: FolderIdentity, stamp: _GitStamp) -> bool:
    """Tell whether a folder is one that the project has had, and not a snapshot of its volume."""
    if not any(identity.matches(place.identity) for place in record.places):
        return False
    if not (identity.birth or identity.handle) and record.stamp != stamp.digest:
        return False  # the inode of a deleted project, in use again
    original = identify_folder(record.place.folder)
    return not (original and identity.matches(original) and original.device != identity.device)


def _is_gone(record: ProjectRecord, candidate: Path) -> bool:
    """Tell whether a project's folder is neither in its place, nor beside it or the candidate."""
    place = record.place
    if place.identity.is_at(place.folder):
        return False
    for parent in {place.folder.parent, candidate.parent}:
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in islice(entries, _MAX_NEIGHBOURS):
                if entry.is_dir() and place.identity.matches(identify_folder(Path(entry))):
                    return False
    return True


def _read_stamp(root: Path) -> _GitStamp:
    """Read a project's stamp. In a linked worktree or a submodule, the `.git` file serves."""
    git = root / ".git"
    with suppress(OSError):
        path = git / STAMP_NAME if git.is_dir() and not git.is_symlink() else git
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            dated = b"%d %b" % (int(status.st_mtime), os.read(descriptor, 4096))
        finally:
            os.close(descriptor)
        return _GitStamp(hashlib.sha256(dated).hexdigest()[:32], status.st_ctime)
    return _GitStamp()


def _can_stamp(root: Path) -> bool:
    git = root / ".git"
    with suppress(OSError):
        is_own = git.is_dir() and not git.is_symlink() and git.stat().st_uid == os.geteuid()
        return is_own and os.access(git, os.W_OK)
    return False


def _write_stamp(root: Path) -> None:
    """Write a new stamp with a date in the past, which a move keeps and `cp -r` does not."""
    path = root / ".git" / STAMP_NAME
    with suppress(OSError):
        path.unlink(missing_ok=True)
        with path.open("x") as file:
            file.write(f"{new_id(32)}\n")
        earlier = int(time.time()) // 2 * 2 - 600  # some file systems keep only even seconds
        os.utime(path, (earlier, earlier), follow_symlinks=False)
