"""Read access to every run of this installation, sealed or not."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.ledger.entries import TurnOpened
from quire.ledger.reader import LedgerReader
from quire.ledger.store import SessionStore
from quire.receipts.activity import RunSteps
from quire.receipts.index import RunRow, receipt_path, row_of, sealed_runs
from quire.receipts.ledger_span import LedgerSpan
from quire.receipts.open_runs import OpenRun, open_runs
from quire.receipts.receipt import RunReceipt
from quire.receipts.redaction import ReceiptRedactor, configured_keys
from quire.receipts.sealing import Sealer
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry
from quire.settings.project_root import project_folders


class RunArchive:
    """All runs on this machine. Opening it seals killed runs, and `faults` lists what it skips."""

    def __init__(self, paths: Paths) -> None:
        keys = configured_keys(paths)
        self.paths = paths
        self.redact = ReceiptRedactor(keys)
        self._sealer = Sealer(paths)
        self.faults = self._sealer.seal(keys)

    def sealed_rows(self) -> list[RunRow]:
        return sealed_runs(self.paths, self.faults)

    def unsealed_runs(self) -> list[tuple[RunReceipt, RunSteps]]:
        """Return what each run that has no receipt yet has done so far."""
        return list(filter(None, map(self.draft, open_runs(self.paths, []))))

    def draft(self, run: OpenRun) -> tuple[RunReceipt, RunSteps] | None:
        """Return what a run has done so far, if its ledger can be read."""
        with suppress(QuireError, OSError):  # sealing it will say why
            if drafted := self._sealer.draft(run, self.redact):
                receipt, steps = drafted
                outcome = receipt.outcome if steps.closed else "running"
                return replace(receipt, outcome=outcome), steps
        return None

    def rows(self) -> list[RunRow]:
        """List all runs, newest first."""
        unsealed = {receipt.run_id: row_of(receipt, None) for receipt, _ in self.unsealed_runs()}
        every = unsealed | {row.run_id: row for row in self.sealed_rows()}
        return sorted(every.values(), key=lambda row: row.started_at, reverse=True)

    def find(self, name: str) -> Path:
        """Return the receipt whose run id is or starts with `name`."""
        start = name.strip().lower()
        every = self.paths.receipts.glob("*.json")
        found = [path for path in every if start and path.stem.startswith(start)]
        if len(found) == 1:
            return found[0]
        if start and not found and any(r.id.startswith(start) for r in open_runs(self.paths, [])):
            raise UsageError(
                f"Run {start} has not ended. `quire trace tail {start} -f` follows it."
            )
        fits = "fits several receipts" if found else "names no run's receipt"
        raise UsageError(
            f"`{name}` {fits}. `quire receipt list --all` lists them, and "
            "`quire receipt verify --commit` takes a commit."
        )

    def newest(self, folder: Path) -> Path:
        """Return the newest receipt of a folder's project, or a damaged one that may be newer."""
        present = list(self.paths.receipts.glob("*.json"))  # first, as others may be sealing
        rows = self.sealed_rows()
        newest = runs_in_project(self.paths, rows, folder)[:1]
        own = [receipt_path(self.paths, row.run_id) for row in newest]
        valid = {row.run_id for row in rows}
        damaged = [path for path in present if path.stem not in valid]
        if not (own or damaged):
            raise UsageError("No run here has a receipt. `quire receipt list --all` lists others.")
        return max(own + damaged, key=lambda path: path.lstat().st_mtime_ns)


def runs_in_project(paths: Paths, rows: list[RunRow], root: Path) -> list[RunRow]:
    """Choose a project's runs, wherever it was then.

    A folder that has none, and is not the top of a repository, takes those of the nearest above it.
    """
    registry = ProjectRegistry(paths.state)
    places = [registry.locate(row.project, row.started_at) for row in rows]
    wanted = set(project_folders(paths.state, root))
    if wanted.isdisjoint(places) and not (root / ".git").exists():
        wanted = set(islice(filter(set(places).__contains__, root.parents), 1))
    return [row for row, place in zip(rows, places, strict=True) if place in wanted]


def span_of(paths: Paths, receipt: RunReceipt) -> LedgerSpan | None:
    """Return a run's entries, if its session is on this machine and can be read."""
    part = receipt.ledger
    with suppress(OSError, QuireError):
        return LedgerSpan(paths.sessions / part.path, part.start, part.end)
    return None


def receipts_of_session(runs: RunArchive, name: str) -> tuple[str, list[Path]]:
    """Return a session's id and its receipts. Its ledger names those that are damaged, too."""
    ledger = LedgerReader(SessionStore(runs.paths.sessions).find(name))
    opened = (e.run for e in ledger.every_entry() if isinstance(e, TurnOpened))
    unsealed = {receipt.run_id for receipt, _ in runs.unsealed_runs()}
    if found := [receipt_path(runs.paths, run) for run in opened if run not in unsealed]:
        return ledger.header.id, found
    raise UsageError(f"Session {ledger.header.id} has no run that has ended yet.")
