"""The compiled modules that a Fortran file uses: where they are, and whether they are stale."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from time import monotonic

from quire.project.checks import read_start
from quire.project.languages import index_grammar_for

_SEARCH_SECONDS = 0.5
_USE = re.compile(
    r"(?im)(?:^|;)[ \t]*(?:use(?:[ \t]*(?:,[ \t]*non_intrinsic[ \t]*)?::|[ \t])|submodule[ \t]*\()"
    r"[ \t]*(?:&\s*&?[ \t]*)?(\w+)"
)
_MODULE = re.compile(r"(?im)^[ \t]*module[ \t]+(\w+)[ \t]*(?:[!;]|$)")
_INCLUDE = re.compile(r"""(?im)^[ \t#]*include[ \t]*["'<](?:[^"'>\n]*/)?([^"'>\n]+)""")
_INTRINSIC = re.compile(r"iso_(?:c_binding|fortran_env)|ieee_\w+|omp_lib\w*|openacc")
_NOT_SEARCHED = ("node_modules", "venv", "__pycache__")


class FortranModules:
    """The modules that one text needs. The project is searched only if it needs any.

    `folders` are where the compiler has been told to look. A search that takes too long raises
    `TimeoutError`.
    """

    def __init__(self, root: Path, path: Path, text: str, folders: Sequence[Path]) -> None:
        self._root = root
        self._path = path
        self._text = text
        self._folders = folders

    def more_folders(self) -> list[Path]:
        """Return the project's other folders in which the compiler must look."""
        used = _used(self._with_included(self._path.name, self._text)[0])
        found = filter(None, map(self._compiled, sorted(used)))
        return list(dict.fromkeys(mod.parent for mod in found if mod.parent not in self._folders))

    def is_stale(self) -> bool:
        """Tell whether a module that is used, however indirectly, has changed since its build."""
        waiting = _used(self._with_included(self._path.name, self._text)[0])
        seen: set[str] = set()
        while waiting:
            seen.add(name := waiting.pop())
            mod = self._compiled(name)
            for source in self._sources.get(name, ()) if mod else ():
                text, parts = self._with_included(source.name, read_start(source))
                # gfortran leaves a .mod untouched if it would come out the same, but not a .o.
                objects = [*self._files[f"{source.name}.o"], *self._files[f"{source.stem}.o"]]
                built = max(map(_modified, filter(None, [mod, *objects])))
                if max(map(_modified, [source, *parts])) > built:
                    return True
                waiting |= _used(text) - seen
        return False

    def _compiled(self, name: str) -> Path | None:
        given = (folder / f"{name}.mod" for folder in self._folders)
        found = next(filter(os.path.isfile, given), None)
        return found or max(self._files[f"{name}.mod"], key=_modified, default=None)

    def _with_included(self, name: str, text: str) -> tuple[str, list[Path]]:
        """Return a text followed by those that it includes, and their files."""
        names = set(_INCLUDE.findall(text)) - {name}
        parts = [path for each in names for path in self._files[each]]
        return "\n".join([text, *map(read_start, parts)]), parts

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        deadline = monotonic() + _SEARCH_SECONDS
        for folder, inner, names in os.walk(self._root):
            inner[:] = [each for each in inner if each[0] != "." and each not in _NOT_SEARCHED]
            for name in names:
                _check(deadline)
                files[name].append(Path(folder, name))
        return files

    @cached_property
    def _sources(self) -> dict[str, list[Path]]:
        sources = defaultdict(list)
        every = [path for paths in self._files.values() for path in paths]
        deadline = monotonic() + _SEARCH_SECONDS
        for path in every:
            _check(deadline)
            if index_grammar_for(path) == "fortran":
                for name in _MODULE.findall(read_start(path)):
                    sources[name.lower()].append(path)
        return sources


def _used(text: str) -> set[str]:
    names = set(_USE.findall(text.lower())) - set(_MODULE.findall(text.lower()))
    return {name for name in names if not _INTRINSIC.fullmatch(name)}


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns


def _check(deadline: float) -> None:
    if monotonic() > deadline:
        raise TimeoutError
