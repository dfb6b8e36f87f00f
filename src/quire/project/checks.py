"""Discovery of how a project is built, tested and linted, from its files alone."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any, Literal, get_args

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import MB
from quire.project.makefile import Makefile
from quire.workspace.files import open_regular

CheckName = Literal["build", "test", "lint"]
Command = tuple[str, ...]


class Check(Record, frozen=True):
    """Commands to run in order in the project's folder, stopping at the first that fails."""

    name: CheckName
    system: str
    commands: tuple[Command, ...]

    def with_arguments(self, args: Sequence[str]) -> "Check":
        """Pass arguments to the last command. Plain words at the start select targets or tests."""
        if not args:
            return self
        *earlier, last = self.commands
        return Check(self.name, self.system, (*earlier, self._extend_command(last, args)))

    def _extend_command(self, command: Command, args: Sequence[str]) -> Command:
        words = list(takewhile(lambda arg: not arg.startswith("-"), args))
        options = args[len(words) :]
        match self.system, self.name:
            case "CMake", "build" if words:
                return (*command, "--target", *args)
            case "CMake", "test" if words:
                # CTest would ignore a plain word and run everything.
                return (*command, "-R", "|".join(words), *options)
            case "Make", "build" if any("=" not in word for word in words):
                return (command[0], *args)
            case "Go", _ if any(arg.startswith("./") for arg in args):
                return (*command[:-1], *args)
            case "Go", "test" if words:
                return (*command[:-1], "-run", "|".join(words), *options, command[-1])
            case "Go", _:
                return (*command[:-1], *args, command[-1])
            case "unittest", _ if words:
                return (*command[:3], *args)
            case "npm", _ if args[0] != "--":
                return (*command, "--", *args)
        return (*command, *args)


_MAX_READ_BYTES = 2 * MB


def read_start(path: Path) -> str:
    """Return the start of a file with LF line ends and no BOM, or "" if it is unreadable."""
    try:
        with open_regular(path) as file:
            start = file.read(_MAX_READ_BYTES)
    except (OSError, ToolError):
        return ""
    return start.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\r", "\n")


def _has_line(path: Path, pattern: str) -> bool:
    """Tell whether a line of the file starts, after any indentation, with the pattern."""
    return bool(
        re.search(rf"^[ \t]*+(?:{pattern})", read_start(path), re.MULTILINE | re.IGNORECASE)
    )


def _json_string(path: Path, *keys: str) -> str:
    """Return the string that the keys lead to in a JSON file, or "" if there is none."""
    try:
        value: Any = json.loads(read_start(path))
        for key in keys:
            value = value[key]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return value if isinstance(value, str) else ""


def _glob(folder: Path, *patterns: str) -> list[Path]:
    """List what the globs match, in their order. A folder that may not be entered is empty."""
    found: list[Path] = []
    for pattern in patterns:
        try:
            found += sorted(folder.glob(pattern))
        except OSError:
            continue
    return found


# Login nodes have many cores, and allow each user few processes.
_JOBS = str(min(4, os.cpu_count() or 1))
_BUILD_FOLDERS = "build build?* _build* out cmake-build-* build/* out/* out/build/*"
_FAILED_CONFIGURE_FILES = frozenset(
    {".gitignore", ".hgignore", "CMakeFiles", "meson-info", "meson-logs", "meson-private"}
)
_ENABLES_TESTS = r"enable_testing *\(|include *\( *CTest\b"


def _compiled_checks(folder: Path, in_copy: bool) -> list[Check]:
    """Return the checks of CMake, Meson or fpm, preferring one that has been configured here.

    Only one is used, since a project with several builds the same code with each.
    """
    if _glob(folder, "CMakeLists.txt"):
        build = _build_folder(folder, _cmake_source)
        if build or not (_glob(folder, "meson.build") and _build_folder(folder, _meson_source)):
            return _cmake_checks(folder, None if in_copy else build, in_copy)
    if _glob(folder, "meson.build"):
        build = None if in_copy else _build_folder(folder, _meson_source)
        return _meson_checks(folder, build, in_copy)
    if _glob(folder, "fpm.toml"):
        return [Check(name, "fpm", (("fpm", name),)) for name in ("build", "test")]
    return []


