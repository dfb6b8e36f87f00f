"""A worker's run, in the terms that its ledger, its receipt and the front ends share."""

from typing import Literal

from quire.core.messages import Usage
from quire.core.records import Record
from quire.core.text import format_list

Origin = Literal["user", "agent"]
"""Who asked: the operator, or the model through a tool."""
Role = Literal["builder", "reviewer", "judge", "researcher", "verifier", "recovery", "command"]
WorkerOutcome = Literal[
    "succeeded",
    "canceled",
    "denied_by_policy",
    "failed",
    "timed_out",
    "stalled",
    "spawn_failed",
    "time_limit",
    "out_of_memory",
    "preempted",
]
Quality = Literal["pass", "fail", "unmeasured"]

LOCAL = "local"
"""The node that is the orchestrator's own machine."""


class TreeInterval(Record, frozen=True):
    """The project's tree when a check or a review began, at the time `since`, and at its end."""

    since: str
    before: str
    after: str


class TextDigest(Record, frozen=True):
    """Text of which only the size and the hash are kept."""

    bytes: int
    sha256: str


class Placement(Record, frozen=True, omit_defaults=False):
    """The node that a worker ran on, which says nothing of where its model is served."""

    id: str = LOCAL
    kind: str = "local"
    """The name of its transport."""
    host: str | None = None


class Reroute(Record, frozen=True, omit_defaults=False):
    """The move from an attempt that was lost with its node to the next one.

    The lost one's changes to the `restored` files were taken back, and those to the `left` ones
    were not. What the restored files held is in the folder `kept`.
    """

    attempt: int
    from_node: str
    to_node: str
    reason: str
    restored: tuple[str, ...]
    left: tuple[str, ...]
    kept: str | None

    @property
    def file_summary(self) -> str:
        """Sentences on what became of the lost attempt's changes."""
        said = [f"Put back: {format_list(self.restored, 10)}."] if self.restored else []
        if self.kept:
            said.append(f"What they held is in {self.kept}.")
        if self.left:
            said.append(f"Left as they are, and perhaps half done: {format_list(self.left, 10)}.")
        return " ".join(said)


class WorkOrder(Record, frozen=True, omit_defaults=False):
    """What the orchestrator asked for. No part of it comes from the worker.

    `subjects` are the earlier runs that it was told of, each with the digest of its receipt.
    """

    agent: str
    role: Role
    origin: Origin
    task: str
    assignment: str
    batch: str
    topology: str
    plan: str
    step: str
    attempt: int
    parent_session: str | None
    parent_run: str | None
    briefing: TextDigest | None
    subjects: dict[str, str]
    node: Placement = Placement()
    reroutes: tuple[Reroute, ...] = ()
    is_internal: bool = False
    """Whether Quire started the run for its own ends, in carrying out a command of the user's."""

    @property
    def started_by(self) -> Origin | Literal["quire"]:
        """The origin that people are shown."""
        return "quire" if self.is_internal else self.origin

    @property
    def snapshot_owner(self) -> str:
        """The session, or the run of a contract, whose snapshots cover the worker's changes."""
        return self.parent_session or self.batch


class Attestation(Record, frozen=True, omit_defaults=False):
    """What a worker says of itself before it may ask the model anything."""

    protocol_version: int
    pid: int
    process_group_id: int
    host: str
    spec_digest: str
    target_id: str = ""
    wire_model_id: str = ""
    tools: tuple[str, ...] = ()
    cpus: int | None = None
    quire_version: str = ""
    sandbox: str | None = None


class BoardContribution(Record, frozen=True):
    """A run's part in an agent ledger. `sha256` is over its own entries."""

    ledger: str
    posted: int
    refused: int
    sha256: str


class RunJudgement(Record, frozen=True, omit_defaults=False):
    """The orchestrator's judgement of a run. One with a `code` is not tried again.

    `slurm_job` is the id of the job in whichever scheduler ran it.
    """

    outcome: WorkerOutcome
    code: str | None = None
    detail: str | None = None
    contract: str = ""
    conformance: Literal["pass", "fail", "not-reached"] = "not-reached"
    quality: Quality = "unmeasured"
    attestation: Attestation | None = None
    ledger_contribution: BoardContribution | None = None
    reviewed: TreeInterval | None = None
    slurm_job: str | None = None


class WorkerRun(Record, frozen=True):
    """The current state of a worker's run.

    It has a `settlement` once it is over. `context` is the share of the model's window in use.
    """

    id: str
    commission: WorkOrder
    route: str
    answer: str = ""
    tools: tuple[str, ...] = ()
    usage: Usage = Usage()
    context: float = 0
    seconds: float = 0
    settlement: RunJudgement | None = None
    digest: str | None = None
    is_queued: bool = False

    @property
    def node(self) -> str:
        return self.commission.node.id

    @property
    def state(self) -> str:
        if self.settlement:
            return self.settlement.outcome
        return "queued" if self.is_queued else "running"


class ParentSpan(Record, frozen=True):
    """The call of a turn that a worker's changes belong to, so that they are undone with it."""

    turn: str
    span: int
