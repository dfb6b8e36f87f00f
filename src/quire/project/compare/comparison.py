"""A comparison from start to end: two copies, built and then run in turns."""

import os
import random
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

from quire.core.errors import QuireError, describe_error
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import format_count, format_list
from quire.project.checks import read_start
from quire.project.compare.copies import TreeCopy, records_reads, work_folder
from quire.project.compare.history import GitListing
from quire.project.compare.layout import CopyLayout, is_source
from quire.project.compare.old_outputs import OldOutputSearch
from quire.project.compare.outputs import OutputFinding, compare_runs
from quire.project.compare.plan import ComparisonPlan
from quire.project.compare.report import ComparisonReport, SideResult
from quire.project.compare.shell import CopyShell
from quire.project.compare.sides import ComparedSide, ComparisonError, in_thread
from quire.project.compare.speedup import (
    MIN_PAIRS,
    Pair,
    base_goes_first,
    estimate_speedup,
    is_enough,
)
from quire.project.validation.contract import find_contract
from quire.workspace.sandbox.confinement import Sandbox
from quire.workspace.sandbox.isolation import Isolation
from quire.workspace.sandbox.rules import is_under

USUAL_BUDGET = 30
LONGEST_BUDGET = 600
"""The seconds to which the usual budget stretches, so that a long run gets `MIN_PAIRS`."""

_PAIRS_IF_DIFFERENT = 4
_SHORT_SECONDS = 0.05

_SCRIPT = re.compile(r"[^.]+|.*\.(sh|bash|mk|py)")
_ISOLATED_PYTHON = re.compile(
    r"""(?x) (?<![^\s'"=]) (?<!-I[ ]) (?!-) [^\s'"=]*? (?<!include/)  # unlike -lpython3 -I src
    ( (?i:python) [\d.t)}"']*+
      (?: (?:[ \t]|\\\n)++ -(?: [bBdOqRsSuPv]++ | [XW] [ ]*+ \S++ ) )*?
      (?:[ \t]|\\\n)++ -[bBdOqRsSuPv]*+ [IE] )
    [bBdOqRsSuPvIE]*+ (?: [WXcm] | (?![\w./$]) )  # unlike $(FLAGS_PYTHON) -Isrc
    """
)


class ComparisonHost(Record, frozen=True):
    """What a comparison needs from the command or the session that runs it.

    `confine` gives a runner that can write neither in the project nor in the paths given to it.
    `timeout` is for each command, and `variables` are those that it gets beyond Quire's own.
    """

    sandbox: Sandbox
    confine: Callable[[Sequence[Path], Isolation], Awaitable[Runner]]
    hidden: Callable[[Path], bool]
    show: Callable[[str], object]
    timeout: float | None = None
    variables: Mapping[str, str] = {}


async def compare_trees(plan: ComparisonPlan, host: ComparisonHost) -> ComparisonReport:
    """Carry out a plan. A base that cannot be read raises; a failed build or run is reported."""
    try:
        with work_folder(plan.root) as work:
            return await _Comparison(plan, host, work).run()
    except OSError as error:
        raise QuireError(
            f"The copies could not be made or kept: {describe_error(error)}. "
            "Set TMPDIR to a folder with room for two copies and their outputs."
        ) from None


