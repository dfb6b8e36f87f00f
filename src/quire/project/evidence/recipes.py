"""The runs of other test runners that a Makefile's target makes."""

import re
from collections.abc import Collection, Iterator
from glob import glob
from pathlib import Path

from msgspec.structs import replace

from quire.project.checks import build_source, read_makefile, read_start
from quire.project.evidence.presets import with_preset
from quire.project.evidence.runners import RunnerCall, find_runner
from quire.project.evidence.tallies import prints_tally
from quire.project.makefile import Makefile
from quire.safety.invocations import parse_command_line

_UNKNOWN_PYTHON = re.compile(r"\$[({](?:shell [^)}]*+|\w++)[)}] -m (?=pytest|unittest|coverage)")
_PROCESSORS = re.compile(r"\$\((?:shell )?(?:nproc|getconf _NPROCESSORS_ONLN|sysctl -n hw\.\w+)\)")
_NO_SELECTION = re.compile(
    r"-o ?addopts=|--rootdir[= ].*|-c ?(pyproject\.toml|setup\.cfg|(tox|pytest)\.ini)|-p ?[\w.:-]+"
    r"|--(pyargs|forked|strict|slow|remote-data|self-contained-html|benchmark-(dis|en)able)"
    r"|--(run|with-|doctest-(?!only)|mpl(?!-only)|nbval|hypothesis-|randomly-|no-cov)[\w-]*(=.*)?"
    r"|--(html|reruns(-delay)?|asyncio-mode|cov-context|junit-prefix)[= ].*"
)
_BRANCHES = re.compile(r"\b(if|case) |\|\|")
_MAX_INCLUDED = 100
_ADD_ARGUMENTS = frozenset({"xargs", "parallel"})


def calls_in_recipe(folder: Path, goal: str, given: Collection[str] = ()) -> list[RunnerCall]:
    """Return the runs of tests in a target's commands, with their folders taken from `folder`.

    A variable whose value is not certain, as one that make was `given`, stays among a call's
    words, and so may narrow it. Runs of pytest that all take place are joined into one, since a
    recipe may give each of them some of the files.
    """
    makefile = read_makefile(folder, given)
    scripts = [_with_usual_values(makefile.expand(each)) for each in makefile.scripts_for(goal)]
    exported = _exported(makefile, folder)
    calls = [call for each in scripts for call in _calls_in(each, folder, exported)]
    of_pytest = [_only_selection(each) for each in calls if each.system == "pytest"]
    if makefile.has_conditional_rule(goal) or any(map(_BRANCHES.search, scripts)):
        calls = [each for each in calls if prints_tally(each.system)]  # which shows that it ran
    else:
        of_pytest = _joined(of_pytest)
    return [*(each for each in calls if each.system != "pytest"), *of_pytest]


def _exported(makefile: Makefile, folder: Path) -> dict[str, str]:
    """Return what a Makefile exports, with the files that it includes, but for dependency files."""
    files = {"": makefile}
    waiting = makefile.included
    while waiting and len(files) < _MAX_INCLUDED:
        for name in glob(waiting.pop(), root_dir=folder):  # noqa: PTH207
            if name not in files and not name.endswith(".d"):
                files[name] = Makefile(read_start(folder / name))
                waiting += files[name].included
    return Makefile("\n".join(each.text for each in files.values())).exported | makefile.exported


def _calls_in(script: str, folder: Path, exported: dict[str, str]) -> Iterator[RunnerCall]:
    """Yield a script's runs of tests, each with every variable that was set before it."""
    variables = dict(exported)
    for part in parse_command_line(script).invocations:
        variables |= dict(part.part.assigns)
        if part.name in ("export", "env"):
            variables |= dict(word.split("=", 1) for word in part.texts if "=" in word)
        call = find_runner(part.texts)
        if not (call and call.kind == "test" and part.folder) or part.wraps:
            continue
        call = with_preset(call, (folder / part.folder).resolve())
        place = (folder / part.folder / call.folder).resolve()
        source = build_source(place) if call.system in ("Make", "CMake") else None
        yield replace(
            call,
            system=source.system if source else call.system,
            folder=str(place),
            rest=(*call.rest, *(f"$({each})" for each in part.wrappers if each in _ADD_ARGUMENTS)),
            variables=variables | call.variables,
        )


def _with_usual_values(line: str) -> str:
    """Fill in what only a run could tell, but which selects no test."""
    return _PROCESSORS.sub("2", _UNKNOWN_PYTHON.sub("python -m ", line))


def _only_selection(call: RunnerCall) -> RunnerCall:
    """Drop the options that are known to leave out no test, and expand globs."""
    words = list(call.rest)
    kept: list[str] = []
    while words:
        word = words.pop(0)
        if _NO_SELECTION.fullmatch(word):
            continue
        if words and "=" not in word and _NO_SELECTION.fullmatch(f"{word} {words[0]}"):
            del words[0]
        else:
            kept += sorted(glob(word, root_dir=call.folder)) or [word]  # noqa: PTH207
    return replace(call, rest=tuple(kept))


def _joined(calls: list[RunnerCall]) -> list[RunnerCall]:
    if not calls or not all(e.rest and replace(e, rest=calls[0].rest) == calls[0] for e in calls):
        return calls
    return [replace(calls[0], rest=tuple(word for each in calls for word in each.rest))]
