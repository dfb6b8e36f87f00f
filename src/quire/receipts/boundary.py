"""A signed verdict on whether some steps of a fleet kept to the paths that they may write."""

from typing import ClassVar, Literal

from quire.receipts.receipt import ReceiptPart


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