class _Comparison:
    """The state of one comparison."""

    def __init__(self, plan: ComparisonPlan, host: ComparisonHost, work: Path) -> None:
        self._plan = plan
        self._host = host
        self._work = work
        self._held = work / "held"
        self._pairs: list[Pair] = []
        self._findings: list[OutputFinding] = []
        self._notes: list[str] = []
        self._search_caveats: list[str] = []
        self._shows_all = False
        """Whether the commands can read all that the user's temporary folders hold."""

    async def run(self) -> ComparisonReport:
        plan = self._plan
        self._held.mkdir()
        listing = GitListing(plan.root, self._held / "export", self._host.sandbox.runner)
        await listing.load(plan.request.base)
        layout = CopyLayout(plan, listing, self._host.hidden, is_read_only=await self._protects())
        await in_thread(layout.fill)
        base, new = await self._make_sides(layout)
        builds = tuple(step.command for step in plan.builds)
        empty = ComparisonReport(
            False, None, plan.request.base, listing.commit, plan.run.command, builds
        )
        try:
            for side in (base, new):
                self._host.show(f"Building {side.name}")
                await side.build()
            await self._run_in_turns(base, new, layout)
        except ComparisonError as error:
            self._note_absent_files(layout)
            return replace(empty, error=str(error), notes=tuple(self._notes))
        self._note_few_runs(base, new)
        return replace(self._report(empty, base, new), caveats=(*self._caveats(base, new, layout),))

    async def _protects(self) -> bool:
        """Tell whether the sandbox can make the project read-only."""
        sandbox = self._host.sandbox
        await sandbox.choose_backend()
        backend = sandbox.backend
        if backend and not (backend.name == "landlock" and is_under(sandbox.root, sandbox.scratch)):
            return True
        self._notes.append(
            "No sandbox keeps the runs out of your tree, so even large inputs were copied."
        )
        return False

    async def _make_sides(self, layout: CopyLayout) -> tuple[ComparedSide, ComparedSide]:
        plan, host, held = self._plan, self._host, self._held
        needed = [self._work, *host.sandbox.caches]
        outside = (*layout.outside, *host.sandbox.granted)
        guarded = [path for path in outside if not any(is_under(n, [path]) for n in needed)]
        guarded.append(held)
        isolation = Isolation(self._work, self._needs(layout))
        runner = await host.confine(guarded, isolation)
        root = self._work / "run" / plan.root.name
        shell = CopyShell(plan, root, held, runner, host.timeout)

        async def show_all() -> bool:
            if self._shows_all or not self._is_isolated:
                return False
            self._shows_all = True
            shell.runner = await host.confine(guarded, replace(isolation, shows_all=True))
            return True

        base, new = (
            ComparedSide(
                name,
                plan,
                TreeCopy(placements, root, held / folder),
                shell,
                held / f"{folder}-outputs",
                host.hidden,
            )
            for name, folder, placements in (
                ("the base", "base", layout.base),
                ("the working tree", "new", layout.new),
            )
        )
        base.widen_view = show_all
        return base, new

    @property
    def _is_isolated(self) -> bool:
        backend = self._host.sandbox.backend
        return bool(backend and backend.name == "bubblewrap")

    def _needs(self, layout: CopyLayout) -> str:
        """Return a text with every path that the commands are known to need."""
        plan = self._plan
        commands = (step.command for step in (*plan.builds, plan.run))
        variables = {**os.environ, **self._host.variables}.values()
        paths = plan.root, *layout.outside, sys.executable, sys.base_prefix
        return "\n".join([*commands, plan.modules or "", *variables, *map(str, paths)])

    async def _run_in_turns(
        self, base: ComparedSide, new: ComparedSide, layout: CopyLayout
    ) -> None:
        """Run a pair to warm up, and then pairs until there are enough or the time is spent."""
        warm_up, spent = await self._warm_up(base, new, layout)
        started = time.monotonic() - spent
        await self._require_changes_used(base, new, layout, spent)
        order = base_goes_first(random.Random())
        pairs = self._pairs
        while not is_enough(pairs) and self._has_time(time.monotonic() - started):
            self._host.show(f"Running pair {len(pairs) + 1}{self._progress}")
            turns = (base, new) if next(order) else (new, base)
            seconds = {side: await side.run() for side in turns}
            pairs.append((seconds[base], seconds[new]))
            if len(pairs) == 1 or not self._matches(base, new):
                await self._compare(base, new)  # more runs may show more timings
            if len(pairs) >= _PAIRS_IF_DIFFERENT and not self._matches(base, new):
                break
        if not pairs:
            await self._compare(base, new)
            if not self._matches(base, new):  # it may be a timing, or the base's own noise
                await base.run()
                await self._compare(base, new)
        if len(pairs) < 2:
            pairs.append(warm_up)
            self._notes.append("There was no time to warm up. Give a larger --budget.")

    async def _warm_up(
        self, base: ComparedSide, new: ComparedSide, layout: CopyLayout
    ) -> tuple[Pair, float]:
        """Run a first pair that reuses no old output. Return its times, and all that it took."""
        search = OldOutputSearch(
            layout.shared,
            has_outputs=bool(self._plan.outputs),
            sees_reads=records_reads(self._held),
        )
        dropped: set[str] = set()
        while True:
            self._host.show("Warming up")
            started = time.monotonic()
            pair = await base.run(), await new.run()
            spent = time.monotonic() - started
            found = await search.find_more(base, new, self._trial_seconds(spent))
            # They may be settings that a run replaces by its defaults, under which the sides agree.
            if not found or await self._differ(base, new):
                break
            dropped |= found
            for side in (base, new):
                side.start_again_without(found)
        self._search_caveats = [] if found else search.conclude()
        if names := format_list(sorted(dropped), 8):
            self._search_caveats += [
                f"Both sides ran without what the command makes itself: {names}."
            ]
        return pair, spent

    async def _differ(self, base: ComparedSide, new: ComparedSide) -> bool:
        """Tell whether the first runs differ in more than a second run shows to be timings."""
        if all(each.matches for each in await self._first_findings(base, new)):
            return False
        await base.run()
        return not all(each.matches for each in await self._first_findings(base, new))

    def _trial_seconds(self, first_pair: float) -> float:
        """Return the time limit of a run that lacks some files."""
        return max(self._plan.request.budget or 0, LONGEST_BUDGET, 2 * first_pair)

    def _has_time(self, spent: float) -> bool:
        budget = self._plan.request.budget
        if budget is None:
            budget = LONGEST_BUDGET if len(self._pairs) < MIN_PAIRS else USUAL_BUDGET
        return spent + spent / (len(self._pairs) + 1) <= budget

    @property
    def _progress(self) -> str:
        found = estimate_speedup(self._pairs) if self._pairs[2:] else None
        return f": speed-up {found.low:.2f} to {found.high:.2f} so far" if found else ""

    async def _first_findings(self, base: ComparedSide, new: ComparedSide) -> list[OutputFinding]:
        old, fresh, repeats = base.first, new.first, (base.latest, new.latest)
        assert old
        assert fresh
        return await in_thread(lambda: compare_runs(self._plan, old, fresh, repeats))

    async def _compare(self, base: ComparedSide, new: ComparedSide) -> None:
        self._findings = await self._first_findings(base, new)
        if not any(each.is_compared for each in self._findings):
            raise ComparisonError(
                "Nothing was compared: the runs wrote and printed no result, timings aside.\n"
                "Have the command print its answer, or write it to a file in the project."
            )

    def _matches(self, base: ComparedSide, new: ComparedSide) -> bool:
        return all(each.matches for each in self._findings) and not (base.unsteady or new.unsteady)

    async def _require_changes_used(
        self, base: ComparedSide, new: ComparedSide, layout: CopyLayout, first_pair: float
    ) -> None:
        """Fail if the code differs, and yet the runs used none of it, nor anything built."""
        sources = sorted(filter(is_source, layout.changed))
        if not sources:
            return
        sees_reads, seconds = records_reads(self._held), self._trial_seconds(first_pair)
        read = base.read | new.read if sees_reads else set()
        await in_thread(lambda: self._require_redirected_imports(sources, read))
        for side in (base, new):
            own = {*layout.changed, *side.built}
            if side.read & own if sees_reads else await side.needs(own, seconds):
                return
        raise ComparisonError(
            f"Both sides ran the same code: the command used none of the changed files "
            f"({format_list(sources, 5)}), nor anything built in its copy.\n"
            "Run the project's own program by a relative path, and not an installed one. "
            "Build it inside the project, with --build."
        )

    def _require_redirected_imports(self, sources: Sequence[str], read: set[str]) -> None:
        """Fail if Python may have imported changed files from the user's tree, on both sides."""
        unread = [name for name in sources if name.endswith(".py") and name not in read]
        if not unread:
            return
        scripts = (
            self._plan.root / name for name in sorted(read) if _SCRIPT.fullmatch(Path(name).name)
        )
        texts = chain([self._plan.run.command], map(read_start, scripts))
        if found := next(filter(None, map(_ISOLATED_PYTHON.search, texts)), None):
            raise ComparisonError(
                f"Both sides may have run the same code: `{found[1]}` imports an editable install "
                f"from your tree, and neither side read its own {format_list(unread, 5)}.\n"
                "Run Python without -I and -E, or commit changes that the command does not use."
            )

    def _note_absent_files(self, layout: CopyLayout) -> None:
        if layout.left_out:
            names = format_list(layout.left_out, 8)
            self._notes.append(f"The copies lack these old outputs and builds: {names}.")
        if added := sorted(layout.changed - layout.base.keys()):
            self._notes.append(f"Only the working tree has {format_list(added, 8)}.")

    def _caveats(self, base: ComparedSide, new: ComparedSide, layout: CopyLayout) -> Iterator[str]:
        if not layout.changed:
            yield "Both sides have the same files. For an earlier commit, give --base."
        if used := sorted(layout.shared & base.read):
            yield f"The base used these files of the working tree: {format_list(used, 8)}."
        yield from self._search_caveats
        contract = find_contract(self._plan.root)
        if contract and str(contract.relative_to(self._plan.root)) in layout.changed:
            yield "The tolerances are from a validation contract that has changed."
        if self._shows_all:
            yield (
                "The base failed with empty temporary folders, so both sides could read the files "
                "in yours, and any result cached there. Name its inputs in the command."
            )
        if not self._is_isolated:
            yield "Without bubblewrap, the runs share the temporary folders and any result in them."

    def _note_few_runs(self, base: ComparedSide, new: ComparedSide) -> None:
        notes = self._notes
        if not (base.latest and new.latest):
            notes.append("A side that ran only once may differ from itself unnoticed.")
        if max(run.seconds for run in (base.runs[-1], new.runs[-1])) < _SHORT_SECONDS:
            notes.append("Runs this short are mostly start-up. Give them a larger problem.")
        if len(self._pairs) > 1 and self._matches(base, new) and not is_enough(self._pairs):
            pairs = format_count(len(self._pairs), "pair")
            notes.append(f"The time ran out after {pairs}. A larger --budget narrows the interval.")

    def _report(
        self, empty: ComparisonReport, base: ComparedSide, new: ComparedSide
    ) -> ComparisonReport:
        old, fresh = (
            SideResult(
                geometric_mean(times),
                max(run.peak_bytes or 0 for run in side.runs) or None,
                tuple(side.unsteady),
            )
            for side, times in zip((base, new), zip(*self._pairs, strict=True), strict=True)
        )
        return replace(
            empty,
            outputs_match=self._matches(base, new),
            speedup=estimate_speedup(self._pairs),
            pairs=len(self._pairs),
            base=old,
            working_tree=fresh,
            outputs=tuple(self._findings),
            notes=tuple(self._notes),
        )
