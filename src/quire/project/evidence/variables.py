"""The environment variables that may have narrowed a run of tests."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from quire.core.process import Runner
from quire.project.evidence.runners import find_runner
from quire.workspace.git import git_fields

READ_BY_RUNNERS = re.compile(
    r"PYTEST_ADDOPTS|(GNU)?MAKEFLAGS|GOFLAGS|GTEST_(FILTER|TOTAL_SHARDS)|PYTHON(OPTIMIZE|PATH)"
)
"""The variables that count even if they are the user's own. `watch.bash` gives their values."""

_OPTIONS_OF = {
    "PYTEST_ADDOPTS": ["pytest"],
    "MAKEFLAGS": ["make", "test"],
    "GNUMAKEFLAGS": ["make", "test"],
    "GOFLAGS": ["go", "test"],
}
_HARMLESS = re.compile(
    r"(OMP|OMPI|PMIX|MPICH|I_MPI|UCX|MKL|GFORTRAN|CMAKE|CONDA|MAMBA|LMOD|SPACK|LC|XDG|GIT|QUIRE)_\w+"
    r"|\w+_(NUM_THREADS|VISIBLE_DEVICES|(?i:proxy)|(?<=SAN_)OPTIONS)"
    r"|(?!\w*(?<!LA)TEST)(\w*PATH|\w+FLAGS)|\w*(LIBS|PAGER|COLOR)"
    r"|CTEST_(OUTPUT_ON_FAILURE|PARALLEL_LEVEL|PROGRESS_OUTPUT)|PYTHON(?!OPTIMIZE)\w*|MPLBACKEND"
    r"|(MPI)?(CC|CXX|FC|F77|F90)|AR|LD|V|VERBOSE|CI|LANG|TZ|TERM|COLUMNS|RUST_BACKTRACE|_.*|PS1"
    r"|(OLD)?PWD|SHLVL|EDITOR|VISUAL|AI_AGENT|SSH_\w+|VIRTUAL_ENV\w*|LOADEDMODULES|MODULES?\w*"
)
_SELECTS_TESTS = re.compile(r"(?i)\w*(?<!LA)(TEST|SKIP|FILTER|OPTIMIZE)\w*|ARGS")
_MAX_SEARCHED = 20


def inherited_variables() -> dict[str, str]:
    """Return those of the user's own variables that runners read."""
    return {name: value for name, value in os.environ.items() if READ_BY_RUNNERS.fullmatch(name)}


async def narrowing_variables(
    variables: Mapping[str, str], system: str, root: Path, runner: Runner
) -> list[str]:
    """Name the variables that a runner selects tests by, or that the project's own files read.

    One that holds an absolute path, as those of a loaded module do, says where something is.
    """
    found = selecting_variables(variables, system)
    found += (n for n, v in variables.items() if n not in found and _defines_macro(n, v))
    known = (READ_BY_RUNNERS, _HARMLESS, _SELECTS_TESTS)
    unknown = [
        name
        for name, value in variables.items()
        if not (value.startswith("/") or any(each.fullmatch(name) for each in known))
    ]
    search = "grep", "--no-index", "--exclude-standard", "-lzwIF", "-e"
    for name in unknown[:_MAX_SEARCHED]:
        found += [name] * bool(await git_fields(runner, root, *search, name))
    return found


def selecting_variables(variables: Mapping[str, str], system: str) -> list[str]:
    """Name the variables that a runner selects tests by."""
    return [
        name
        for name, value in variables.items()
        if (
            _has_narrowing_options(name, value, system)
            if name in _OPTIONS_OF
            else value and _SELECTS_TESTS.fullmatch(name) and not _HARMLESS.fullmatch(name)
        )
    ]


def _defines_macro(name: str, value: str) -> bool:
    return name.endswith("FLAGS") and name not in _OPTIONS_OF and bool(re.search("(^| )-D", value))


def _has_narrowing_options(name: str, value: str, system: str) -> bool:
    runner = _OPTIONS_OF[name]
    plain = find_runner(runner)
    assert plain
    if system not in (plain.system, "Make", ""):  # a script or a Makefile may call any runner
        return False
    words = [word for word in value.split() if not word.startswith(("--jobserver", "-mod="))]
    call = find_runner([*runner, *words])
    return not call or bool(call.rest or call.variables)
