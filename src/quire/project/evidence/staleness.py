"""Whether tests ran something older than the source: a binary, or an installed copy."""

import filecmp
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quire.core.records import Record
from quire.project.checks import read_start
from quire.project.prose import is_prose

_HEADERS = frozenset({"h", "hh", "hpp", "hxx", "cuh", "inc", "pxd"})
_FORTRAN = ("f", "for", *(f"f{year:02}" for year in range(100)))
_COMPILED = _HEADERS.union(_FORTRAN, ("c", "cc", "cpp", "cxx", "cu", "hip", "pyx", "rs", "go"))
_LIBRARY = re.compile(r".*\.(a|so|dylib)(\.\d+)*")
_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"!<ar")
_NOT_SEARCHED = frozenset({".git", "node_modules", "CMakeFiles", "meson-private", "site-packages"})
_MAX_FILES = 200_000
_PYTEST_SETTINGS = ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini")


class Build(Record, frozen=True):
    """A whole build that passed, with its times in nanoseconds."""

    started: int
    ended: int


class SourceTimes:
    """When each source file last changed, as of the start of a run."""

    def __init__(self, root: Path, sources: Collection[str], run_started: int) -> None:
        self._root = root
        self._sources = sources
        self._run_started = run_started
        self._compiled = {
            n for n in sources if "." in n and n.rpartition(".")[2].lower() in _COMPILED
        }

    def without_build(self, build: Build | None) -> str:
        """Say why the tests of a build folder, which build nothing themselves, may be stale."""
        if not any(self._statuses(self._compiled)):
            return ""
        if not build:
            return "no whole build came before it, or the build failed"
        for name, status in self._statuses(self._sources):
            built = build.started if name in self._compiled else build.ended
            if status.st_ctime_ns > built and not is_prose(name):
                return f"{name} has changed since the last whole build"
        return ""

    def newer_than_binaries(self, build: Build | None) -> str:
        """Name a source that is newer than every binary, or than those that bear its name.

        A whole build excuses a file that it had no use for. It does not excuse a header, since
        many Makefiles do not know who includes one.
        """
        built: dict[str, int] = {}
        for stem, at in self._binaries() if self._compiled else ():
            built[stem] = max(at, built.get(stem, 0))
        newest = max(built.values(), default=0)
        for name, status in self._statuses(sorted(self._compiled) if built else ()):
            stem, _, suffix = name.rpartition("/")[2].rpartition(".")
            is_header = suffix.lower() in _HEADERS
            own = None if is_header else built.get(stem)
            is_excused = build and not is_header and build.started >= status.st_ctime_ns
            if not is_excused and status.st_mtime_ns > (own or newest):
                return f"{name} is newer than what was built from it"
        return ""

    def _statuses(self, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files that have not changed since the run started."""
        top = f"{self._root}/"
        for name in names:
            try:
                status = os.lstat(top + name)
            except OSError:
                continue
            if status.st_ctime_ns <= self._run_started:
                yield name, status

    def _binaries(self) -> Iterator[tuple[str, int]]:
        """Yield the stem and the time of each program and library that is not itself a source."""
        top = f"{self._root}/"
        found = islice(_files_under(self._root), _MAX_FILES)
        for path in (Path(each) for each in found if each.removeprefix(top) not in self._sources):
            with suppress(OSError):
                status = path.stat()
                if status.st_mode & 0o100 or _LIBRARY.fullmatch(path.name):
                    with path.open("rb") as file:
                        if file.read(4) in _MAGIC:
                            yield path.name.partition(".")[0], status.st_mtime_ns


def _files_under(root: Path) -> Iterator[str]:
    pending = [str(root)]
    while pending:
        with suppress(OSError), os.scandir(folder := pending.pop()) as listing:
            entries = list(listing)
            is_environment = any(each.name in ("pyvenv.cfg", "conda-meta") for each in entries)
            for each in () if is_environment and folder != str(root) else entries:
                if each.is_file(follow_symlinks=False):
                    yield each.path
                elif each.is_dir(follow_symlinks=False) and each.name not in _NOT_SEARCHED:
                    pending.append(each.path)


def other_copy(folder: Path, search_path: list[Path], program: str) -> str:
    """Name a differing copy of the project's package that Python finds before the project's own.

    `search_path` comes before the packages that are installed beside `program`.
    """
    settings = "\n".join(read_start(folder / name) for name in _PYTEST_SETTINGS)
    if re.search(r"(?m)^\s*pythonpath\s*=", settings):
        return ""
    marks = ("conftest.py", "test*/__init__.py", "test_*.py")  # by which pytest adds the folder
    own = [folder] if any(any(folder.glob(mark)) for mark in marks) else []
    installed = [*Path(program).parent.parent.glob("lib/python*/site-packages")] if program else []
    listed = (read_start(each) for site in installed for each in sorted(site.glob("*.pth")))
    editable = [Path(line) for text in listed for line in re.findall(r"(?m)^/.*", text)]
    places = [*own, *search_path, *installed, *editable]
    for package in (
        each.parent for p in ("*", "src/*") for each in folder.glob(f"{p}/__init__.py")
    ):
        found = next((p / package.name for p in places if (p / package.name).is_dir()), package)
        if not package.name.startswith("test") and _differs(package, found):
            return f"it imported {package.name} from another copy, in {found.parent}"
    return ""


def _differs(package: Path, copy: Path) -> bool:
    pairs = ((each, copy / each.relative_to(package)) for each in package.rglob("*.py"))
    return any(b.is_file() and not filecmp.cmp(a, b, shallow=False) for a, b in pairs)
