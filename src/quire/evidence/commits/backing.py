"""What this installation's signed receipts say about a tree that is to be committed."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quire.core.records import Record
from quire.evidence.archive import Runs
from quire.evidence.commits.authorship import Authorship
from quire.evidence.commits.freshness import Freshness
from quire.evidence.commits.receipt import CommitCheck, Contribution
from quire.evidence.commits.repository import Repository
from quire.evidence.envelope import BadReceiptError
from quire.evidence.index import read_receipt, receipt_path
from quire.evidence.keys import trusted_signers
from quire.evidence.receipt import RunReceipt
from quire.settings.schema import UndoSettings
from quire.workspace.snapshots.store import SnapshotError, Store

MOST_RUNS = 500
MOST_CHECKS = 50


class Backing(Record, frozen=True):
    runs: list[Contribution]
    checks: list[CommitCheck]

    @property
    def authored(self) -> bool:
        return any(run.authored for run in self.runs)

    @property
    def tested(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


async def backing_for(runs: Runs, repository: Repository, base: str, tree: str) -> Backing:
    """Look at the newest runs in the repository. One whose snapshots are gone proves nothing."""
    changed = await repository.names("diff-tree", "-r", "-z", "--name-only", base, tree)
    authorship = Authorship(repository, base, tree, changed)
    freshness = await Freshness.of(repository, tree, changed)
    contributions: list[Contribution] = []
    checks: dict[str, CommitCheck] = {}
    room = MOST_CHECKS
    for run, digest in islice(_receipts(runs, repository.top), MOST_RUNS):
        store = Store(runs.paths, Path(run.project), repository.runner, UndoSettings())
        authored = False
        with suppress(SnapshotError, OSError):
            authored = await authorship.includes(run, store)
            for each in run.checks[::-1][:room]:
                if each.tree and each.check not in checks:
                    room -= 1
                    if await freshness.holds(each.tree, store):
                        result = each.passed, each.exit_code, each.at
                        checks[each.check] = CommitCheck(
                            run.run_id, runs.redact(each.check), *result
                        )
        if authored or any(check.run_id == run.run_id for check in checks.values()):
            model = run.route.model
            model = Path(model).name if model.startswith(("/", "~")) else model
            contributions.append(Contribution(run.run_id, digest, model, authored))
    return Backing(contributions, list(checks.values()))


def _receipts(runs: Runs, top: Path) -> Iterator[tuple[RunReceipt, str]]:
    """The index only says where to look. Each receipt is verified."""
    trusted = trusted_signers(runs.paths).keys()
    for row in runs.sealed():
        if Path(row.project).is_relative_to(top):
            with suppress(BadReceiptError):
                receipt, signed = read_receipt(receipt_path(runs.paths, row.run_id))
                if trusted & signed.signers and receipt.project == row.project:
                    yield receipt, signed.digest
