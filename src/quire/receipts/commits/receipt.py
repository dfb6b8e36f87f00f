"""What a commit's receipt says. It travels, so it holds no task, output, host or project path."""

from collections.abc import Sequence
from typing import ClassVar

from quire.core.text import listed, one_line
from quire.receipts.receipt import ReceiptPart, is_proxy


class ContributingRun(ReceiptPart, frozen=True):
    """A run that `authored` part of the commit or checked it, and the digest of its receipt."""

    run_id: str
    receipt_sha256: str
    model: str
    authored: bool


class CommitCheck(ReceiptPart, frozen=True):
    """The latest result of a check on exactly the committed tree."""

    run_id: str
    check: str
    passed: bool
    exit_code: int | None
    at: str


class CommitReceipt(ReceiptPart, frozen=True):
    """`trailers` are all of the commit's but the one that names this receipt."""

    TYPE: ClassVar[str] = "urn:quire:commit:v1"

    quire_version: str
    sealed_at: str
    tree: str
    trailers: list[str]
    runs: list[ContributingRun]
    checks: list[CommitCheck]
    review: CommitCheck | None = None

    @property
    def subjects(self) -> dict[str, dict[str, str]]:
        return {"tree": {"gitTree": self.tree}}


def untested_because(checks: Sequence[CommitCheck]) -> str | None:
    """Say why the checks on a tree do not earn `Tested-by`, unless they do."""
    if failed := [f"`{one_line(check.check, 60)}`" for check in checks if not check.passed]:
        return f"{listed(failed, 3)} failed on this tree"
    if not checks:
        return "no check has run on exactly this tree"
    only_proxies = all(is_proxy(check.check) for check in checks)
    return (
        "only a build, a linter or a command that is no known test runner has run on this tree"
        if only_proxies
        else None
    )
