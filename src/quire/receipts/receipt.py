"""What a run's receipt says. Every key is always present, and null means unknown or none."""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from quire.core.effects import Autonomy
from quire.core.events import TurnStatus, Verification
from quire.core.messages import Usage
from quire.core.records import Record
from quire.core.tool import NAMED_CHECK
from quire.core.work import RunJudgement, TreeInterval, WorkOrder
from quire.ledger.entries import Identity, WorkerCheck

RunOutcome = TurnStatus | Literal["interrupted", "running"]
"""A run is `interrupted` if it was killed. One that is `running` is never signed."""


class ReceiptPart(Record, frozen=True, omit_defaults=False):
    """A part of a receipt."""


class ReceiptRoute(ReceiptPart, frozen=True):
    target: str
    runtime: str | None
    model: str
    window: int


class Lineage(ReceiptPart, frozen=True):
    """`previous_run_id` is the turn before, and `parent_run_id` a run that started this one."""

    session_id: str
    parent_session_id: str | None
    previous_run_id: str | None
    root_run_id: str
    parent_run_id: str | None = None
    attempt: int = 0
    depth: int = 0


class Tokens(ReceiptPart, frozen=True):
    """`input` leaves out what came from the server's cache or went into it."""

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
    """`calls` counts by the sandbox that confined them. `outside` lists those that had none."""

    network: bool
    calls: dict[str, int]
    outside: list[str]


class Trees(ReceiptPart, frozen=True):
    """Git tree ids of the project's snapshots. A run that only read has neither.

    `written` leaves out the files that only git changed.
    """

    head: str | None
    before: str | None
    after: str | None
    changed: list[str]
    changed_count: int
    written: list[str]


class ReceiptCheck(ReceiptPart, frozen=True):
    check: str
    passed: bool
    exit_code: int | None
    at: str
    tree: TreeInterval | None


class LedgerPart(ReceiptPart, frozen=True):
    """The run's entries are the bytes from `start` to `end`. `sha256` is of all before `end`."""

    path: Annotated[str, Meta(pattern=r"\A\w+/\w+/\w+\.jsonl\Z")]
    """Within the folder of sessions."""
    start: Annotated[int, Meta(ge=0)]
    end: Annotated[int, Meta(ge=0)]
    sha256: str


class WorkerFacts(ReceiptPart, frozen=True):
    """A worker's part. The `settlement` is null if its orchestrator was killed."""

    commission: WorkOrder
    settlement: RunJudgement | None


class RunReceipt(ReceiptPart, frozen=True):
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

    @property
    def process(self) -> tuple[str, int]:
        """The host and the process that did the work, which for a worker did not sign for it."""
        said = self.worker and self.worker.settlement and self.worker.settlement.attestation
        return (said.host, said.pid) if said else (self.identity.host, self.identity.pid)

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        tree = {"tree": {"gitTree": self.tree.after}} if self.tree.after else {}
        return {"ledger": {"sha256": self.ledger.sha256}, **tree}


def is_proxy(check: str) -> bool:
    """Tell whether a check only builds or lints, or is not known to run tests.

    It is named as `verify` names it, by its command line, or as `step: command line`.
    """
    from quire.safety.routine import tests_in

    if check.startswith(NAMED_CHECK):
        return True
    names = tests_in(re.sub(r"^\S+: ", "", check)) or [check]
    return all(re.match(r"(npm run )?(build|lint|typecheck)( |:|$)", name) for name in names)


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
