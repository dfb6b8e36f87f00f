"""The plan of a comparison: its commands and outputs, with the defaults filled in."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace
from wcmatch import glob

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.project.checks import Check, discover_checks, read_start
from quire.project.compare.request import USAGE, ComparisonRequest
from quire.project.validation.contract import (
    Artifact,
    PinnedContract,
    ValidationContract,
    load_contract,
)

STDOUT = "-"
"""The name of what a run prints, among its outputs."""

_GLOB_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_CACHE_ENTRY = re.compile(r"(?m)^(\w+):(BOOL|STRING|FILEPATH|PATH|UNINITIALIZED)=(.+)$")
_TOOLCHAIN = re.compile(r"CMAKE_(BUILD_TYPE|TOOLCHAIN_FILE|(C|CXX|Fortran|CUDA)_(COMPILER|FLAGS))")
_OPTION = re.compile(r'(?im)^\s*option\s*\(\s*(\w+)\s+"[^"]*"\s*(\w*)')


class ShellStep(Record, frozen=True):
    """A shell command, and the folder of the user's tree that it would run in."""

    command: str
    folder: Path


class OutputPattern:
    """A file, a folder or a glob, relative to the project."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._fits = glob.compile([text, f"{text}/**"], flags=_GLOB_FLAGS).match
        except Exception as error:  # the library's limit errors share no base class
            raise UsageError(f"--output {text} cannot be used: {error}. Simplify it.") from None

    def matches(self, name: str) -> bool:
        return name == self.text or self._fits(name)

    def may_be_in(self, folder: str) -> bool:
        """Tell whether the pattern leads into a folder, by a name or a single `*`."""
        depth = folder.count("/") + 1
        start = "/".join(self.text.split("/")[:depth])
        is_reached = "**" not in start and glob.globmatch(folder, start, flags=_GLOB_FLAGS)
        return is_reached or self.matches(folder)


class ComparisonPlan(Record, frozen=True):
    """What to build, run and compare. With no `outputs`, that is all that a run writes or prints.

    `artifacts` are the validation contract's, and `modules` its command that loads them.
    """

    request: ComparisonRequest
    root: Path
    builds: tuple[ShellStep, ...]
    run: ShellStep
    outputs: tuple[OutputPattern, ...]
    artifacts: dict[str, Artifact]
    modules: str
    redact: Callable[[str], str] = str
    """Takes secrets out of what the runs print or write, before a report cuts it short."""

    @property
    def named_paths(self) -> set[str]:
        """The words of the commands, as paths relative to the project."""
        return {
            os.path.relpath(step.folder / word, self.root)
            for step in (*self.builds, self.run)
            for word in re.findall(r"""[^\s'"=<>;|&()\0]+""", step.command)
            + _shell_words(step.command)
        }


def plan_comparison(
    request: ComparisonRequest, root: Path, folder: Path, pinned: PinnedContract
) -> ComparisonPlan:
    """Fill in what a request leaves open, or raise `UsageError`. Nothing is run or written."""
    if not folder.is_relative_to(root):
        raise UsageError(f"{folder} is outside the project. Compare from a folder inside it.")
    contract = _contract(pinned)
    command = _command_text(request.command) or " && ".join(
        f"({each}\n)" if contract.validators[1:] else each for each in contract.validators
    )
    if not command:
        raise UsageError(f"There is no command to compare. The arguments are: {USAGE}")
    if request.build is not None:
        builds = [ShellStep(request.build, folder)] if request.build.strip() else []
    else:  # validators build what they need
        builds = _discover_builds(root, folder, command) if request.command else []
    artifacts = {os.path.normpath(each.path): each for each in contract.artifacts}
    outputs = [_project_pattern(each, root, folder) for each in request.outputs] or artifacts
    modules = contract.runtime.modules
    return ComparisonPlan(
        request,
        root,
        tuple(builds),
        ShellStep(command, folder if request.command else root),
        tuple(map(OutputPattern, outputs)),
        artifacts,
        f"module load {shlex.join(modules)}" if modules else "",
    )


def _contract(pinned: PinnedContract) -> ValidationContract:
    """Return the contract, without validators that may not run. A faulty one raises."""
    if pinned.is_runnable:
        return pinned.get()
    found = load_contract(pinned.path) if pinned.path else ValidationContract()
    return replace(found, validators=())


def _command_text(words: tuple[str, ...]) -> str:
    """Join words into a shell command. A single word is one already."""
    if len(words) == 1:
        return words[0].strip()
    assigns = ["env"] if words and _ASSIGNMENT.match(words[0]) else []
    return shlex.join([*assigns, *words])


def _shell_words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _project_pattern(given: str, root: Path, folder: Path) -> str:
    if given == STDOUT:
        return given
    pattern = os.path.relpath(folder / given, root)
    if not given or pattern.split("/")[0] == "..":
        raise UsageError(f"--output '{given}' names nothing in the project. Give a path inside it.")
    return "**" if pattern == "." else pattern


def _discover_builds(root: Path, folder: Path, command: str) -> list[ShellStep]:
    """Return the build of the outermost folder that has one, from nothing."""
    for each in reversed([folder, *folder.parents]):
        found = discover_checks(each) if each.is_relative_to(root) else []
        if builds := [check for check in found if check.name == "build"]:
            argvs = (argv for check in builds for argv in _from_nothing(check, each, command))
            return [ShellStep(shlex.join(argv), each) for argv in argvs]
    return []


def _from_nothing(check: Check, folder: Path, command: str) -> Iterator[tuple[str, ...]]:
    """Yield a build's commands for a copy, which has no configured build folder."""
    last = check.commands[-1]
    if check.system == "CMake":
        build = last[last.index("--build") + 1]
        yield "cmake", "-S", ".", "-B", build, *_cmake_settings(folder, folder / build)
    elif check.system == "Meson":
        yield "meson", "setup", last[last.index("-C") + 1]
    yield (*last, "--release") if check.system == "Cargo" and "release" in command else last


def _cmake_settings(source: Path, build: Path) -> Iterator[str]:
    """Yield what the user chose for a build folder. A default is left to each side's own files."""
    options = dict(_OPTION.findall(read_start(source / "CMakeLists.txt")))
    for name, kind, value in _CACHE_ENTRY.findall(read_start(build / "CMakeCache.txt")):
        is_chosen = name in options and _is_true(value) != _is_true(options[name])
        if is_chosen or kind == "UNINITIALIZED" or _TOOLCHAIN.fullmatch(name):
            yield f"-D{name}={value}"


def _is_true(value: str) -> bool:
    return value.upper() in ("1", "ON", "YES", "TRUE", "Y")
