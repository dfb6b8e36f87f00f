"""The contents of receipts, for a run, a commit and a fleet's write boundary.

Every key is always present, and null means unknown or none.
"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from quire.core.checks import CheckFacts
from quire.core.effects import Autonomy
from quire.core.events import TurnStatus, Verification
from quire.core.messages import Usage
from quire.core.records import Record
from quire.core.work import RunJudgement, TreeInterval, WorkOrder
from quire.ledger.entries import Identity, WorkerCheck

RunOutcome = TurnStatus | Literal["interrupted", "running"]
"""A run is `interrupted` if it was killed. One that is `running` is never signed."""


class ReceiptPart(Record, frozen=True, omit_defaults=False):
    """Base of the records in a receipt, which are written with all their keys."""


class ReceiptRoute(ReceiptPart, frozen=True):
    """The target and the model that a run used."""

    target: str
    runtime: str | None
    model: str
    window: int


class Lineage(ReceiptPart, frozen=True):
    """A run's ancestry: the turn before it, and the parent run that started it."""

    session_id: str
    parent_session_id: str | None
    previous_run_id: str | None
    root_run_id: str
    parent_run_id: str | None = None
    attempt: int = 0
    depth: int = 0


class Tokens(ReceiptPart, frozen=True):
    """A run's token usage. `input` leaves out what came from the server's cache or went into it."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write

    @property
    def total(self) -> int:
        return self.prompt + self.output


class ToolStat(ReceiptPart, frozen=True):
    """The calls of one tool, counted by outcome."""

    tool: str
    count: int
    ok: int
    errors: int
    blocked: int
    interrupted: int
    total_duration_ms: int


class SafetyFacts(ReceiptPart, frozen=True):
    """The calls that were blocked or that the user approved, and what was granted or protected."""

    autonomy: Autonomy
    blocked: list[str]
    approved: list[str]
    granted: list[str]
    protected: list[str]


class Confinement(ReceiptPart, frozen=True):
    """A run's sandboxing. `calls` counts by sandbox, and `outside` lists the calls with none."""

    network: bool
    calls: dict[str, int]
    outside: list[str]


class Trees(ReceiptPart, frozen=True):
    """Git tree ids of the project's snapshots. A run that only read has neither.

    `written` leaves out the files that only git, the user's hooks or its delegates changed.
    `changed_tests` are the changed files that hold tests, references or tolerances.
    """

    head: str | None
    before: str | None
    after: str | None
    changed: list[str]
    changed_count: int
    written: list[str]
    changed_tests: list[str] = []


class ReceiptCheck(ReceiptPart, frozen=True):
    """The result of one check, and the snapshots between which it ran."""

    check: str
    passed: bool
    exit_code: int | None
    at: str
    tree: TreeInterval | None
    facts: CheckFacts = CheckFacts()


class LedgerPart(ReceiptPart, frozen=True):
    """The bytes of a ledger that hold a run. `sha256` covers all of the file before `end`."""

    path: Annotated[str, Meta(pattern=r"\A\w+/\w+/\w+\.jsonl\Z")]
    """Within the folder of sessions."""
    start: Annotated[int, Meta(ge=0)]
    end: Annotated[int, Meta(ge=0)]
    sha256: str


class WorkerFacts(ReceiptPart, frozen=True):
    """A worker's order and its judgement. `settlement` is null if its orchestrator was killed."""

    commission: WorkOrder
    settlement: RunJudgement | None


