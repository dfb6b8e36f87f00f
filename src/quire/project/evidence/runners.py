"""Recognising a test runner or a build tool in a command's words, and what narrows its run.

Each runner lists the options that leave its set of tests alone. Any other word may narrow it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from posixpath import basename, join

from quire.core.checks import CheckKind
from quire.core.records import Record

TEST_GOALS = ("test", "tests", "check")
_BUILD_GOALS = ("all", "build")


class _Runner(Record, frozen=True):
    """How a tool is called. `command` is a pattern for its first words, joined by spaces."""

    system: str
    kind: CheckKind
    command: str
    flags: str = ""
    valued: str = ""
    """Options that take a value, in the same word or in the next."""
    folder: str = ""
    """The options that name where it works."""
    dry: str = ""
    """The options with which it runs nothing."""


_PYTHON = r"(?:python|pypy)[\d.]*(?: -[BbuEsIP]+| -[WX] ?\S+)*"
_COVERAGE = rf"(?:{_PYTHON} -m )?coverage run(?: --\S+)*"
_MODULE = rf"(?:{_PYTHON}|{_COVERAGE}) -m"
_CARGO_FLAGS = (
    r"-[qrv]+|--(release|workspace|all|all-features|all-targets|quiet|verbose|offline|locked"
    r"|frozen|no-fail-fast|nocapture|no-capture|show-output|include-ignored|)"
)
_CARGO_VALUED = r"-j|--(jobs|color|profile|target-dir|message-format|test-threads)"
_FPM_VALUED = r"--(profile|compiler|c-compiler|flag)"
_MESON_VALUED = r"-j|-t|--(jobs|num-processes|timeout-multiplier|maxfail|repeat|logbase)"

_RUNNERS = (
    _Runner(
        "pytest",
        "test",
        rf"(?:{_MODULE} )?(?:pytest|py\.test)(?:-3)?",
        flags=r"-[qvxsl]+|-p ?no:(cacheprovider|warnings|randomly)|--(verbose|quiet|exitfirst|ff|nf"
        r"|showlocals|no-header|no-summary|disable-(pytest-)?warnings|strict-\w+|cache-clear"
        r"|(failed|new)-first|full-trace|cov-branch|cov-append|no-cov|doctest-modules)",
        valued=r"-[nWr]|--(tb|color|durations(-min)?|maxfail|numprocesses|dist|timeout|junit-?xml"
        r"|cov(-report|-config|-fail-under)?|(show-)?capture|basetemp|log-[\w-]+|import-mode)",
        dry=r"-V|--(co|collect-?only|fixtures.*|markers|setup-(only|plan)|cache-show)",
    ),
    _Runner(
        "unittest",
        "test",
        rf"{_MODULE} unittest(?: discover)?",
        flags=r"-[vqbfc]+|--(verbose|quiet|buffer|failfast|catch|locals)",
        valued=r"-t|--(top-level-directory|durations)",
        folder=r"-s|--start-directory",
    ),
    _Runner(
        "CMake",
        "test",
        "ctest",
        flags=r"-VV?|-Q|--((extra-)?verbose|output-on-failure|progress|quiet|stop-on-failure"
        r"|schedule-random|no-label-summary)",
        valued=r"-[jCO]|--(parallel|build-config|timeout|output-junit|output-log|no-tests)",
        folder="--test-dir",
        dry=r"-N|--(show-only.*|print-labels|list-presets)",
    ),
    _Runner(
        "CMake",
        "build",
        "cmake(?= --build)",
        flags=r"-[vk]|--(verbose|clean-first|target|)|-t",
        valued=r"-j|--(parallel|config)",
        folder="--build",
        dry="-n",
    ),
    _Runner(
        "Make",
        "build",
        "g?make",
        flags=r"-[sBkwr]+|-O\w*|--(silent|quiet|always-make|keep-going|no-print-directory)",
        valued=r"-[jl]|--(jobs|output-sync)",
        folder="-C|--directory",
        dry=r"-[sBkwr]*[nqtvp][sBkwrnqtp]*|--(dry-run|just-print|recon|question|touch)",
    ),
    _Runner("Make", "build", "ninja", "-v|--verbose", "-[jkl]", "-C", dry="-n|-t"),
    _Runner(
        "Meson",
        "test",
        "meson test",
        flags=r"-[vq]|--(verbose|quiet|print-errorlogs|no-stdsplit)",
        valued=_MESON_VALUED,
        folder="-C",
    ),
    _Runner("Meson", "build", "meson compile", "-v|--verbose", _MESON_VALUED, "-C"),
    _Runner("Cargo", "test", "cargo test", _CARGO_FLAGS, _CARGO_VALUED, dry="--no-run"),
    _Runner("Cargo", "build", "cargo build", _CARGO_FLAGS, _CARGO_VALUED),
    _Runner(
        "Go",
        "test",
        "go test",
        flags=r"-(v|race|cover|failfast|json)",
        valued=r"-(count|timeout|p|parallel|shuffle|cover(profile|mode|pkg))",
    ),
    _Runner("Go", "build", "go build", r"-(v|race)", "-o"),
    _Runner("fpm", "test", "fpm test", "--verbose", _FPM_VALUED),
    _Runner("fpm", "build", "fpm build", "--verbose", _FPM_VALUED),
    _Runner("npm", "test", "npm (?:run )?test", "-s|--silent|--"),
    _Runner("npm", "build", "npm run build", "-s|--silent"),
    _Runner("npm", "lint", r"npm run (?:lint|typecheck)(?::\S+)?", "-s|--silent"),
    _Runner("npm", "other", r"npm run (?:test:\S+|(?:check|ci)(?::\S+)?)", "-s|--silent"),
    _Runner("Maven", "test", "mvnw? test", "-[qBoe]"),
    _Runner("Gradle", "test", "gradlew? test", "-q|--(info|offline|no-daemon)"),
    _Runner("Julia", "test", r"julia(?: --\S+)* -e (?:using|import) Pkg; ?Pkg\.test\(\)"),
)
_ALWAYS_DRY = r"-h|--(help|version|list)|-list"
_LAUNCHERS = re.compile(
    r"(env|time|timeout|nice|nohup|stdbuf|taskset|numactl|xvfb-run|mpirun|mpiexec|srun"
    r"|(uv|poetry|pdm|hatch|pipenv|pixi|conda|mamba|micromamba) run)( |$)"
)
_LAUNCHER_OPTION = re.compile(r"-.*|\w+=.*|[\d.]+[smh]?|run", re.DOTALL)
_MOVES_ELSEWHERE = re.compile(r"-C.*|--(chdir|directory|cwd|project)(=.*)?")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_MAX_COMMAND_WORDS = 12
_COUNTS = ("-j", "-l", "--jobs", "--parallel")  # whose number may be left out


class RunnerCall(Record, frozen=True):
    """One call of a test runner or a build tool."""

    system: str
    kind: CheckKind
    folder: str = "."
    """Where it works, from where it starts."""
    goal: str = ""
    """The target of a build tool that runs tests."""
    builds_all: bool = False
    """Whether a build tool is asked for its default target too."""
    rest: tuple[str, ...] = ()
    """The words that may narrow it."""
    variables: dict[str, str] = {}
    """Those that its launchers set, or that it is given as arguments."""
    imports_from_folder: bool = False
    preset: str = ""
    """The name of its CMake preset."""


def program_starts(argv: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield where a program may start behind launchers such as `env`, and what those set."""
    variables: dict[str, str] = {}
    is_launched = False
    for at, word in enumerate(argv):
        yield at, variables
        is_value = at > 0 and argv[at - 1].startswith("-")
        if _MOVES_ELSEWHERE.fullmatch(word):
            return
        if _LAUNCHERS.match(" ".join([basename(word), *argv[at + 1 : at + 2]])):
            is_launched = True
        elif not (is_launched and (is_value or _LAUNCHER_OPTION.fullmatch(word))):
            return
        if assigned := _ASSIGNMENT.fullmatch(word):
            variables = variables | {assigned[1]: assigned[2]}


