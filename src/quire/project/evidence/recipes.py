"""The runs of other test runners that a Makefile's target makes."""

import re
from pathlib import Path

from msgspec.structs import replace

from quire.project.checks import build_source, read_makefile
from quire.project.evidence.runners import RunnerCall, find_runner
from quire.safety.invocations import parse_command_line

_UNKNOWN_PYTHON = re.compile(r"\$[({](?:shell [^)}]*+|\w++)[)}] -m (?=pytest|unittest|coverage)")
_PROCESSORS = re.compile(r"\$\((?:shell )?(?:nproc|getconf _NPROCESSORS_ONLN|sysctl -n hw\.\w+)\)")
_SELECTS = re.compile(r"-[km].*|--(deselect|ignore|lf|last-failed).*|.+\.py(::.+)?|.*[$`].*")


def calls_in_recipe(folder: Path, goal: str) -> list[RunnerCall]:
    """Return the runs of tests in a target's commands, with their folders taken from `folder`.

    A variable whose value is not certain stays among a call's words, and so may narrow it. The
    runs of pytest are joined into one, since a recipe may give each of them some of the files.
    """
    makefile = read_makefile(folder)
    lines = (_with_usual_values(makefile.expand(each)) for each in makefile.commands_for(goal))
    calls = []
    for part in (part for line in lines for part in parse_command_line(line).invocations):
        call = find_runner(part.texts)
        if not (call and call.kind == "test" and part.folder) or part.wraps:
            continue
        place = (folder / part.folder / call.folder).resolve()
        source = build_source(place) if call.system in ("Make", "CMake") else None
        variables = makefile.exported | dict(part.part.assigns) | call.variables
        system = source.system if source else call.system
        calls.append(replace(call, system=system, folder=str(place), variables=variables))
    of_pytest = [_only_selection(each) for each in calls if each.system == "pytest"]
    return [*(each for each in calls if each.system != "pytest"), *_joined(of_pytest)]


def _with_usual_values(line: str) -> str:
    """Fill in what only a run could tell, but which selects no test."""
    return _PROCESSORS.sub("2", _UNKNOWN_PYTHON.sub("python -m ", line))


def _only_selection(call: RunnerCall) -> RunnerCall:
    """Drop the options that a project gives pytest for other ends than choosing tests."""
    kept = (w for w in call.rest if _SELECTS.fullmatch(w) or Path(call.folder, w).is_dir())
    return replace(call, rest=tuple(kept))


def _joined(calls: list[RunnerCall]) -> list[RunnerCall]:
    if not calls or not all(e.rest and replace(e, rest=calls[0].rest) == calls[0] for e in calls):
        return calls
    return [replace(calls[0], rest=tuple(word for each in calls for word in each.rest))]
