"""Recognising caches, build folders and what compilers make."""

import os
import re
from functools import lru_cache

from quire.workspace.undo.versions import Product

CACHES = frozenset(
    {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", "CMakeScratch", "CMakeTmp"}
)
"""Folders that their tools make again at no cost. Nothing in them is saved or counted."""

MARKERS = ("CMakeCache.txt", "CMakeFiles", "meson-private", "config.status", "CACHEDIR.TAG")
"""What a build system puts in its folder."""
PROJECT_FILES = ("CMakeLists.txt", "configure")
"""What shows that a marked folder holds sources, among which a build has run."""
_USUAL_NAME = re.compile(r"_?build([-_.].*)?|cmake-build-.*|target|objs?")
_OBJECT_SUFFIXES = (".o", ".mod", ".smod", ".gch", ".pch")
_SOURCE_SUFFIXES = ("c", "cc", "cpp", "cxx", "cu", "f", "F", "f90", "F90")
_LIBRARY_SUFFIXES = (".a", ".so", ".dylib", ".rlib", ".rmeta")
# ELF, Mach-O, archives, LLVM bitcode, precompiled headers, and Rust's metadata.
COMPILED_MAGIC = (
    b"\x7fELF",
    b"\xcf\xfa\xed\xfe",
    b"!<arch>",
    b"BC\xc0\xde",
    b"gpch",
    b"CPCH",
    b"rust",
)
_GFORTRAN_MODULE = b"\x1f\x8b"


def is_in_cache(path: str) -> bool:
    return not CACHES.isdisjoint(path.split("/"))


class BuildFolders:
    """The build folders of a project. A folder is judged once, when it is first asked about."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.is_marked = lru_cache(maxsize=10_000)(self._is_marked)

    def contains(self, path: str) -> bool:
        """Tell whether a path, relative to the project or absolute, is in a build folder."""
        names = path.split("/")[:-1]
        has_usual_name = path[0] != "/" and any(map(_USUAL_NAME.fullmatch, names))
        return has_usual_name or self.is_marked(path.rpartition("/")[0])

    def product(self, path: str, mode: int) -> Product:
        """Tell what made a file. Results and data that lie in a build folder are not products."""
        if "CMakeFiles/" in path:
            return "rebuildable"
        is_object = path.endswith(_OBJECT_SUFFIXES)
        if not (is_object or path.endswith(_LIBRARY_SUFFIXES) or mode & 0o100):
            return ""
        try:
            with open(os.path.join(self._root, path), "rb", buffering=0) as file:  # noqa: PTH118, PTH123
                start = file.read(8)
        except OSError:
            return ""
        is_module = path.endswith("mod") and start.startswith(_GFORTRAN_MODULE)
        if not (is_module or start.startswith(COMPILED_MAGIC)):
            return ""
        is_built = self.is_marked(path.rpartition("/")[0]) or (
            is_object and (self.contains(path) or self._has_source(path))
        )
        return "rebuildable" if is_built else "compiled"

    def _has_source(self, path: str) -> bool:
        stem = os.path.join(self._root, path.rpartition(".")[0])  # noqa: PTH118
        return any(os.path.lexists(f"{stem}.{suffix}") for suffix in _SOURCE_SUFFIXES)

    def _is_marked(self, folder: str) -> bool:
        """Tell whether a build system has marked a folder, or one above it, as its own."""
        if not folder:  # a build in the project's top folder does not make all of it one
            return False
        place = os.path.join(self._root, folder)  # noqa: PTH118
        has_marker = any(os.path.lexists(f"{place}/{name}") for name in MARKERS)
        is_in_source = has_marker and any(
            os.path.lexists(f"{place}/{name}") for name in PROJECT_FILES
        )
        return (has_marker and not is_in_source) or self.is_marked(folder.rpartition("/")[0])
