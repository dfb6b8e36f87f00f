"""Rebuilding a worker's run from its receipt, which is all that a session keeps of it."""

from datetime import datetime

from quire.core.errors import QuireError
from quire.core.messages import Usage
from quire.core.work import WorkerRun
from quire.receipts.index import read_receipt, receipt_path
from quire.settings.paths import Paths


def load_past_run(paths: Paths, run: str) -> WorkerRun | None:
    """Return a run that has ended, or None if it has no readable receipt of a worker."""
    try:
        receipt, signed = read_receipt(receipt_path(paths, run))
    except QuireError:
        return None
    start, end = map(datetime.fromisoformat, (receipt.started_at, receipt.ended_at))
    if receipt.worker is None:
        return None
    return WorkerRun(
        id=run,
        commission=receipt.worker.commission,
        route=f"{receipt.route.target}/{receipt.route.model}",
        answer=receipt.output,
        tools=tuple(each.tool for each in receipt.tools for _ in range(each.count)),
        usage=Usage(receipt.tokens.prompt, receipt.tokens.output, estimated=receipt.cost_estimated),
        seconds=(end - start).total_seconds(),
        settlement=receipt.worker.settlement,
        digest=signed.digest,
    )
