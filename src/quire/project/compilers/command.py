"""The command that parses one C, C++ or Fortran file as its build would, and compiles nothing."""

import os
import re
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from quire.project.checks import read_start
from quire.project.compilers import fixed_form
from quire.project.compilers.database import CompileCommand, build_scripts, compile_commands
from quire.project.compilers.modules import FortranModules
from quire.project.languages import FIXED_SUFFIXES, compiled_language
from quire.workspace.environment import trusted_search_path

_HEADERS = (".h", ".hh", ".hpp", ".hxx")
_MAX_INCLUDERS = 100
_USUAL = {"c": ("gcc", "clang"), "cpp": ("g++", "clang++"), "fortran": ("gfortran",)}
_ONLY_CPP = re.compile(r"(?m)^\s*(?:(?:class|namespace|using) \w|template *<|#\s*include *<\w+>)")


class SourceFile:
    """A changed file, and what the project tells of how to compile it."""

    def __init__(self, root: Path, path: Path, before: str, after: str) -> None:
        self.root = root
        self.path = path
        self.before = before
        self.after = after
        self.is_header = path.suffix.lower() in _HEADERS

    @cached_property
    def includer(self) -> Path | None:
        """A source file that includes this header, and so shows how it is meant to be read."""
        if not self.is_header:
            return None
        near = (self.path.parent, self.root / "src", self.root)
        files = dict.fromkeys([*map(Path, self._commands), *(p for f in near for p in f.glob("*"))])
        sources = [p for p in files if p.suffix.lower() not in _HEADERS and compiled_language(p)]
        sources.sort(key=lambda p: (p.stem != self.path.stem, -self._nearness(p), p))
        includes = re.compile(rf'(?m)^\s*#\s*include\s*["<](?:.*/)?{re.escape(self.path.name)}[">]')
        return next((p for p in sources[:_MAX_INCLUDERS] if includes.search(read_start(p))), None)

    @cached_property
    def language(self) -> str:
        language = compiled_language(self.includer or self.path) or ""
        if self.path.suffix == ".h" and not self.includer:
            others = {compiled_language(p) for p in self.path.parent.glob("*") if p.suffix != ".h"}
            language = "cpp" if "cpp" in others or _ONLY_CPP.search(self.after) else "c"
        is_as_cpp = self._own_entry and "++" in (self._own_entry.compiler or "")
        return "cpp" if language == "c" and is_as_cpp else language

    @cached_property
    def hints(self) -> str:
        """The build's scripts, unless the database has this very file."""
        return "" if self._own_entry else build_scripts(self.root, self.path)

    @cached_property
    def is_fixed_form(self) -> bool:
        if self.path.suffix.lower() not in FIXED_SUFFIXES or "-ffree-form" in self._flags:
            return "-ffixed-form" in self._flags and self.language == "fortran"
        return not fixed_form.is_free_form(self.hints, self.before or self.after)

    @cached_property
    def last_column(self) -> int | None:
        """Where the lines of a fixed-form file end, if anywhere."""
        flags = "\n".join([self.hints, *self._flags])
        return fixed_form.last_column(flags, "" if self._own_entry else self.before)

    @cached_property
    def modules(self) -> FortranModules | None:
        if self.language != "fortran":
            return None
        folders = [self.path.parent, *(Path(f[2:]) for f in self._flags if f.startswith("-I"))]
        return FortranModules(self.root, self.path, self.after, folders)

    def command(self) -> list[str] | None:
        """Return the command without its input, or None if no compiler is installed."""
        names = filter(None, [self._entry.compiler if self._entry else "", *_USUAL[self.language]])
        search_path = trusted_search_path(self.root)
        if not (name := next((n for n in names if shutil.which(n, path=search_path)), None)):
            return None
        command = [name, "-fsyntax-only", "-fdiagnostics-color=never"]
        if "clang" in name:
            command.append("-fno-caret-diagnostics")
        else:
            command.append("-fno-diagnostics-show-caret")
        if self.modules:
            more = (f"-I{folder}" for folder in self.modules.more_folders())
            return [*command, f"-I{self.path.parent}", *self._flags, *more, *self._fortran_flags()]
        if "clang" not in name:  # so that an error in a macro is placed where that is used
            command.append("-ftrack-macro-expansion=0")
        command += ["-H", f"-iquote{self.path.parent}", *self._flags]
        if not self._entry:
            command += [f"-I{self.root}/include", f"-iquote{self.root}/src", f"-iquote{self.root}"]
        if self.language == "c":
            return [*command, "-Werror=implicit-function-declaration", "-xc"]
        return [*command, "-xc++"]

    def _fortran_flags(self) -> list[str]:
        flags = [] if self._entry else ["-std=legacy", f"-I{self.root}/include"]
        if self.is_fixed_form:
            flags += ["-ffixed-form", f"-ffixed-line-length-{self.last_column or 'none'}"]
        else:
            flags += ["-ffree-form", "-ffree-line-length-none"]
        is_preprocessed = "-nocpp" not in self._flags and (
            self.path.suffix[1] == "F" or "-cpp" in self._flags or "\n#" in f"\n{self.after}"
        )
        return [*flags, "-xf95-cpp-input" if is_preprocessed else "-xf95"]

    @cached_property
    def _commands(self) -> Mapping[str, CompileCommand]:
        return compile_commands(self.root, self.path)

    @cached_property
    def _own_entry(self) -> CompileCommand | None:
        return self._commands.get(str(self.includer or self.path))

    @cached_property
    def _entry(self) -> CompileCommand | None:
        """The file's own entry, or else that of the nearest file in its language."""
        if self._own_entry:
            return self._own_entry
        others = (p for p in map(Path, self._commands) if compiled_language(p) == self.language)
        return self._commands.get(str(max(others, key=self._nearness, default="")))

    @cached_property
    def _flags(self) -> list[str]:
        flags = self._entry.flags() if self._entry else ()
        return [flag for flag in flags if self._own_entry or not flag.endswith("-form")]

    def _nearness(self, other: Path) -> int:
        return len(os.path.commonprefix([other.parent.parts, self.path.parent.parts]))
