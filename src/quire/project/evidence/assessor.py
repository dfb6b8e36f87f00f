"""Working out the facts of a check from a command that has run."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from quire.core.checks import BUILD, CheckFacts, Scope
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import format_list, one_line
from quire.project.checks import build_source, read_makefile
from quire.project.evidence.presets import with_preset
from quire.project.evidence.python_suite import missed_test_files
from quire.project.evidence.recipes import calls_in_recipe
from quire.project.evidence.runners import TEST_GOALS, RunnerCall, find_runner, is_dry_run
from quire.project.evidence.staleness import Build, SourceTimes, other_copy
from quire.project.evidence.suites import Declaration, ProjectSuite, kind_of_name, project_suites
from quire.project.evidence.tallies import (
    ended_early,
    has_failures,
    has_passes,
    lacks_tally,
    ran_nothing,
)
from quire.project.evidence.variables import narrowing_variables, selecting_variables
from quire.project.logs import plain_log

_NOT_STARTED = (126, 127)
_GENERATORS = ("CMake", "Meson")
_BUILDS_FIRST = ("Meson", "Cargo", "Go", "fpm", "Maven", "Gradle")
_PYTHON = ("pytest", "unittest")
_MAX_ERROR = 600


class EndedCommand(Record, frozen=True):
    """A command that has run. Its times are in nanoseconds, and its `output` has no secrets.

    `status` is None if it was stopped. `variables` are those that the agent set, and those that
    runners read. `program` is the file that was started, where that is known.
    """

    argv: Sequence[str]
    folder: Path
    status: int | None
    output: str
    started: int
    ended: int
    variables: Mapping[str, str] = {}
    program: str = ""


class Assessment(Record, frozen=True):
    """Whether a check passed, and its facts."""

    passed: bool
    facts: CheckFacts


class CheckAssessor:
    """Assesses the commands of one call. `builds` has a session's whole builds, by folder."""

    def __init__(
        self,
        root: Path,
        runner: Runner,
        declared: Mapping[str, Declaration],
        sources: Callable[[], Awaitable[Collection[str]]],
        builds: dict[Path, Build],
    ) -> None:
        self.declared = declared
        self._root = root
        self._runner = runner
        self._sources = sources
        self._builds = builds

    @cached_property
    def suites(self) -> list[ProjectSuite]:
        return project_suites(self._root, self.declared)

    async def assess(
        self, run: EndedCommand, name: str = "", added: Sequence[str] = ()
    ) -> Assessment | None:
        """Assess a command, or return None if it checked nothing.

        `name` is the project's for the command, to which the arguments `added` were given.
        """
        if found := await self.judge(run, name, added):
            return await with_findings(found, run.output)
        return None

    async def judge(self, run: EndedCommand, name: str, added: Sequence[str]) -> Assessment | None:
        """Do the part of `assess` that needs the files among which the command ran."""
        call = find_runner(run.argv)
        log = plain_log(run.output)
        if not (name or (call and run.status not in _NOT_STARTED)):
            return None
        if ran_nothing(log) or is_dry_run(run.argv):
            return None
        call = call or RunnerCall("", kind_of_name(name), rest=tuple(added))
        call = with_preset(call, run.folder)
        place = (run.folder / call.folder).resolve()
        if not call.system and name in self.declared and self.declared[name].builds:
            call = replace(call, builds_all=True)
        if call.system in ("Make", "CMake") and (source := build_source(place)):
            call = replace(call, system=source.system)
        is_script = call.kind == "test" and call.system in ("", "Make", "npm")
        passed = run.status == 0 and not (is_script and has_failures(log))
        facts = CheckFacts(call.kind)
        if not (name in self.declared or self._is_in_project(call, place)):
            facts = replace(facts, scope="none", caveat="it ran outside the project")
        elif call.kind == "build":
            facts = self._assess_build(facts, call, place, run)
        elif call.kind == "test":
            facts = await self._assess_tests(facts, call, place, run, "" if added else name)
            if passed and (why := await self._staleness(call, place, run)):
                facts = replace(facts, scope="none", caveat=why)
        return Assessment(passed, facts)

    def _is_in_project(self, call: RunnerCall, place: Path) -> bool:
        if call.system in _GENERATORS and (source := build_source(place)):
            place = source.folder
        paths = [place / word.partition("::")[0] for word in call.rest if call.system in _PYTHON]
        places = [path.resolve() for path in paths if os.path.lexists(path)] or [place]
        return any(each.is_relative_to(self._root) for each in places)

    def _assess_build(
        self, facts: CheckFacts, call: RunnerCall, place: Path, run: EndedCommand
    ) -> CheckFacts:
        is_whole = call.rest in ((), ("./...",)) and (
            place == self._root or self._is_top_of_build(place)
        )
        if is_whole and run.status == 0:
            self._builds[place] = Build(run.started, run.ended)
        elif run.status != 0:
            self._builds.pop(place, None)
        return replace(facts, suites=(BUILD,), scope="whole" if is_whole else "part")

    async def _assess_tests(
        self, facts: CheckFacts, call: RunnerCall, place: Path, run: EndedCommand, name: str
    ) -> CheckFacts:
        if call.builds_all and run.status == 0:
            self._builds[place] = Build(run.started, run.started)
        every = self.suites or [ProjectSuite(call.system, call.system, self._root)]
        systems = self._systems_run_by(call, place)
        log = plain_log(run.output)
        if call.system == "Make":  # whose recipe may pass over a runner, as when that is missing
            systems = {each for each in systems if not lacks_tally(log, each)}
        suites = [each for each in every if (name and each.name == name) or each.system in systems]
        given = {*run.variables, *call.variables}
        gaps = [await self._gap(suite, call, place, name, given) for suite in suites]
        caveat = next(iter(gaps), f"the project's suite is {format_list(_names(every), 3)}")
        if call.rest and not suites:
            caveat = _given(call)
        elif all(gaps) and call.system == "Make" and not call.rest:
            suites = []  # another folder's target, or another target, is no part of the suite
        elif not all(gaps):
            suites = [suite for suite, gap in zip(suites, gaps, strict=True) if not gap]
            caveat = await self._narrowing_environment(call, run)
        if not caveat and ended_early(log, is_pytest="pytest" in systems):
            caveat = "it stopped before its last test"
        if not (caveat or self.suites or name in self.declared or has_passes(log)):
            caveat = "it gave no tally, and the project declares no `test`"
        scope: Scope = "part" if caveat else "whole"
        builds = call.builds_all or call.system in _BUILDS_FIRST
        ran = _names(suites) + (BUILD,) * (builds and run.status == 0)
        return replace(facts, suites=ran, scope=scope, caveat=caveat, project_suites=_names(every))

    def _systems_run_by(self, call: RunnerCall, place: Path) -> set[str]:
        """Name the systems whose tests a call runs. A Makefile may stand in front of any."""
        inner = calls_in_recipe(place, call.goal) if call.system == "Make" else []
        return set().union(*map(_systems_of, (call, *inner)))

    async def _gap(
        self, suite: ProjectSuite, call: RunnerCall, place: Path, name: str, given: Collection[str]
    ) -> str:
        """Say what a call leaves out of a suite, if anything."""
        if name and suite.name == name:
            return ""
        if own := suite.declared:
            is_same = (call.rest, call.goal, call.variables) == (own.rest, own.goal, own.variables)
            if is_same and place == (suite.folder / own.folder).resolve():
                return ""
            if own.variables or any(word.startswith("-") for word in own.rest):
                return f"the project's suite is `{one_line(self.declared[suite.name].command, 80)}`"
        if call.system in _PYTHON:
            if any(word.startswith("-") or "::" in word for word in call.rest):
                return _given(call)
            sources = [self._root / each for each in await self._sources()]
            missed = missed_test_files(call, place, suite.folder, sources)
            names = [str(path.relative_to(self._root)) for path in missed]
            return f"it left out {format_list(names, 3)}" if names else ""
        if call.rest != (("./...",) if call.system == "Go" else ()):
            return _given(call) if call.rest else "it ran one package"
        if call.system in _GENERATORS:
            source = build_source(place)
            is_top = self._is_top_of_build(place) and source and source.folder == suite.folder
            return "" if is_top else "it ran a part of the build folder"
        if place != suite.folder:
            return "it ran in a subfolder"
        return await self._make_gap(suite, call, place, given) if call.system == "Make" else ""

    async def _make_gap(
        self, suite: ProjectSuite, call: RunnerCall, place: Path, given: Collection[str]
    ) -> str:
        if gap := _other_goal(call, place, suite):
            return gap
        if suite.system == "Make":
            return ""
        inner = calls_in_recipe(place, call.goal, given)
        own = [each for each in inner if suite.system in _systems_of(each)]
        for each in own:
            is_narrowed = selecting_variables(each.variables, each.system)
            if is_narrowed or await self._gap(suite, each, Path(each.folder), "", ()):
                return f"its recipe may run only some of the {suite.system} tests"
        return "" if own else "a variable may have changed what its recipe runs"

    def _is_top_of_build(self, place: Path) -> bool:
        return bool((source := build_source(place)) and source.build == place)

    async def _narrowing_environment(self, call: RunnerCall, run: EndedCommand) -> str:
        declared = [each.declared.variables for each in self.suites if each.declared]
        given = {**run.variables, **call.variables}
        variables = {n: v for n, v in given.items() if all(d.get(n) != v for d in declared)}
        names = await narrowing_variables(variables, call.system, self._root, self._runner)
        return f"{format_list(names, 3)} may have narrowed it" if names else ""

    async def _staleness(self, call: RunnerCall, place: Path, run: EndedCommand) -> str:
        """Say why the tests may not have run what the source now says."""
        if call.system in _BUILDS_FIRST and "--no-rebuild" not in call.rest:
            return ""
        if call.system in _PYTHON:
            paths = {**run.variables, **call.variables}.get("PYTHONPATH", "").split(os.pathsep)
            first = [run.folder] * call.imports_from_folder + [run.folder / p for p in paths if p]
            if why := await asyncio.to_thread(other_copy, self._root, first, run.program):
                return why
        times = await asyncio.to_thread(SourceTimes, self._root, await self._sources(), run.started)
        if call.system in _GENERATORS and (source := build_source(place)):
            return times.without_build(self._builds.get(source.build))
        latest = max(self._builds.values(), key=lambda build: build.started, default=None)
        return await asyncio.to_thread(times.newer_than_binaries, latest)