def find_runner(argv: Sequence[str]) -> RunnerCall | None:
    """Return the build or the tests that a command runs."""
    found = _match(argv)
    return _parse(found) if found and not is_dry_run(argv) else None


def is_dry_run(argv: Sequence[str]) -> bool:
    """Tell whether a command only lists or explains."""
    found = _match(argv)
    pattern = f"{_ALWAYS_DRY}|{found.runner.dry}" if found else _ALWAYS_DRY
    return any(
        word and re.fullmatch(pattern, word) for word in (found.arguments if found else argv)
    )


class _Match(Record, frozen=True):
    """A runner's `command` as it was typed, and what stands after it and before it."""

    runner: _Runner
    command: str
    arguments: Sequence[str]
    variables: dict[str, str]


def _match(argv: Sequence[str]) -> _Match | None:
    for at, variables in program_starts(argv):
        words = [basename(argv[at]), *argv[at + 1 : at + _MAX_COMMAND_WORDS]]
        for runner in _RUNNERS:
            if found := re.match(f"(?:{runner.command})(?= |$)", " ".join(words)):
                ends = accumulate(len(word) + 1 for word in words)
                length = 1 + sum(end <= found.end() for end in ends)
                return _Match(runner, found[0], argv[at + length :], variables)
    return None


def _parse(found: _Match) -> RunnerCall | None:
    runner = found.runner
    words = list(found.arguments)
    folder = "."
    preset = ""
    rest = []
    while words:
        word = words.pop(0)
        if word == "-p" and words and re.fullmatch(runner.flags, word + words[0]):
            del words[0]
        elif word and re.fullmatch(runner.flags, word):
            continue
        elif (value := _take_value(runner.folder, word, words)) is not None:
            folder = join(folder, value)
        elif runner.system == "CMake" and (value := _take_value("--preset", word, words)):
            preset = value
        elif runner.system == "CMake" and word.startswith("--target="):
            rest.append(word.partition("=")[2])
        elif _take_value(runner.valued, word, words) is None:
            rest.append(word)
    call = RunnerCall(
        runner.system,
        runner.kind,
        folder,
        rest=tuple(rest),
        variables=found.variables,
        imports_from_folder=" -m " in found.command,
        preset=preset,
    )
    has_goals = runner.kind == "build" and runner.system in ("Make", "CMake")
    return _with_goals(call) if has_goals else call


