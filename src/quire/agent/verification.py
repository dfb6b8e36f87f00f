"""Tracking whether a check has passed since the turn's last change. Prose is no evidence."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from quire.agent.journal import Journal
from quire.agent.tool_environment import CallStart, ToolEnvironment
from quire.core.events import TurnStatus, Verification
from quire.core.records import Record
from quire.core.text import format_count, format_list, one_line
from quire.core.tool import NAMED_CHECK, CheckEvidence
from quire.ledger.entries import Checked, Protected, TurnClosed, WorkerCheck
from quire.project.prose import is_prose
from quire.project.validation.contract import VALIDATION_CHECK
from quire.settings.paths import PROJECT_FOLDER

_REPORTS = f"{PROJECT_FOLDER}/artifacts/"

TURN_START = -1
"""As the `since` of `changed`, a check that stands before the turn's first call."""


class VerificationState(Record, frozen=True):
    """What a turn has changed, and how that has been checked.

    `checks` has the latest result of each that ran after the last change, a worker's too.
    `required` is a check that must be among them. `borrowed` files came from git's history.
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


class VerificationTracker:
    """Keeps each check's latest result in this turn, and where among the changes it ran."""

    def __init__(self, tool_env: ToolEnvironment, journal: Journal) -> None:
        self._tool_env = tool_env
        self._journal = journal
        self.begin_turn()

    def begin_turn(self) -> None:
        self.named_command: Callable[[], str | None] = lambda: None
        """Gives the command that the task calls its check."""
        self._checks: dict[str, tuple[Checked, int]] = {}
        self._check_spans: set[int] = set()
        self._waits: set[int] = set()
        self._job_starts: list[int] = []

    async def add_check(self, evidence: CheckEvidence, start: CallStart | None) -> None:
        """Take in a check that has just ended. What a check writes puts no check out of date."""
        position = await self._position()
        self._check_spans.add(position - 1)
        self._checks[evidence.check] = await self._record(evidence, start), position

    @asynccontextmanager
    async def job(self) -> AsyncIterator[Callable[[CheckEvidence], None]]:
        """Watch a background job. As a check, it speaks for the files as they were at its start."""
        found: list[CheckEvidence] = []
        async with self._tool_env.recording(job=True) as start:
            checks, position = self._checks, await self._position()
            self._job_starts.append(position)
            yield found.append
        for evidence in found:
            checks[evidence.check] = await self._record(evidence, start), position

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Watch a wait for a job. What changes in it is the job's, as with any command."""
        async with self._tool_env.recording():
            start = await self._position()
            yield
        self._waits.update(range(start, await self._position()))

    async def state(self) -> VerificationState:
        if not ((changed := await self.changed()) or self._checks):
            return VerificationState()
        fresh: list[Checked | WorkerCheck] = [
            *(await self._worker_checks() if changed else ()),
            *[each for each, at in list(self._checks.values()) if not await self.changed(at)],
        ]
        latest = {each.check: each for each in sorted(fresh, key=lambda each: each.at)}
        return VerificationState(
            changed=tuple(changed),
            checks={name: each.passed for name, each in latest.items()},
            required=VALIDATION_CHECK if self._tool_env.contract.is_required else None,
            borrowed=await self._tool_env.borrowed(changed),
            worker_checks=tuple(each for each in latest.values() if isinstance(each, WorkerCheck)),
        )

    async def changed(self, since: int | None = None) -> list[str]:
        """Name what the turn changed, or what it changed since a check, apart from checks.

        A job that was already running is not held against the turn, or against the check.
        """
        first = TURN_START if since is None else since
        has_new_job = any(start > first for start in self._job_starts)

        def counts(span: int, activity: str) -> bool:
            by_job = activity != "busy" or span in self._waits
            by_check = since is not None and span in self._check_spans
            return span >= first and not by_check and (has_new_job or not by_job)

        if not self._tool_env.has_recorded:
            return []
        changed = await self._tool_env.recorder.changed(counts)
        return [path for path in changed if not path.startswith(_REPORTS)]

    async def _worker_checks(self) -> list[WorkerCheck]:
        """Return the workers' checks that ran on exactly the present files."""
        checks = self._journal.view.worker_checks
        present = await self._tool_env.recorder.tree() if checks else None
        return [each for each in checks if each.tree == present]

    async def _record(self, evidence: CheckEvidence, start: CallStart | None) -> Checked:
        tree = await self._tool_env.interval_since(start)
        entry = Checked(evidence.check, evidence.passed, evidence.exit_code, tree)
        saved = self._journal.record(entry)
        for path in evidence.preserves:
            if path not in self._journal.view.protected:
                self._journal.protect(Protected(path, "it passed validation", "validation"))
        return saved

    async def _position(self) -> int:
        return await self._tool_env.recorder.position() if self._tool_env.has_recorded else 0
