"""Tracking whether a check has passed since the turn's last change. Prose is no evidence."""

import math
import time
from bisect import bisect_left
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.tool_environment import ToolEnvironment
from quire.core.checks import is_build_or_lint, quoted_name, standing_results
from quire.core.events import TurnStatus, Verification
from quire.core.records import Record, now, timestamp
from quire.core.text import format_count, format_list
from quire.core.tool import CheckEvidence
from quire.core.work import TreeInterval
from quire.ledger.entries import Checked, Protected, TurnClosed, WorkerCheck
from quire.project.prose import is_prose
from quire.project.validation.contract import VALIDATION_CHECK
from quire.settings.paths import PROJECT_FOLDER
from quire.workspace.git import tree_entries

if TYPE_CHECKING:
    from quire.project.evidence.assessor import CheckAssessor
    from quire.project.evidence.staleness import Build
    from quire.project.evidence.suites import Declaration
    from quire.workspace.undo.changes import ChangeEvent
    from quire.workspace.undo.spans import Span

_REPORTS = f"{PROJECT_FOLDER}/artifacts/"


class VerificationState(Record, frozen=True):
    """What a turn has changed, and how that has been checked.

    `results` are those of the checks since the last change, a worker's too, oldest first.
    `required` is a check that must be among them. `borrowed` files are somebody else's work.
    """

    changed: tuple[str, ...] = ()
    results: tuple[Checked | WorkerCheck, ...] = ()
    required: str | None = None
    borrowed: tuple[str, ...] = ()
    broken: Checked | WorkerCheck | None = None
    """A whole suite that failed after one of the turn's changes, and has not passed since."""

    @property
    def standing(self) -> list[Checked | WorkerCheck]:
        return standing_results(self.results)

    @property
    def checks(self) -> dict[str, bool]:
        return {each.check: each.passed for each in self.standing}

    @property
    def verification(self) -> Verification:
        if not self.changed:
            return "no_mutation"
        passed = self.standing and not (self.failed or self.lacks_required or self.broken)
        return "validation_evidence" if passed else "unvalidated_mutation"

    @property
    def changed_code(self) -> list[str]:
        """The changed files that are not prose."""
        return [path for path in self.changed if not is_prose(path)]

    @property
    def needs_check(self) -> bool:
        """Whether it is unverified, and has changed more than prose or seen a check fail."""
        is_unverified = self.verification == "unvalidated_mutation"
        return is_unverified and bool(self.changed_code or self.checks or self.required)

    @property
    def has_tested(self) -> bool:
        """Whether more than a build or a linter has run, and it leaves no doubt of the suite."""
        return not all(map(is_build_or_lint, self.standing)) and bool(
            self.failed or not self.broken
        )

    @property
    def failed(self) -> list[str]:
        return [quoted_name(each) for each in self.standing if not each.passed]

    @property
    def lacks_required(self) -> bool:
        return self.required is not None and self.required not in self.checks

    @property
    def unverified_reason(self) -> str:
        """A clause that says why the changes are not verified."""
        since = "no check has passed since"
        if self.failed:
            since = f"{format_list(self.failed, 3)} failed"
        elif self.broken:
            since = f"{quoted_name(self.broken)} failed and has not passed since"
        elif self.standing:
            since = f"`{self.required}` has not run since"
        elif self.results:
            last = self.results[-1]
            since = f"{quoted_name(last)} does not count, as {last.facts.caveat}"
        return (
            f"{format_count(len(self.changed), 'file')} changed "
            f"({format_list(self.changed, 5)}), and {since}"
        )

    def closing_entry(self, status: TurnStatus, reason: str | None, tree: str | None) -> TurnClosed:
        """Return the entry that ends the turn."""
        by_workers = tuple(each for each in self.standing if isinstance(each, WorkerCheck))
        return TurnClosed(
            status, reason, self.verification, self.changed, self.borrowed, tree, by_workers
        )


class _CheckStart(NamedTuple):
    """When a check began, and the tree of the source files then."""

    at: str
    tree: str


class _ReportedChanges(NamedTuple):
    """The changed files that a turn reports. The `borrowed` ones are somebody else's work."""

    paths: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()
    first_span: int = 0
    """The first call that touched one of them."""
    followed: Collection[int] = ()
    """The spans of the checks after which, and before the next, another call touched any file."""


