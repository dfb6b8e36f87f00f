"""Deciding what each side's copy holds, and which files are links to the user's own."""

import filecmp
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Literal

from quire.core.records import Record
from quire.core.text import MB
from quire.project.compare.history import GitListing
from quire.project.compare.plan import ComparisonPlan
from quire.project.languages import index_grammar_for
from quire.settings.paths import PROJECT_FOLDER
from quire.workspace.files import real_path
from quire.workspace.undo.build_files import CACHES, BuildFolders

MAX_COPIED_FILE = 8 * MB
_MAX_COPIED_BYTES = 256 * MB
_MAX_COPIED_ENTRIES = 2_000  # of one folder that git does not track
_MAX_NEIGHBOURS = 50

_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_ENVIRONMENT_NAMES = ("node_modules", ".pixi", ".spack-env")
_BUILD_RECORDS = ("CMakeCache.txt", "CMakeFiles", "cmake_install.cmake")
_BYTECODE = (".pyc", ".class")
_BUILD_FILES = ("makefile", "gnumakefile", "cmakelists.txt", "meson.build")
_OTHER_SOURCES = (".cmake", ".mk", ".pyx", ".pxd", ".r", ".m", ".pl", ".lua", ".s")


class CopiedPath(Record, frozen=True):
    """How one path of a copy is made.

    A `source` is a copy dated now, and a `product` one dated long ago, so that a build renews it.
    `data` keeps its date.
    """

    kind: Literal["source", "product", "data", "link", "folder"]
    origin: Path = Path()


def is_source(name: str) -> bool:
    """Tell whether a file is code or a build script, by its name."""
    path = PurePath(name)
    is_other = path.name.lower() in _BUILD_FILES or path.suffix.lower() in _OTHER_SOURCES
    return is_other or index_grammar_for(path) is not None