def _cmake_checks(folder: Path, existing: str | None, in_copy: bool) -> list[Check]:
    build = existing or _free_build_name(folder, in_copy)
    steps: list[Command] = []
    if not existing:
        # Meson and fpm hide their build folders from git in this way. CMake does not.
        steps.append(("sh", "-c", f'mkdir -p {build} && echo "*" > {build}/.gitignore'))
    if in_copy:
        steps.append(_unless_generated(build, f"cmake -S . -B {build}"))
    elif not (existing and _is_generated(folder / build)):
        steps.append(("cmake", "-S", ".", "-B", build))
    make: Command = ("cmake", "--build", build, "--parallel", _JOBS)
    test: Command = ("ctest", "--test-dir", build, "--output-on-failure", "--no-tests=error")
    generator = "" if in_copy else _cmake_variable(folder / build, "CMAKE_GENERATOR")
    if re.search("Multi-Config|Xcode", generator):
        kind = (
            _cmake_variable(folder / build, "CMAKE_CONFIGURATION_TYPES").partition(";")[0]
            or "Debug"
        )
        make = (*make, "--config", kind)
        test = (*test, "-C", kind)
    checks = [Check("build", "CMake", (*steps, make))]
    scripts = _glob(folder, "CMakeLists.txt", "cmake/*.cmake", "test*/CMakeLists.txt")
    if _glob(folder / build, "CTestTestfile.cmake") or any(
        _has_line(script, _ENABLES_TESTS) for script in scripts
    ):
        checks.append(Check("test", "CMake", (*steps, make, test)))
    return checks


def _meson_checks(folder: Path, existing: str | None, in_copy: bool) -> list[Check]:
    build = existing or _free_build_name(folder, in_copy)
    setup: list[Command] = [] if _is_generated(folder / build) else [("meson", "setup", build)]
    if in_copy:
        setup = [_unless_generated(build, f"meson setup {build}")]
    make = ("meson", "compile", "-C", build, "-j", _JOBS)
    test = ("meson", "test", "-C", build, "--print-errorlogs", "--num-processes", _JOBS)
    return [Check("build", "Meson", (*setup, make)), Check("test", "Meson", (*setup, make, test))]


def build_folders(folder: Path) -> list[Path]:
    """List the places where a source folder's build may be."""
    return [*_glob(folder, *_BUILD_FOLDERS.split()), folder]


def _build_folder(folder: Path, source_of: Callable[[Path], str]) -> str | None:
    """Find a build folder that belongs to this source folder, preferring one that is ready."""
    ours = [build for build in build_folders(folder) if _is_same_folder(source_of(build), folder)]
    ours.sort(key=lambda build: not _is_generated(build))
    return str(ours[0].relative_to(folder)) if ours else None


def _is_same_folder(named: str, folder: Path) -> bool:
    try:
        return bool(named) and folder.samefile(named)
    except (OSError, ValueError):
        return False


def _is_generated(build: Path) -> bool:
    """Tell whether the build can be left to repeat a configure step that is stale or failed."""
    if _glob(build, "build.ninja", "*.xcodeproj"):
        return True
    # CMake writes Makefiles even when generation fails, and stamps the cache after a success only.
    try:
        stamp = build / "CMakeFiles/cmake.check_cache"
        makefile = build / "CMakeFiles/Makefile.cmake"
        return stamp.stat().st_mtime_ns > makefile.stat().st_mtime_ns
    except OSError:
        return False


def _unless_generated(build: str, configure: str) -> Command:
    """Return a step that applies `_is_generated` where it runs, and else configures the build."""
    stamp, makefile = f"{build}/CMakeFiles/cmake.check_cache", f"{build}/CMakeFiles/Makefile.cmake"
    is_ready = f"-e {build}/build.ninja || -e {makefile} && {stamp} -nt {makefile}"
    return "bash", "-c", f"[[ {is_ready} ]] || {configure}"


def _free_build_name(folder: Path, in_copy: bool) -> str:
    """Name a build folder that holds nothing of anyone else's. A copy has none of the builds."""
    names = chain(["build"], (f"build-{number}" for number in count(2)))
    return next(n for n in names if _is_free(folder / n) or (in_copy and build_source(folder / n)))


def _is_free(build: Path) -> bool:
    try:
        inside = {path.name for path in build.iterdir()}
    except OSError:
        return not os.path.lexists(build)
    # A lone .gitignore with other rules is how a project keeps an empty folder in git.
    ignored = set(re.findall(r"^[^#\n].*", read_start(build / ".gitignore"), re.MULTILINE))
    return inside <= _FAILED_CONFIGURE_FILES and ignored <= {"*"}


def _cmake_variable(build: Path, variable: str) -> str:
    found = re.search(rf"^{variable}:\w+=(.*)", read_start(build / "CMakeCache.txt"), re.MULTILINE)
    return found[1] if found else ""


def _cmake_source(build: Path) -> str:
    return _cmake_variable(build, "CMAKE_HOME_DIRECTORY")


def _meson_source(build: Path) -> str:
    return _json_string(build / "meson-info/meson-info.json", "directories", "source")