class VerificationTracker:
    """Keeps the results of this turn's checks, each with the span in which it ran."""

    def __init__(self, tool_env: ToolEnvironment, journal: Journal) -> None:
        self._tool_env = tool_env
        self._journal = journal
        self._starts = WeakKeyDictionary["Span", _CheckStart]()
        self._builds: dict[Path, Build] = {}
        self.on_late_checks: Callable[[Sequence[Checked]], Awaitable[None]] | None = None
        """Takes a job's checks between turns, when no open receipt would hold them."""
        self.begin_turn()

    def begin_turn(self) -> None:
        self.named_command: Callable[[], str | None] = lambda: None
        """Gives the command that the task calls its check."""
        self._checks: list[tuple[Checked, int]] = []
        self._only_checking: set[int] = set()
        """The spans whose writes are taken for their checks' own output."""
        self._began: dict[int, float] = {}
        """When each span began to check."""

    def assessor(self, declared: "Mapping[str, Declaration] | None" = None) -> "CheckAssessor":
        """Return an assessor for one call. `declared` adds to the project's own commands."""
        from quire.project.check_commands import declarations
        from quire.project.evidence.assessor import CheckAssessor

        env = self._tool_env
        every = {**declarations(env.safety_rules.files), **(declared or {})}
        return CheckAssessor(env.root, env.runner, every, self._source_files, self._builds)

    async def begin_check(self, *, only_checks: bool = True) -> None:
        """Note the tree on which the running call is about to run a check.

        What a call writes is taken for its checks' own output, if it runs `only_checks`.
        """
        span = self._tool_env.span
        self._began.setdefault(span.number, time.time())
        if only_checks:
            self._only_checking.add(span.number)
        if tree := await self._tool_env.tree():
            self._starts[span] = _CheckStart(now(), tree)

    async def add_checks(self, evidence: Sequence[CheckEvidence], span: "Span | None") -> None:
        """Take in the checks of a call that has just ended."""
        self._checks += await self._record(evidence, span)

    @asynccontextmanager
    async def job(self) -> AsyncIterator[Callable[[Sequence[CheckEvidence]], None]]:
        """Keep the running call's span open for a job. A check is of the files at its start."""
        found: list[CheckEvidence] = []
        checks = self._checks
        async with self._tool_env.recorder.hold(span := self._tool_env.span):
            yield found.extend
            if found:
                recorded = await self._record(found, span)
                checks += recorded
                if self.on_late_checks:
                    await self.on_late_checks([check for check, _ in recorded])

    async def state(self) -> VerificationState:
        checks = list(self._checks)
        check_spans = sorted({span for _, span in checks})
        reported = await self._reported(check_spans)
        if not ((changed := reported.paths) or checks):
            return VerificationState()
        fresh: list[Checked | WorkerCheck] = [*(await self._worker_checks() if changed else ())]
        for span in reversed(check_spans):
            if span in reported.followed and await self._changed_after(span):
                break
            fresh += (check for check, ran_in in checks if ran_in == span)
        fresh.sort(key=lambda each: each.at)
        after_change = (check for check, span in checks if span >= reported.first_span)
        since = standing_results([*after_change, *fresh])
        suites = (c for c in since if (c.facts.kind, c.facts.scope) == ("test", "whole"))
        return VerificationState(
            changed=changed,
            results=tuple(fresh),
            required=VALIDATION_CHECK if self._tool_env.contract.is_required else None,
            borrowed=reported.borrowed,
            broken=next((each for each in suites if changed and not each.passed), None),
        )

    async def changed_sources(self) -> list[str]:
        """Name the source files that the turn has changed, apart from what its checks wrote."""
        return await self._changed_after(-1)

    async def _events(self) -> "Iterator[ChangeEvent]":
        events = await self._tool_env.recorder.events() if self._tool_env.has_recorded else ()
        return (event for event in events if not event.path.startswith(_REPORTS))

    async def _changed_after(self, span: int) -> list[str]:
        """Name the sources that changed after a check. What a check writes outdates no check."""
        if not self._tool_env.has_recorded:  # so a turn that only reads loads none of undo
            return []
        from quire.workspace.undo.changes import net_changes
        from quire.workspace.undo.sources import source_changes

        others = (e for e in await self._events() if e.span not in self._only_checking)
        later = net_changes(_events_after(others, span, self._time_of(span)))
        return list(await source_changes(self._tool_env.store, later)) if later else []

    async def _reported(self, check_spans: Sequence[int]) -> _ReportedChanges:
        """Name the changed sources, and the other data that the turn deleted or overwrote."""
        if not self._tool_env.has_recorded:
            return _ReportedChanges()
        from quire.workspace.undo.changes import ChangeFold

        fold = ChangeFold()
        first_spans: dict[str, int] = {}
        own, outside_checks, followed = set[str](), set[str](), set[int]()
        for event in await self._events():
            fold.add(event)
            path, span = event.path, event.span
            first_spans[path] = min(span, first_spans.get(path, span))
            if span not in self._only_checking:
                outside_checks.add(path)
                by_time = bisect_left(check_spans, event.time, key=self._time_of)
                counts = bisect_left(check_spans, span), by_time
                followed.update(check_spans[count - 1] for count in counts if count)
            if event.author != "other" and not event.is_unchanged:
                own.add(path)
        paths: list[str] = []
        if changes := fold.changes():
            from quire.workspace.undo.sources import data_changes, source_changes

            data = data_changes(self._tool_env.store, changes, changes.keys() - outside_checks)
            paths = sorted({*await source_changes(self._tool_env.store, changes), *data})
        return _ReportedChanges(
            tuple(paths),
            tuple(path for path in paths if path not in own),
            min((first_spans[path] for path in paths if path in first_spans), default=0),
            followed,
        )

    def _time_of(self, check_span: int) -> float:
        return self._began.get(check_span, math.inf)

    async def _worker_checks(self) -> list[WorkerCheck]:
        """Return the workers' checks that ran on exactly the present files."""
        checks = self._journal.view.worker_checks
        present = await self._tool_env.tree() if checks else None
        return [each for each in checks if each.tree == present]

    async def _source_files(self) -> Collection[str]:
        tree = await self._tool_env.tree()
        return await tree_entries(self._tool_env.store, tree) if tree else ()

    async def _record(
        self, evidence: Sequence[CheckEvidence], span: "Span | None"
    ) -> list[tuple[Checked, int]]:
        start = self._starts.get(span) if span else None
        after = start and await self._tool_env.tree()
        last_change = await self._last_change_in(span) if span else None
        recorded = []
        for each in evidence:
            tree = TreeInterval(start.at, start.tree, after) if start and after else None
            facts = each.facts
            if last_change and after and last_change <= each.started:  # as in `sed -i … && pytest`
                began = timestamp(datetime.fromtimestamp(each.started / 1e9, UTC))
                tree = TreeInterval(began, after, after)
            elif last_change and each.is_followed and facts.scope != "none":
                facts = replace(facts, scope="none", caveat="the command went on to change files")
            saved = self._journal.record(
                Checked(each.check, each.passed, each.exit_code, tree, facts)
            )
            recorded.append((saved, span.number if span else 0))
            for path in each.preserves:
                if path not in self._journal.view.protected:
                    self._journal.protect(Protected(path, "it passed validation", "validation"))
        return recorded

    async def _last_change_in(self, span: "Span") -> int | None:
        """Return when a call last wrote a source, in nanoseconds, even if it put that back."""
        from quire.workspace.undo.sources import source_changes

        events = {e.path: e for e in await self._events() if e.span == span.number}
        touched = {name: event.change for name, event in events.items()}
        times = []
        for name in await source_changes(self._tool_env.store, touched):
            try:
                times.append((self._tool_env.root / name).lstat().st_ctime_ns)
            except OSError:
                times.append(round(events[name].time * 1e9))
        return max(times, default=None)


def _events_after(
    events: "Iterable[ChangeEvent]", span: int, began: float
) -> "Iterator[ChangeEvent]":
    """Yield the events of later calls, and of earlier ones' jobs once a span `began` to check.

    A job's own output is left out: what is not code, and the job made or was already writing.
    """
    writers: dict[str, int] = {}
    for event in events:
        if event.span > span:
            yield event
        elif event.span < span:
            if event.time <= began or event.change.before.kind == "absent":
                writers[event.path] = event.span
            is_own = writers.get(event.path) == event.span and not event.change.named
            if event.time > began and (not is_own or _is_code(PurePath(event.path))):
                yield event


def _is_code(path: PurePath) -> bool:
    from quire.project.languages import index_grammar_for, is_unread_source

    return bool(index_grammar_for(path)) or is_unread_source(path)
