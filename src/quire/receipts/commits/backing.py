"""What this installation's signed receipts say about a tree that is to be committed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quire.core.records import Record
from quire.receipts.archive import RunArchive
from quire.receipts.commits.authorship import Authorship
from quire.receipts.commits.freshness import TreeMatcher
from quire.receipts.commits.receipt import CommitCheck, ContributingRun, untested_because
from quire.receipts.commits.repository import Repository
from quire.receipts.envelope import BadReceiptError
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.keys import trusted_signers
from quire.receipts.receipt import ReceiptCheck, RunReceipt
from quire.receipts.redaction import without_assignments
from quire.settings.schema import UndoSettings
from quire.workspace.snapshots.store import SnapshotError, SnapshotStore

MOST_RUNS = 500
MOST_CHECKS = 50


class CommitEvidence(Record, frozen=True):
    runs: list[ContributingRun]
    checks: list[CommitCheck]
    review: CommitCheck | None

    @property
    def authored(self) -> bool:
        return any(run.authored for run in self.runs)

    @property
    def tested(self) -> bool:
        return untested_because(self.checks) is None


async def backing_for(
    runs: RunArchive, repository: Repository, base: str, tree: str
) -> CommitEvidence:
    """Look at the newest runs in the repository. One whose snapshots are gone proves nothing."""
    changed = await repository.names("diff-tree", "-r", "-z", "--name-only", base, tree)
    authorship = Authorship(repository, base, tree, changed)
    freshness = await TreeMatcher.of(repository, tree, changed)
    contributions: list[ContributingRun] = []
    checks: dict[str, CommitCheck] = {}
    room, review = MOST_CHECKS, None
    for run, digest in islice(_receipts(runs, repository.top), MOST_RUNS):
        store = SnapshotStore(runs.paths, Path(run.project), repository.runner, UndoSettings())
        authored = False
        with suppress(SnapshotError, OSError):
            authored = await authorship.includes(run, store)
            review = review or await _review(run, freshness, store)
            for each in run.checks[::-1][:room]:
                room -= each.check not in checks
                if each.check not in checks and await freshness.holds(each, store):
                    name = _public(runs.redact(each.check), repository.top)
                    result = each.passed, each.exit_code, each.at
                    checks[each.check] = CommitCheck(run.run_id, name, *result)
        if authored or any(c and c.run_id == run.run_id for c in (review, *checks.values())):
            model = _public(run.route.model, repository.top)
            contributions.append(ContributingRun(run.run_id, digest, model, authored))
    return CommitEvidence(contributions, list(checks.values()), review)


async def _review(
    run: RunReceipt, freshness: TreeMatcher, store: SnapshotStore
) -> CommitCheck | None:
    """Return the verdict of a run that reviewed exactly the tree."""
    end = run.worker.settlement if run.worker else None
    if not (end and end.outcome == "succeeded"):
        return None
    check = ReceiptCheck("review", end.quality != "fail", None, run.ended_at, end.reviewed)
    is_fresh = await freshness.holds(check, store)
    return CommitCheck(run.run_id, check.check, check.passed, None, check.at) if is_fresh else None


def _public(text: str, top: Path) -> str:
    """Take out where the work was done, and the value of any variable, which may be a secret."""
    for folder, short in ((top, "."), (Path.home(), "~")):
        text = re.sub(rf"{re.escape(str(folder))}(?![\w.-])", short, text)
    return without_assignments(text)


def _receipts(runs: RunArchive, top: Path) -> Iterator[tuple[RunReceipt, str]]:
    """The index only says where to look. Each receipt is verified."""
    trusted = trusted_signers(runs.paths).keys()
    for row in runs.sealed():
        if Path(row.project).is_relative_to(top):
            with suppress(BadReceiptError):
                receipt, signed = read_receipt(receipt_path(runs.paths, row.run_id))
                if trusted & signed.signers and receipt.project == row.project:
                    yield receipt, signed.digest
