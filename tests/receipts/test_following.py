"""Reading a run while it goes on, so that its end has little left to read."""

import pytest

from quire.agent.receipt_writer import CALLS_BETWEEN_READS
from quire.receipts.divergence import diverged_fields
from quire.receipts.open_runs import FORMAT_VERSION, OpenRun
from quire.receipts.redaction import ReceiptRedactor
from quire.receipts.sealing import Sealer
from quire.settings.paths import Paths
from quire.testing import call

pytestmark = pytest.mark.system


def open_run(receipt):
    part = receipt["ledger"]
    return OpenRun(FORMAT_VERSION, receipt["runId"], part["path"], part["start"], "")


async def test_a_long_runs_receipt_is_the_one_that_its_whole_ledger_gives(rig):
    names = [f"m{n}" for n in range(2 * CALLS_BETWEEN_READS + 3)]
    rig.put(dict.fromkeys(names[1:], "x"))
    await rig.play(*(call("read", path=name) for name in names))
    (receipt,) = rig.receipts
    assert receipt["tools"][0]["count"] == len(names)
    assert diverged_fields(Paths.from_environment(), rig.receipt_file(receipt["runId"])) == []
    rig.quire("receipt", "verify")


async def test_a_draft_is_the_same_wherever_the_reading_paused(rig):
    await rig.play(call("ls"), call("read", path="gone"))
    paths, run, redact = Paths.from_environment(), open_run(rig.receipts[0]), ReceiptRedactor()
    whole, steps = Sealer(paths).draft(run, redact)
    size = rig.ledger.stat().st_size
    for limit in (*range(run.offset, size, 97), size):
        sealer = Sealer(paths)
        sealer.follow(run, limit // 2)
        sealer.follow(run, limit)
        receipt, followed = sealer.draft(run, redact)
        assert (receipt, list(followed)) == (whole, list(steps))


async def test_a_change_to_what_was_already_read_is_not_signed(rig):
    await rig.play(call("read", path="the-original-name"))
    paths, run = Paths.from_environment(), open_run(signed := rig.receipts[0])
    sealer = Sealer(paths)
    sealer.follow(run, rig.ledger.stat().st_size)
    rig.ledger.write_bytes(rig.ledger.read_bytes().replace(b"original", b"replaced"))
    receipt, _ = sealer.draft(run, ReceiptRedactor())
    assert receipt.ledger.sha256 == signed["ledger"]["sha256"]