class BuildSource(Record, frozen=True):
    """A generated `build` folder, and the `folder` of source that it belongs to."""

    system: str
    build: Path
    folder: Path


def build_source(place: Path) -> BuildSource | None:
    """Find the build folder of CMake or Meson that a folder is, or is a generated part of."""
    for build in (place, *place.parents):
        for system, source in (("CMake", _cmake_source(build)), ("Meson", _meson_source(build))):
            if source:
                return BuildSource(system, build, Path(source).resolve())
        if not _glob(build, "cmake_install.cmake"):
            break
    return None


_MAKE_TARGETS: dict[CheckName, tuple[str, ...]] = {
    "build": ("all", "build"),
    "test": ("test", "tests", "check"),
    "lint": ("lint",),
}
_HOUSEKEEPING = re.compile(r"(?:echo|mkdir|rm|touch)\b[^;&|]*$")
_SYSTEM_PROGRAMS = {"CMake": r"cmake|ctest|make\W* -C \W*build\w*", "Meson": "meson|ninja"}


def read_makefile(folder: Path, given: Collection[str] = ()) -> Makefile:
    files = _glob(folder, "GNUmakefile", "makefile", "Makefile")
    return Makefile(read_start(files[0]) if files else "", given)


def _make_checks(folder: Path, others: list[Check]) -> list[Check]:
    """Return a check for each usual target that does more than call one of the `others`."""
    rules = read_makefile(folder)
    if rules.text.startswith("# CMAKE generated file"):
        return []
    checks = []
    for name, usual in _MAKE_TARGETS.items():
        targets = [target for target in usual if target in rules.needs]
        if name == "build":
            targets += _first_product(rules)
        if targets and not _is_wrapper(rules.commands_for(targets[0]), name, others):
            # A default target may be spelt with a variable, which only make can expand.
            goal = targets[:1] if targets[0] in usual else []
            # No -j: many Makefiles, Fortran's above all, rely on the order of their lists.
            checks.append(Check(name, "Make", (("make", *goal),)))
    return checks


def _is_wrapper(commands: list[str], name: CheckName, others: list[Check]) -> bool:
    if all(other.name != name for other in others):
        return False
    programs = "|".join(_SYSTEM_PROGRAMS.get(other.system, other.system) for other in others)
    call = re.compile(rf"(?<![\w.-])(?:{programs})(?![\w./-])", re.IGNORECASE)
    work = [command for command in commands if not _HOUSEKEEPING.match(command)]
    return bool(work) and all(call.search(command) for command in work)


def _first_product(rules: Makefile) -> list[str]:
    """Return the default target if it is a file, and not an action that could do anything."""
    actions = {"help", "run", "clean", "install", *rules.needs.get(".PHONY", ())}
    actions.update(*_MAKE_TARGETS.values())
    first = [target for target in rules.needs if target[0] != "." and "%" not in target][:1]
    return [target for target in first if target not in actions]


_PYTEST_SETTINGS = "pytest.ini .pytest.ini pytest.toml conftest.py"
_PYTHON_TESTS = """test_*.py *_test.py test*/test_*.py test*/*_test.py test*/*/test_*.py
    */tests/test_*.py src/*/tests/test_*.py"""
_ONLY_FOR_UNITTEST = "test*.py test*/test*.py"
"""Files such as `tests.py`, which pytest does not collect."""
_HAS_CASE = r"(?s)(?=.*unittest)(?=.*TestCase)(?=.*def test)"
PLAIN_TEST = r"(?m)^(?:(?:async )?def test|class Test\w*(?:\((?:object)?\))?:)"
"""A test that is in no `TestCase`, so that unittest passes over it."""


def _python_checks(folder: Path, in_copy: bool) -> Iterator[Check]:
    """Yield pytest or unittest, and the linters that the project has settings for."""
    program = str if in_copy else partial(_program, folder)
    python, tests = program("python3"), _glob(folder, *_PYTHON_TESTS.split())
    is_set_up = _glob(folder, *_PYTEST_SETTINGS.split()) or _has_section(folder, "pytest")
    takes_pytest = is_set_up or (tests and _has_pytest(folder, python))
    others = () if takes_pytest else _glob(folder, *_ONLY_FOR_UNITTEST.split())
    cases = [*tests, *(file for file in others if re.match(_HAS_CASE, read_start(file)))]
    if not takes_pytest and _suits_unittest(cases):
        yield Check("test", "unittest", ((python, "-m", "unittest", *_where(folder, cases)),))
    elif tests or is_set_up:
        yield Check("test", "pytest", ((python, "-m", "pytest", "--tb=short"),))
    if _glob(folder, "ruff.toml", ".ruff.toml") or _has_section(folder, "ruff"):
        yield Check("lint", "ruff", ((program("ruff"), "check", "--no-fix"),))
    if _glob(folder, ".flake8") or _has_section(folder, "flake8"):
        yield Check("lint", "flake8", ((program("flake8"),),))