async def with_findings(judged: Assessment, output: str) -> Assessment:
    """Give a check's facts the tally of its output and, if it failed, the first error."""
    from quire.project.diagnosis import diagnose

    found = await asyncio.to_thread(diagnose, output)
    error = "" if judged.passed else (*found.errors, found.tail[-_MAX_ERROR:])[0][:_MAX_ERROR]
    return replace(judged, facts=replace(judged.facts, summary=found.tally, error=error))


def program_of(word: str, folder: Path, search_path: str | None = None) -> str:
    """Return the file that a command's first word starts, if there is one."""
    return str(folder / word) if "/" in word else shutil.which(word, path=search_path) or ""


def _other_goal(call: RunnerCall, place: Path, suite: ProjectSuite) -> str:
    """Say so if a Makefile's main test target does more than the one that was asked for."""
    goals = [suite.declared.goal] if suite.declared else TEST_GOALS
    recipe_of = read_makefile(place).commands_for
    goal, recipe = next(((g, found) for g in goals if (found := recipe_of(g))), ("", []))
    is_covered = set(recipe_of(call.goal)).issuperset(recipe)
    return "" if is_covered else f"the project's suite is `make {goal}`"


def _systems_of(call: RunnerCall) -> set[str]:
    return set(_PYTHON) if call.system in _PYTHON else {call.system} - {""}


def _given(call: RunnerCall) -> str:
    return f"it was given `{one_line(shlex.join(call.rest), 80)}`"


def _names(suites: Sequence[ProjectSuite]) -> tuple[str, ...]:
    return tuple(suite.name for suite in suites)


def combine(steps: Sequence[CheckFacts]) -> CheckFacts:
    """Return the facts of a check that had several steps, all of which passed."""
    tests = [each for each in steps if each.kind == "test"]
    main = tests or [each for each in steps if each.kind != "other"] or steps
    weakest = min(main, key=lambda each: ("none", "part", "whole").index(each.scope))
    ran = (each.suites for each in steps if each in main or each.scope == "whole")
    return replace(
        weakest,
        summary="; ".join(each.summary for each in main if each.summary),
        suites=tuple(dict.fromkeys(name for names in ran for name in names)),
    )
