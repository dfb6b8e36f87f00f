"""How the build compiles a file, from `compile_commands.json`.

That file is a stranger's data. Only flags that shape parsing are taken from it, and no path to a
program.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import MB
from quire.project.checks import build_folders, read_start
from quire.workspace.files import open_regular

_MAX_SIZE = 64 * MB
_BUILD_FILES = "Makefile makefile GNUmakefile Makefile.am make.inc configure.ac CMakeLists.txt"
_COMPILER = re.compile(
    r"(?:\w+-){0,4}(?:gcc|g\+\+|gfortran|clang|clang\+\+)(?:-[\d.]+)?|c\+\+"
    r"|mpi(?:cc|cxx|c\+\+|f77|f90|fort)"
)
_WITH_VALUE = re.compile(r"(-[DUIJ]|-isystem|-iquote|-idirafter|-include|-imacros|-module)(.*)")
_PASSES_NEXT = re.compile(r"-X\w+|-mllvm|-include-pch|-o|-M[FTQ]")
_SHAPES_PARSING = re.compile(
    r"""(?x) -std=[\w+]+ | -ansi | -pthread | -(?:no)?cpp
    | -m(?: 32 | 64 | (?:arch|cpu)=[\w.+-]+ | (?:no-)?(?:avx|s?sse|fma|bmi|f16c|aes|popcnt)[\w.]* )
    | -f(?:no-)?(?: openmp(?:-simd)? | openacc | exceptions | rtti | permissive | (?:un)?signed-char
        | ms-extensions | gnu89-inline | coroutines | concepts | char8_t | builtin | freestanding
        | (?:fixed|free)-(?:form|line-length-\w+) | default-\w+-\d+ | (?:real|integer)-\d+-\w+-\d+
        | implicit-none | dec[\w-]* | cray-pointer | dollar-ok | backslash | range-check
        | d-lines-as-\w+ | allow-(?:argument-mismatch|invalid-boz) | coarray=\w+ )"""
)
# Intel's and NVIDIA's spellings, and gfortran's.
_SYNONYMS = {
    **dict.fromkeys(("-extend-source", "-132", "-Mextend"), "-ffixed-line-length-132"),
    **dict.fromkeys(("-free", "-Mfree"), "-ffree-form"),
    **dict.fromkeys(("-qopenmp", "-fiopenmp", "-mp"), "-fopenmp"),
    "-80": "-ffixed-line-length-80",
    "-fpp": "-cpp",
}


class CompileCommand(Record, frozen=True):
    """One entry of the database."""

    directory: str
    file: str
    command: str = ""
    arguments: tuple[str, ...] = ()

    @property
    def words(self) -> Sequence[str]:
        try:
            return self.arguments or shlex.split(self.command)
        except ValueError:
            return ()

    @property
    def compiler(self) -> str | None:
        """The bare name of its compiler, if that is a well-known one."""
        names = (word.rpartition("/")[2] for word in self.words[:2])  # one may be ccache
        return next(filter(_COMPILER.fullmatch, names), None)

    def flags(self) -> Iterator[str]:
        """Yield the flags that shape parsing, each as one word and with absolute paths."""
        words = (word for word in self.words if "\0" not in word)
        for word in words:
            if _PASSES_NEXT.fullmatch(word):
                next(words, None)
            elif _SHAPES_PARSING.fullmatch(flag := _SYNONYMS.get(word, word)):
                yield flag
            elif found := _WITH_VALUE.fullmatch(word):
                flag, value = found[1], found[2] or next(words, "")
                if flag not in ("-D", "-U"):
                    flag = "-I" if flag in ("-J", "-module") else flag  # read there, never write
                    yield f"{flag}{Path(self.directory, value)}"
                elif re.match(r"[A-Za-z_]", value):  # `@name` would be read as a file of flags
                    yield flag + value


def compile_commands(root: Path, path: Path) -> Mapping[str, CompileCommand]:
    """Return the newest database of the nearest folder above a file that has one, by source."""
    for folder in _folders_above(root, path):
        found = []
        for database in (each / "compile_commands.json" for each in build_folders(folder)):
            try:
                status = database.stat()
            except OSError:
                continue
            if status.st_size <= _MAX_SIZE:
                found.append((status.st_mtime_ns, database))
        if found:
            return _load(*max(found))
    return {}


def build_scripts(root: Path, path: Path) -> str:
    """Return the text of the build files above a file, which hints at what no database says."""
    names = [*_BUILD_FILES.split(), "meson.build", "fpm.toml"]
    return "\n".join(read_start(at / name) for at in _folders_above(root, path) for name in names)


def _folders_above(root: Path, path: Path) -> list[Path]:
    return [folder for folder in path.parents if folder.is_relative_to(root)]


@lru_cache(maxsize=2)
def _load(_modified: int, database: Path) -> Mapping[str, CompileCommand]:
    real_folder = lru_cache(maxsize=None)(os.path.realpath)
    commands: dict[str, CompileCommand] = {}
    try:
        with open_regular(database) as file:
            data = file.read(_MAX_SIZE).removeprefix(b"\xef\xbb\xbf")
        for each in msgspec.json.decode(data, type=list[CompileCommand]):
            directory = database.parent / each.directory
            source = directory / each.file
            entry = msgspec.structs.replace(each, directory=str(directory))
            commands.setdefault(f"{real_folder(source.parent)}/{source.name}", entry)
    except (OSError, ToolError, ValueError, RecursionError, msgspec.DecodeError):
        return {}
    return commands