class RunReceipt(ReceiptPart, frozen=True):
    """The receipt of one run: what was asked, what was done and how it ended."""

    TYPE: ClassVar[str] = "urn:quire:run:v1"

    run_id: str
    quire_version: str
    project: str
    task: str
    started_at: str
    ended_at: str
    identity: Identity
    route: ReceiptRoute
    lineage: Lineage
    outcome: RunOutcome
    reason: str | None
    output: str
    verification: Verification | None
    requests: int
    tokens: Tokens
    cost_usd: float | None
    tools: list[ToolStat]
    safety: SafetyFacts
    sandbox: Confinement
    tree: Trees
    checks: list[ReceiptCheck]
    ledger: LedgerPart
    worker: WorkerFacts | None = None
    worker_checks: tuple[WorkerCheck, ...] = ()
    cost_estimated: bool = False
    """Whether `tokens` and `cost_usd` include an estimate for what a server did not report."""

    @property
    def is_delegated(self) -> bool:
        """Whether another agent did the work, over ACP."""
        settlement = self.worker.settlement if self.worker else None
        is_external = settlement is not None and settlement.contract == "external-delegation"
        return is_external and self.route.target == "acp"

    @property
    def process(self) -> tuple[str, int]:
        """The host and pid that did the work. For a worker, that is not the signing process."""
        attestation = self.worker and self.worker.settlement and self.worker.settlement.attestation
        return (
            (attestation.host, attestation.pid)
            if attestation
            else (self.identity.host, self.identity.pid)
        )

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        tree = {"tree": {"gitTree": self.tree.after}} if self.tree.after else {}
        return {"ledger": {"sha256": self.ledger.sha256}, **tree}


def token_counts(*spent: Usage | Tokens, total: str = "totalTokens") -> dict[str, int]:
    """Add up tokens as all JSON gives them: `input` leaves out what the server's cache held."""
    return {
        "input": sum(each.input for each in spent),
        "output": sum(each.output for each in spent),
        "cacheRead": sum(each.cache_read for each in spent),
        "cacheWrite": sum(each.cache_write for each in spent),
        "reasoning": sum(each.reasoning for each in spent),
        total: sum(each.prompt + each.output for each in spent),
    }


class ContributingRun(ReceiptPart, frozen=True):
    """A run that `authored` part of the commit or checked it, and the digest of its receipt."""

    run_id: str
    receipt_sha256: str
    model: str
    authored: bool
    delegated: bool = False
    """Whether another agent did the run's work, over ACP."""


class CommitCheck(ReceiptPart, frozen=True):
    """The result of a check on exactly the committed tree."""

    run_id: str
    check: str
    passed: bool
    exit_code: int | None
    at: str
    facts: CheckFacts = CheckFacts()


class CommitReceipt(ReceiptPart, frozen=True):
    """The receipt of a commit. It is shared, so it holds no task, output, host or project path.

    `trailers` are all of the commit's but the one that names this receipt.
    """

    TYPE: ClassVar[str] = "urn:quire:commit:v1"

    quire_version: str
    sealed_at: str
    tree: str
    trailers: list[str]
    runs: list[ContributingRun]
    checks: list[CommitCheck]
    review: CommitCheck | None = None
    changed_tests: list[str] = []

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        return {"tree": {"gitTree": self.tree}}


class RolledBack(ReceiptPart, frozen=True):
    """A path whose forbidden change was undone."""

    path: str
    action: Literal["restored", "removed"]


class Unrecoverable(ReceiptPart, frozen=True):
    """A path whose forbidden change could not be undone."""

    path: str
    reason: str


class BoundaryVerdict(ReceiptPart, frozen=True):
    """A verdict on whether some steps of a fleet wrote only the paths that they may.

    The trees are snapshots: `before` the steps, and `after` them but before any rollback.
    """

    TYPE: ClassVar[str] = "urn:quire:write-boundary:v1"

    root_id: str
    window: str
    step_ids: list[str]
    allow: list[str]
    baseline_head: str | None
    captured_at: str
    checked_at: str
    before: str
    after: str
    changed_paths: list[str]
    violations: list[str]
    rolled_back: list[RolledBack]
    unrecoverable: list[Unrecoverable]
    status: Literal["clean", "rolled-back", "rollback-incomplete"]
    reason: Literal["writes_boundary_violation"] | None
    kept: list[str]
    """Folders with the files as they were before the rollback."""

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        return {"tree": {"gitTree": self.after}}
