"""What a commit's receipt says. It travels, so it holds no task, output, host or project path."""

from typing import ClassVar

from quire.evidence.receipt import Fact


class Contribution(Fact, frozen=True):
    """A run that `authored` part of the commit or checked it, and the digest of its receipt."""

    run_id: str
    receipt_sha256: str
    model: str
    authored: bool


class CommitCheck(Fact, frozen=True):
    """The latest result of a check on exactly the committed tree."""

    run_id: str
    check: str
    passed: bool
    exit_code: int | None
    at: str


class CommitReceipt(Fact, frozen=True):
    """`trailers` are all of the commit's but the one that names this receipt."""

    TYPE: ClassVar[str] = "urn:quire:commit:v1"

    quire_version: str
    sealed_at: str
    tree: str
    trailers: list[str]
    runs: list[Contribution]
    checks: list[CommitCheck]

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        return {"tree": {"gitTree": self.tree}}