class CopyLayout:
    """The paths of the base's copy and of the working tree's, by their names in the project.

    What is `hidden` is only ever linked, so that the sandbox still hides it. Large files are
    linked if the project `is_read_only` to the runs.
    """

    def __init__(
        self,
        plan: ComparisonPlan,
        listing: GitListing,
        hidden: Callable[[Path], bool],
        *,
        is_read_only: bool,
    ) -> None:
        self.base: dict[str, CopiedPath] = {}
        self.new: dict[str, CopiedPath] = {}
        self.changed: set[str] = set()
        """The files that differ between the sides, or that only one has."""
        self.shared: set[str] = set()
        """The files that the base gets from the working tree."""
        self.left_out: list[str] = []
        self.outside: set[Path] = set()
        """Where links lead out of the project."""
        self._plan = plan
        self._root = plan.root
        self._listing = listing
        self._hidden = hidden
        self._is_read_only = is_read_only
        self._named = plan.named_paths
        self._builds = BuildFolders(str(plan.root))
        self._tracked = listing.tracked | listing.base.keys()
        self._tracked_folders = {str(up) for name in self._tracked for up in PurePath(name).parents}
        self._room = _MAX_COPIED_BYTES

    def fill(self) -> None:
        """Look at the user's tree, and place every path."""
        self._add_folder("", is_ignored=False)
        for name, origin in self._listing.base.items():
            if origin == self._root / name and name in self.new:
                self.base[name] = self.new[name]
            elif not self._is_old_output(name):
                self._place(name, origin, self.base)
                if not _is_same_file(origin, self._root / name):
                    self.changed.add(name)
        self._add_neighbours()
        if (self._root / ".git").is_dir() and self._is_read_only:  # for `git describe`
            self._share(".git", CopiedPath("link", self._root / ".git"))

    def _add_folder(self, folder: str, *, is_ignored: bool) -> None:
        try:
            entries = sorted(os.scandir(self._root / folder), key=lambda entry: entry.name)
        except PermissionError:
            return
        if not entries:
            self._share(folder, CopiedPath("folder"))
        for entry in (each for each in entries if each.name != ".git"):
            name = f"{folder}/{entry.name}".lstrip("/")
            ignored = is_ignored or name in self._listing.ignored
            if entry.is_dir(follow_symlinks=False):
                self._add_subfolder(name, is_ignored=ignored)
            elif entry.is_symlink() or entry.is_file():
                self._add_file(name, is_ignored=ignored)

    def _add_subfolder(self, name: str, *, is_ignored: bool) -> None:
        path = self._root / name
        if name in self._tracked_folders:
            self._add_folder(name, is_ignored=False)
        elif path.name in (*CACHES, *_BUILD_RECORDS, PROJECT_FOLDER):
            return
        elif self._hidden(path) or _is_environment(path, is_ignored=is_ignored):
            self._share(name, CopiedPath("link", path))
        elif self._builds.contains(f"{name}/") and not self._holds_named_input(name):
            self.left_out.append(f"{name}/")
        elif self._is_read_only and not self._may_hold_outputs(name) and _is_crowded(path):
            self.shared.add(name)
            self._share(name, CopiedPath("link", path))
        else:
            self._add_folder(name, is_ignored=is_ignored)

    def _add_file(self, name: str, *, is_ignored: bool) -> None:
        if self._is_old_output(name) or (name not in self._tracked and self._is_built(name)):
            self.left_out.append(name)
            if not self._builds.contains(name):
                self._share(name.rpartition("/")[0], CopiedPath("folder"))
            return
        placed: dict[str, CopiedPath] = {}
        self._place(name, self._root / name, placed)
        self.new |= placed
        if name in self._listing.base:
            return
        is_input = name not in self._listing.committed and not is_source(name)
        is_named = not self._named.isdisjoint((name, name.removesuffix(".py")))
        if is_ignored or is_input or is_named:
            self.shared.add(name)
            for each, placement in placed.items():
                self._share(each, placement)
        else:
            self.changed.add(name)

    def _add_neighbours(self) -> None:
        """Link what lies beside the project, so that `../data` leads where it did."""
        names = {name.split("/")[1] for name in self._named if name.startswith("../")} - {".."}
        with suppress(OSError):
            every = os.listdir(self._root.parent)  # noqa: PTH208
            names.update(every if len(every) <= _MAX_NEIGHBOURS else ())
        builds = BuildFolders(str(self._root.parent))
        for name in names - {self._root.name}:
            path = self._root.parent / name
            if os.path.lexists(path) and name != ".git" and not builds.contains(f"{name}/"):
                self._share(f"../{name}", CopiedPath("link", path))
                self.outside.add(real_path(path))

    def _share(self, name: str, placement: CopiedPath) -> None:
        if name:
            self.new[name] = placement
            if self._listing.base.keys().isdisjoint(map(str, (name, *PurePath(name).parents))):
                self.base[name] = placement

    def _place(self, name: str, origin: Path, side: dict[str, CopiedPath]) -> None:
        status = origin.lstat()
        own = self._root / name
        if stat.S_ISLNK(status.st_mode):
            self._place_link(name, own.parent / origin.readlink(), side)
        elif self._hidden(own) or not os.access(origin, os.R_OK):
            side[name] = CopiedPath("link", own)
        elif is_source(name) and status.st_size <= MAX_COPIED_FILE:
            side[name] = CopiedPath("source" if name in self._tracked else "data", origin)
        elif self._builds.product(name, status.st_mode):
            side[name] = CopiedPath("product", origin)
        elif origin == own and self._is_read_only and not self._has_room(status.st_size):
            side[name] = CopiedPath("link", own)
        else:
            side[name] = CopiedPath("source" if name in self._tracked else "data", origin)

    def _place_link(self, name: str, target: Path, side: dict[str, CopiedPath]) -> None:
        """Place a link of the user's. One within the project leads into the copy instead."""
        real = real_path(target)
        for each in (Path(os.path.normpath(target)), real):
            if each.is_relative_to(self._root):
                side[name] = CopiedPath(
                    "link", Path(os.path.relpath(each, (self._root / name).parent))
                )
                return
        self.outside.add(real)
        if not (self._may_hold_outputs(name) and real.is_dir()) or self._hidden(real):
            side[name] = CopiedPath("link", real)
            return
        side[name] = CopiedPath("folder")
        for inner in real.iterdir():
            if not self._is_old_output(f"{name}/{inner.name}"):
                self._place_link(f"{name}/{inner.name}", inner, side)

    def _has_room(self, size: int) -> bool:
        if fits := size <= min(MAX_COPIED_FILE, self._room):
            self._room -= size
        return fits

    def _is_old_output(self, name: str) -> bool:
        """Tell whether a file is an output. One that a glob fits may be an input all the same."""
        may_be_input = name in self._tracked or name in self._named or is_source(name)
        is_output = any(
            name == pattern.text or (not may_be_input and pattern.matches(name))
            for pattern in self._plan.outputs
        )
        return is_output and not (self._root / name).is_dir()

    def _is_built(self, name: str) -> bool:
        path = self._root / name
        if path.name in _BUILD_RECORDS or path.suffix in _BYTECODE:
            return True
        if self._builds.product(name, path.lstat().st_mode):
            return not path.is_symlink()
        return self._builds.contains(name) and name not in self._named

    def _holds_named_input(self, folder: str) -> bool:
        inside = (name for name in self._named if name.startswith(f"{folder}/"))
        return any(
            (self._root / name).is_file()
            and not (self._is_built(name) or self._is_old_output(name))
            for name in inside
        )

    def _may_hold_outputs(self, folder: str) -> bool:
        is_entered = self._plan.run.folder.is_relative_to(self._root / folder)
        return is_entered or any(pattern.may_be_in(folder) for pattern in self._plan.outputs)


def _is_environment(folder: Path, *, is_ignored: bool) -> bool:
    """Tell whether a folder holds installed packages, which no build of the project makes."""
    if folder.name in _ENVIRONMENT_NAMES:
        return True
    is_prefix = is_ignored and all(os.path.lexists(folder / name) for name in ("include", "lib"))
    is_own = any(word in folder.name.lower() for word in ("install", "build"))
    has_marker = any(os.path.lexists(folder / name) for name in _ENVIRONMENT_MARKERS)
    return has_marker or (is_prefix and not is_own)


def _is_crowded(folder: Path) -> bool:
    names = (name for _, folders, files in os.walk(folder) for name in (*folders, *files))
    return any(islice(names, _MAX_COPIED_ENTRIES, None))


def _is_same_file(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