def _take_value(options: str, word: str, later: list[str]) -> str | None:
    """Return the value of a word that is one of the options, taking it from `later` if need be."""
    if not options:
        return None
    if re.fullmatch(options, word):
        is_next = later and (later[0].isdigit() if word in _COUNTS else later[0][:1] != "-")
        return later.pop(0) if is_next else ""
    name, sign, value = word.partition("=")
    if sign and re.fullmatch(options, name):
        return value
    return word[2:] if re.fullmatch(options, word[:2]) else None


def _with_goals(call: RunnerCall) -> RunnerCall | None:
    """Tell from its targets whether a build tool builds, tests, or does something unknown."""
    assigned = [found for word in call.rest if (found := _ASSIGNMENT.fullmatch(word))]
    words = [word for word in call.rest if not _ASSIGNMENT.fullmatch(word)]
    builds_all = not words or any(word in _BUILD_GOALS for word in words)
    goal = next((word for word in words if word in TEST_GOALS), "")
    if not (goal or builds_all):
        return None
    return RunnerCall(
        call.system,
        "test" if goal else "build",
        call.folder,
        goal,
        builds_all,
        tuple(word for word in words if word not in ("clean", *_BUILD_GOALS, *TEST_GOALS)),
        call.variables | {found[1]: found[2] for found in assigned},
        preset=call.preset,
    )