def _has_pytest(folder: Path, python: str) -> bool:
    """Tell whether pytest is installed in a Python's own environment."""
    found = folder / python if "/" in python else shutil.which(python)
    return bool(found and _glob(Path(found).parents[1], "lib*/python3*/*-packages/pytest"))


def _suits_unittest(tests: Sequence[Path]) -> bool:
    """Tell whether unittest would run all the tests in these files."""
    texts = list(map(read_start, tests))
    has_cases = any("TestCase" in text for text in texts)
    needs_pytest = re.compile(rf"{PLAIN_TEST}|^[ \t]*(?:import|from) pytest")
    return has_cases and not any(map(needs_pytest.search, texts))


def is_found_by_unittest(file: Path, start: Path) -> bool:
    """Tell whether unittest finds a file, which it looks for only in packages."""
    if not (file.is_relative_to(start) and file.name.startswith("test")):
        return False
    between = list(file.relative_to(start).parents)[:-1]
    return all((start / folder / "__init__.py").exists() for folder in between)


def _where(folder: Path, tests: Sequence[Path]) -> Command:
    """Return the arguments with which unittest runs these files."""
    for start in (folder, *dict.fromkeys(sorted(file.parent for file in tests))):
        if all(is_found_by_unittest(file, start) for file in tests):
            return () if start == folder else ("discover", "-s", str(start.relative_to(folder)))
    return tuple(dict.fromkeys(str(file.relative_to(folder)) for file in tests))


def _has_section(folder: Path, tool: str) -> bool:
    heading = rf"\[(?:tool[.:])?{tool}[].]"
    return any(
        _has_line(folder / name, heading) for name in ("pyproject.toml", "setup.cfg", "tox.ini")
    )


def _program(folder: Path, name: str) -> str:
    """Return a program's path in the project's virtualenv, or else its bare name."""
    own = _glob(folder, f".venv/bin/{name}", f"venv/bin/{name}")
    return str(own[0].relative_to(folder)) if own else name


def _cargo_checks(folder: Path) -> Iterator[Check]:
    if not _glob(folder, "Cargo.toml"):
        return
    yield Check("build", "Cargo", (("cargo", "build"),))
    yield Check("test", "Cargo", (("cargo", "test"),))
    # Clippy is installed apart from Cargo, so only a project that asks for it gets it.
    if _glob(folder, "clippy.toml", ".clippy.toml") or _has_line(
        folder / "Cargo.toml", r"\[(?:workspace\.)?lints\.clippy"
    ):
        yield Check("lint", "Cargo", (("cargo", "clippy"),))


def _go_checks(folder: Path) -> Iterator[Check]:
    if _glob(folder, "go.mod"):
        # Without -o, a module of one program would leave that program among the sources.
        yield Check("build", "Go", (("go", "build", "-o", "/dev/null", "./..."),))
        yield Check("test", "Go", (("go", "test", "./..."),))
        yield Check("lint", "Go", (("go", "vet", "./..."),))


def _npm_checks(folder: Path) -> Iterator[Check]:
    """Yield the scripts. Those of a faulty file count too, so that npm says what is wrong."""
    path = folder / "package.json"
    scripts = {name: _json_string(path, "scripts", name) for name in get_args(CheckName)}
    try:
        json.loads(text := read_start(path))
    except (ValueError, RecursionError):
        scripts = dict(re.findall(r'"(\w++)"\s*+:\s*+"([^"]*+)', text.partition('"scripts"')[2]))
    for name in get_args(CheckName):
        script = scripts.get(name, "")
        if script.strip() and "no test specified" not in script:
            yield Check(name, "npm", (("npm", "run", name),))


def discover_checks(folder: Path, *, in_copy: bool = False) -> list[Check]:
    """Return a folder's builds, then its tests, then its linters. Nothing is run or written.

    Within a name, compiled code comes first, since scripts may load what it builds. Checks
    that run `in_copy`, on a node, count on no build folder and no virtualenv that is here.
    """
    generated = _compiled_checks(folder, in_copy)
    native = [*generated, *_cargo_checks(folder), *_go_checks(folder)]
    scripted = [*_python_checks(folder, in_copy), *_npm_checks(folder)]
    # Beside CMake, Meson or fpm, a Makefile is another way to build and test the same code.
    covered = {check.name for check in generated}
    made = (
        each for each in _make_checks(folder, others=native + scripted) if each.name not in covered
    )
    found = [*native, *made, *scripted]
    return sorted(found, key=lambda check: get_args(CheckName).index(check.name))
