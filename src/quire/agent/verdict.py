"""What Quire itself tells the user about a turn's checks, whatever the answer says."""

from collections.abc import Mapping

from quire.agent.verification import VerificationState
from quire.core.text import listed
from quire.project.claims import claims_a_pass


def verdict(
    review: VerificationState, answer: str, earlier: Mapping[str, bool], must_pass: bool
) -> str | None:
    """Return a warning if one is due. `earlier` has the session's latest result of each check."""
    warning = f"Not verified: {review.complaint}." if review.needs_check else None
    if review.failed and not review.changed and must_pass:
        warning = f"Not verified: {listed(review.failed, 3)} failed."
    if not claims_a_pass(answer):
        return warning
    if review.failed:
        truth = f"{listed(review.failed, 3)} failed"
    elif review.has_tested or (not review.changed_code and earlier and all(earlier.values())):
        return warning
    elif review.checks:
        return warning or "Only a build or a linter passed. No test has run on these files."
    else:
        truth = "none has run on these files"
    claim = f"The answer says that a check passes, but {truth}."
    return f"{warning} {claim}" if warning else claim
