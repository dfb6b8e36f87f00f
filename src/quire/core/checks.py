"""What is known of a check's run, in the terms that ledgers, receipts and pages share."""

from typing import Literal

from quire.core.records import Record

CheckKind = Literal["test", "build", "lint", "validation", "comparison", "other"]


class CheckFacts(Record, frozen=True, omit_defaults=False):
    """What a check ran and found, beyond whether it passed."""

    kind: CheckKind = "other"
    summary: str = ""
    """The result in a line, such as a runner's own tally."""
    error: str = ""
    """The first error of a check that failed."""
