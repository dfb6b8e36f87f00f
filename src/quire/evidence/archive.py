"""Every run of this installation, for those who read about runs rather than make one."""

from contextlib import suppress

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.evidence.activity import Activity
from quire.evidence.index import RunRow, row_of, sealed_runs
from quire.evidence.receipt import RunReceipt
from quire.evidence.redaction import Redactor
from quire.evidence.running import open_runs
from quire.evidence.sealing import Sealer
from quire.evidence.span import Span
from quire.models.keys import every_key
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Target


class Runs:
    """Making one seals what killed runs have left. `faults` names what had to be passed over."""

    def __init__(self, paths: Paths) -> None:
        targets: list[Target] = []
        with suppress(QuireError):  # a slip in the settings must hide no receipt
            targets = load_configuration(paths, paths.config).settings.targets
        keys = every_key(targets, paths)
        self.paths, self.redact, self._sealer = paths, Redactor(keys), Sealer(paths)
        self.faults = self._sealer.seal(keys)

    def sealed(self) -> list[RunRow]:
        return sealed_runs(self.paths, self.faults)

    def unsealed(self) -> list[tuple[RunReceipt, Activity]]:
        """Return what each run that has no receipt yet has done so far."""
        found = []
        for run in open_runs(self.paths, []):
            with suppress(QuireError, OSError):  # sealing it will say why
                if drafted := self._sealer.draft(run, self.redact):
                    receipt, activity = drafted
                    outcome = receipt.outcome if activity.closed else "running"
                    found.append((replace(receipt, outcome=outcome), activity))
        return found

    def rows(self) -> list[RunRow]:
        """List them all, newest first."""
        unsealed = {receipt.run_id: row_of(receipt, None) for receipt, _ in self.unsealed()}
        every = unsealed | {row.run_id: row for row in self.sealed()}
        return sorted(every.values(), key=lambda row: row.started_at, reverse=True)


def span_of(paths: Paths, receipt: RunReceipt) -> Span | None:
    """Return a run's entries, if its session is on this machine and can be read."""
    part = receipt.ledger
    with suppress(OSError, QuireError):
        return Span(paths.sessions / part.path, part.start, part.end)
    return None
