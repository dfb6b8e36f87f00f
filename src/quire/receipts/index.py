"""The receipts on disk, and the index that lists them without reading each.

The index is only a cache. A row counts while its file's size and time are as it says.
"""

import os
from contextlib import suppress
from pathlib import Path

from quire.core.errors import describe_error
from quire.core.events import Verification
from quire.core.records import Record, to_json
from quire.core.text import one_line
from quire.receipts.envelope import MAX_BYTES, BadReceiptError, SignedStatement, open_envelope
from quire.receipts.receipt import ReceiptPart, RunOutcome, RunReceipt
from quire.settings.paths import Paths
from quire.storage.json_lines import append_line, read_records
from quire.storage.saving import save_atomically

FORMAT_VERSION = 1


class RunRow(ReceiptPart, frozen=True):
    """One run as a listing shows it. A run that is not sealed has no `digest`."""

    run_id: str
    session_id: str
    project: str
    started_at: str
    outcome: RunOutcome
    verification: Verification | None
    model: str
    tokens: int
    cost_usd: float | None
    task: str
    digest: str | None
    signers: tuple[str, ...]
    agent: str | None
    output_tokens: int
    ended_at: str
    cost_estimated: bool = False


class _IndexLine(Record, frozen=True):
    version: int
    stamp: tuple[int, int]
    row: RunRow


def row_of(receipt: RunReceipt, signed: SignedStatement | None) -> RunRow:
    return RunRow(
        run_id=receipt.run_id,
        session_id=receipt.lineage.session_id,
        project=receipt.project,
        started_at=receipt.started_at,
        outcome=receipt.outcome,
        verification=receipt.verification,
        model=f"{receipt.route.target}/{receipt.route.model}",
        tokens=receipt.tokens.total,
        cost_usd=receipt.cost_usd,
        task=one_line(receipt.task, 120),
        digest=signed.digest if signed else None,
        signers=signed.signers if signed else (),
        agent=receipt.worker.commission.agent if receipt.worker else None,
        output_tokens=receipt.tokens.output,
        ended_at=receipt.ended_at,
        cost_estimated=receipt.cost_estimated,
    )


def receipt_path(paths: Paths, run: str) -> Path:
    return paths.receipts / f"{run}.json"


def read_envelope(path: Path) -> SignedStatement:
    try:
        with path.open("rb") as file:
            return open_envelope(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadReceiptError(f"cannot be read ({describe_error(error)})") from None


def read_receipt(path: Path) -> tuple[RunReceipt, SignedStatement]:
    """Read a receipt that is stored under its run's id, or raise `BadReceiptError`."""
    signed = read_envelope(path)
    receipt = signed.read(RunReceipt)
    if receipt.run_id != path.stem:
        raise BadReceiptError(f"has been replaced by that of run {one_line(receipt.run_id, 40)}")
    return receipt, signed


def append_to_index(paths: Paths, row: RunRow) -> None:
    line = _IndexLine(FORMAT_VERSION, _stamp(receipt_path(paths, row.run_id).stat()), row)
    append_line(paths.run_index, to_json(line))


def sealed_runs(paths: Paths, faults: list[str]) -> list[RunRow]:
    """List valid receipts, newest first, and repair the index. Others are named in `faults`."""
    known = _read_index(paths)
    lines = {}
    for entry in os.scandir(paths.receipts) if paths.receipts.is_dir() else ():
        if (run := entry.name.removesuffix(".json")) == entry.name:
            continue
        try:
            stamp = _stamp(entry.stat(follow_symlinks=False))
            line = known.get(run)
            if line is None or line.stamp != stamp:
                line = _IndexLine(FORMAT_VERSION, stamp, row_of(*read_receipt(Path(entry))))
            lines[run] = line
        except BadReceiptError as error:
            faults.append(f"{entry.path} {error}.")
    if lines != known:
        with suppress(OSError):  # then it is rebuilt the next time too
            save_atomically(
                paths.run_index, b"".join(to_json(line) + b"\n" for line in lines.values())
            )
    return sorted((line.row for line in lines.values()), key=lambda r: r.started_at, reverse=True)


def _read_index(paths: Paths) -> dict[str, _IndexLine]:
    try:
        lines = read_records(paths.run_index, _IndexLine)
        return {line.row.run_id: line for line in lines if line.version == FORMAT_VERSION}
    except OSError:
        return {}


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_ctime_ns
