"""Tracking whether a check has passed since the turn's last change. Prose is no evidence."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from quire.agent.journal import Journal
from quire.agent.tool_environment import ToolEnvironment
from quire.core.events import TurnStatus, Verification
from quire.core.records import Record, now
from quire.core.text import format_count, format_list, one_line
from quire.core.tool import NAMED_CHECK, CheckEvidence
from quire.core.work import TreeInterval
from quire.ledger.entries import Checked, Protected, TurnClosed, WorkerCheck
from quire.project.prose import is_prose
from quire.project.validation.contract import VALIDATION_CHECK
from quire.settings.paths import PROJECT_FOLDER

if TYPE_CHECKING:
    from quire.workspace.undo.changes import ChangeEvent
    from quire.workspace.undo.recorder import Span

_REPORTS = f"{PROJECT_FOLDER}/artifacts/"


class VerificationState(Record, frozen=True):
    """What a turn has changed, and how that has been checked.

    `checks` has the latest result of each that ran after the last change, a worker's too.
    `required` is a check that must be among them. `borrowed` files are somebody else's work.
    """

    changed: tuple[str, ...] = ()
    checks: dict[str, bool] = {}
    required: str | None = None
    borrowed: tuple[str, ...] = ()
    worker_checks: tuple[WorkerCheck, ...] = ()

    @property
    def verification(self) -> Verification:
        if not self.changed:
            return "no_mutation"
        passed = self.checks and all(self.checks.values()) and not self.lacks_required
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
        """Whether more than a build or a linter has run."""
        from quire.receipts.receipt import is_proxy_check

        return any(name.startswith(NAMED_CHECK) or not is_proxy_check(name) for name in self.checks)

    @property
    def failed(self) -> list[str]:
        names = (name for name, passed in self.checks.items() if not passed)
        return [f"`{one_line(name.removeprefix(NAMED_CHECK), 60)}`" for name in names]

    @property
    def lacks_required(self) -> bool:
        return self.required is not None and self.required not in self.checks

    @property
    def unverified_reason(self) -> str:
        """A clause that says why the changes are not verified."""
        since = "no check has passed since"
        if self.failed:
            since = f"{format_list(self.failed, 3)} failed"
        elif self.checks:
            since = f"`{self.required}` has not run since"
        return (
            f"{format_count(len(self.changed), 'file')} changed "
            f"({format_list(self.changed, 5)}), and {since}"
        )

    def closing_entry(self, status: TurnStatus, reason: str | None, tree: str | None) -> TurnClosed:
        """Return the entry that ends the turn."""
        return TurnClosed(
            status, reason, self.verification, self.changed, self.borrowed, tree, self.worker_checks
        )


class _CheckStart(NamedTuple):
    """When a check began, and the tree of the source files then."""

    at: str
    tree: str


class VerificationTracker:
    """Keeps each check's latest result in this turn, and the span in which it ran."""

    def __init__(self, tool_env: ToolEnvironment, journal: Journal) -> None:
        self._tool_env = tool_env
        self._journal = journal
        self._starts = WeakKeyDictionary["Span", _CheckStart]()
        self.begin_turn()

    def begin_turn(self) -> None:
        self.named_command: Callable[[], str | None] = lambda: None
        """Gives the command that the task calls its check."""
        self._checks: dict[str, tuple[Checked, int]] = {}
        self._check_spans: set[int] = set()

    async def begin_check(self) -> None:
        """Note the tree on which the running call is about to run a check."""
        span = self._tool_env.span
        self._check_spans.add(span.number)
        if tree := await self._tool_env.tree():
            self._starts[span] = _CheckStart(now(), tree)

    async def add_check(self, evidence: CheckEvidence, span: "Span | None") -> None:
        """Take in a check that has just ended."""
        self._checks[evidence.check] = (
            await self._record(evidence, span),
            span.number if span else 0,
        )

    @asynccontextmanager
    async def job(self) -> AsyncIterator[Callable[[CheckEvidence], None]]:
        """Keep the running call's span open for a job. A check is of the files at its start."""
        found: list[CheckEvidence] = []
        checks = self._checks
        async with self._tool_env.recorder.hold(span := self._tool_env.span):
            yield found.append
            for evidence in found:
                checks[evidence.check] = await self._record(evidence, span), span.number

    async def state(self) -> VerificationState:
        events = await self._events()
        if not ((changed := await self._reported(events)) or self._checks):
            return VerificationState()
        fresh: list[Checked | WorkerCheck] = [*(await self._worker_checks() if changed else ())]
        for check, span in list(self._checks.values()):
            if not await self._changed_after(span, events):
                fresh.append(check)
        latest = {each.check: each for each in sorted(fresh, key=lambda each: each.at)}
        own = {e.path for e in events if e.author != "other" and not e.is_unchanged}
        return VerificationState(
            changed=tuple(changed),
            checks={name: each.passed for name, each in latest.items()},
            required=VALIDATION_CHECK if self._tool_env.contract.is_required else None,
            borrowed=tuple(path for path in changed if path not in own),
            worker_checks=tuple(each for each in latest.values() if isinstance(each, WorkerCheck)),
        )

    async def changed_sources(self) -> list[str]:
        """Name the source files that the turn has changed, apart from what its checks wrote."""
        return await self._changed_after(-1, await self._events())

    async def _events(self) -> "list[ChangeEvent]":
        events = await self._tool_env.recorder.events() if self._tool_env.has_recorded else []
        return [event for event in events if not event.path.startswith(_REPORTS)]

    async def _changed_after(self, span: int, events: "list[ChangeEvent]") -> list[str]:
        """Name the sources that later calls changed. What a check writes outdates no check."""
        if not (later := [e for e in events if e.span > span and e.span not in self._check_spans]):
            return []
        from quire.workspace.undo.changes import net_changes
        from quire.workspace.undo.sources import source_changes

        return list(await source_changes(self._tool_env.store, net_changes(later)))

    async def _reported(self, events: "list[ChangeEvent]") -> list[str]:
        """Name the changed sources, and the other data that the turn deleted or overwrote."""
        if not events:
            return []
        from quire.workspace.undo.changes import net_changes
        from quire.workspace.undo.sources import data_changes, source_changes

        store = self._tool_env.store
        changes = net_changes(events)
        by_checks_only = changes.keys() - {
            e.path for e in events if e.span not in self._check_spans
        }
        data = data_changes(store, changes, by_checks_only)
        return sorted({*await source_changes(store, changes), *data})

    async def _worker_checks(self) -> list[WorkerCheck]:
        """Return the workers' checks that ran on exactly the present files."""
        checks = self._journal.view.worker_checks
        present = await self._tool_env.tree() if checks else None
        return [each for each in checks if each.tree == present]

    async def _record(self, evidence: CheckEvidence, span: "Span | None") -> Checked:
        start = self._starts.get(span) if span else None
        after = start and await self._tool_env.tree()
        tree = TreeInterval(start.at, start.tree, after) if start and after else None
        saved = self._journal.record(
            Checked(evidence.check, evidence.passed, evidence.exit_code, tree, evidence.facts)
        )
        for path in evidence.preserves:
            if path not in self._journal.view.protected:
                self._journal.protect(Protected(path, "it passed validation", "validation"))
        return saved
