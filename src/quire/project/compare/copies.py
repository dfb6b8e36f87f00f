"""The two copies on disk. They take turns at one path, so no output can tell them apart."""

import fcntl
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quire.core.errors import QuireError
from quire.project.compare.layout import CopiedPath
from quire.workspace.files import real_path
from quire.workspace.undo.build_files import BuildFolders, is_in_cache

_PREFIX = "quire-compare-"
_LONG_AGO_NS = 10**18  # in 2001, since a zip file cannot hold a date before 1980
_ABANDONED_SECONDS = 60
_BUILD_LEFTOVERS = (".d", ".pyc", ".class")

_FileState = tuple[int, int, int] | None
"""A file's date, size and inode, or None for a folder."""


@contextmanager
def work_folder(root: Path) -> Iterator[Path]:
    """Yield a temporary folder outside the project. Those of killed comparisons are removed."""
    places = map(real_path, map(Path, (tempfile.gettempdir(), "/var/tmp", "/tmp")))
    place = next((each for each in places if not each.is_relative_to(root)), Path("/tmp"))
    for old in place.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(old):
            status = old.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove_folder(old)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
    try:
        with _locked(folder, wait=True):
            yield folder
    finally:
        _remove_folder(folder)


@contextmanager
def _locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock. One who would `wait` goes on without it where there are no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with suppress(*([OSError] if wait else [])):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _remove_folder(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            if not inner.is_symlink():
                with suppress(OSError):
                    inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def records_reads(folder: Path) -> bool:
    """Tell whether a folder's file system notes that a file has been read."""
    probe = folder / "probe"
    probe.write_text("probe")
    os.utime(probe, ns=(0, _LONG_AGO_NS))
    probe.read_text()
    return probe.stat().st_atime_ns > 0


class TreeCopy:
    """One side's copy of the project. It is at `root` only while it has its turn."""

    def __init__(self, placements: Mapping[str, CopiedPath], root: Path, parked: Path) -> None:
        self.root = root
        self.placements = dict(placements)
        self._parked = parked
        self._made_ns = time.time_ns()
        self._files: dict[str, _FileState] = {}

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._parked.mkdir(exist_ok=True)
        self._parked.rename(self.root.parent)
        try:
            yield
        finally:
            with suppress(FileNotFoundError):  # a command removed it, which a scan reports
                self.root.parent.rename(self._parked)

    def make(self, stopped: threading.Event) -> None:
        self.root.mkdir()
        for name in self.placements:
            if stopped.is_set():
                return
            self._put(name)
        self._files = self._scan()

    def settle(self) -> list[str]:
        """Take the copy as it now is for the start of every run, and name its new files."""
        before, self._files = self._files, self._scan()
        return [name for name, state in self._files.items() if state and state != before.get(name)]

    def remove(self, name: str) -> None:
        if self._files.get(name):
            (self.root / name).unlink()
            del self._files[name]

    @contextmanager
    def without(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Set aside those of these files that the copy has, and yield their names."""
        present = [name for name in names if self._files.get(name)]
        aside = Path(tempfile.mkdtemp(dir=self._parked.parent))
        for number, name in enumerate(present):
            (self.root / name).rename(aside / str(number))
            del self._files[name]
        try:
            yield present
        finally:
            for number, name in enumerate(present):
                path = self.root / name
                if real_path(path.parent) == path.parent:  # a link would lead it elsewhere
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if not path.is_symlink():
                        _remove_folder(path)
                    (aside / str(number)).replace(path)
            self._files = self._scan()

    def is_remade(self, name: str) -> bool:
        """Tell whether a run has made a file again. Fortran's `open` leaves an absent one empty."""
        made, placed = self.root / name, self.placements.get(name)
        if placed and placed.origin.is_file() and made.is_file() and not made.stat().st_size:
            return not placed.origin.stat().st_size
        return os.path.lexists(made)

    def drop(self, names: Collection[str]) -> None:
        """Take files out of the copy for good."""
        for name in names:
            self.remove(name)
            self.placements.pop(name, None)

    def unshare(self, name: str) -> None:
        """Put a copy in place of a link to the user's file."""
        self.placements[name] = CopiedPath("data", self.placements[name].origin)

    def renew(self, names: Collection[str]) -> None:
        for name in names:
            self._put(name)
        self._files = self._scan()

    def forget_reads(self) -> None:
        for name, state in self._files.items():
            if state:
                os.utime(self.root / name, ns=(0, state[0]), follow_symlinks=False)

    def read_files(self) -> set[str]:
        """Name the files and links that have been used since `forget_reads`."""
        used = set()
        for name in (name for name, state in self._files.items() if state):
            with suppress(OSError):
                if (self.root / name).lstat().st_atime_ns:
                    used.add(name)
        return used

    def collect(
        self, target: Path, is_output: Callable[[str], bool] | None
    ) -> tuple[list[str], bool]:
        """Move a run's outputs to `target`, and undo its other changes but for what it compiled.

        Without `is_output`, all that it wrote is output. Return their names, and whether the run
        compiled anything.
        """
        before, after = self._files, self._scan()
        written = [name for name, state in after.items() if state and state != before.get(name)]
        builds = BuildFolders(str(self.root))
        compiled = {name for name in written if builds.product(name, self._mode(name))}
        outputs = []
        for name in written:
            is_kept = name in compiled or is_in_cache(name) or self._is_build_record(name, builds)
            is_kept |= bool(compiled) and name.endswith(_BUILD_LEFTOVERS)
            is_from_build = name in before and name not in self.placements
            if stat.S_ISREG(self._mode(name)) and (is_output(name) if is_output else not is_kept):
                outputs.append(name)
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copyfile if is_from_build else os.rename)(self.root / name, target / name)
            elif not (is_kept or is_from_build):
                (self.root / name).unlink()
        for name in sorted(after.keys() - before.keys(), reverse=True):
            if after[name] is None:
                with suppress(OSError):
                    (self.root / name).rmdir()
        gone = (name for name in before if not os.path.lexists(self.root / name))
        self.renew([name for name in gone if name in self.placements])
        return outputs, bool(compiled)

    def _is_build_record(self, name: str, builds: BuildFolders) -> bool:
        """Tell whether a file is in a build folder that the command itself made."""
        folder = name.rpartition("/")[0]
        return builds.is_marked(folder) and not any(
            builds.is_marked(up := str(each)) and up in self._files and up != "."
            for each in Path(name).parents
        )

    def _mode(self, name: str) -> int:
        return (self.root / name).lstat().st_mode

    def _put(self, name: str) -> None:
        placement = self.placements[name]
        path = Path(os.path.normpath(self.root / name))
        if real_path(path.parent) != path.parent:  # a link would lead this write elsewhere
            return
        (path if placement.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            return
        path.unlink(missing_ok=True)
        if placement.kind == "link":
            path.symlink_to(placement.origin)
            return
        shutil.copyfile(placement.origin, path, follow_symlinks=False)
        status = placement.origin.lstat()
        if not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & 0o777)
        dates = {"source": self._made_ns, "product": _LONG_AGO_NS}
        date = dates.get(placement.kind, min(status.st_mtime_ns, self._made_ns))
        os.utime(path, ns=(0, date), follow_symlinks=False)

    def _scan(self) -> dict[str, _FileState]:
        if real_path(self.root) != self.root or not self.root.is_dir():
            raise QuireError("The command removed its copy of the project. Compare another one.")
        found: dict[str, _FileState] = {}
        pending = [""]
        while pending:
            folder = pending.pop()
            for entry in list(os.scandir(self.root / folder)):
                status = entry.stat(follow_symlinks=False)
                found[folder + entry.name] = status.st_mtime_ns, status.st_size, status.st_ino
                if stat.S_ISDIR(status.st_mode):
                    found[folder + entry.name] = None
                    pending.append(f"{folder}{entry.name}/")
        return found
