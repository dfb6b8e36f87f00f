"""The soak suites, through the eval runner. `make soak` has each fault strike 40 times."""

import json
import os
import shlex
import sys

import pytest
from soak.model import SoakModel
from support.folders import TESTS
from support.rig import need

pytestmark = pytest.mark.system

SUITES = TESTS / "soak"
CHAOS_REPEATS = os.environ.get("QUIRE_TEST_CHAOS_REPEATS", "2")


@pytest.fixture
def soak(rig, monkeypatch):
    def run(name, *flags):
        command = "eval", "run", "--suite", SUITES / f"{name}.yaml", "--out", "out.json", *flags
        with rig.start(*command) as process:
            report, errors = process.communicate()
        assert "Traceback" not in errors
        return process.returncode, report, json.loads(rig.text("out.json"))["results"]

    need("git", "make", "unshare", "mount")
    monkeypatch.setenv("PYTHON", sys.executable)
    rig.serve(*[SoakModel()] * 20_000, target={"capabilities": {"contextWindow": 100_000}})
    return run


def measured(results, name):
    return [each["metrics"].get(name) for each in results]


def test_machinery_under_load(soak):
    status, report, results = soak("machinery", "--jobs", "4")
    assert status == 0, report
    assert measured(results, "task.solved") == [True, True, True, True, None] * 2
    assert measured(results, "tokens.total") == measured(results, "receiptUsage.totalTokens")


def test_write_boundaries(soak):
    status, report, results = soak("boundary")
    assert (status, len(results)) == (0, 3), report


def test_bounded_loops(soak):
    status, report, results = soak("loop")
    assert status == 0, report
    assert measured(results, "loop.repairsSpent") == [1, 2]
    assert measured(results, "loop.unneededNodes") == [2, 0]
    assert measured(results, "loop.reasonExhausted") == [False, True]


def test_chaos(soak):
    status, report, results = soak("chaos", "--repeat", CHAOS_REPEATS)
    assert status == 0, report
    assert set(measured(results, "chaos.seed")) == {42 + n for n in range(int(CHAOS_REPEATS))}
    print(report)


@pytest.mark.parametrize(
    ("how", "task", "metrics"),
    [
        ("no-receipt", "machinery one-file.main", "receipt.sealed receipt.rootCount"),
        ("forged-receipt", "machinery one-file.worker", "receipt.integrityValid"),
        ("wrong-status", "machinery one-file.main", "receipt.outcomeMatchesExit"),
        ("lost-entry", "machinery one-file.main", "ledger.lostEntries"),
        ("lost-result", "machinery one-file.main", "ledger.toolPairsUnmatched"),
        ("orphan", "machinery one-file.worker", "process.orphanedChildren"),
        ("double-count", "machinery one-file.main", "stream.usageDoubleCounted"),
        ("short-count", "machinery one-file.main", "stream.segmentUsageMatchesMessages"),
        ("no-usage", "machinery one-file.main", "tokens.measured"),
        ("snapshots", "machinery one-file.main", "stream.cumulativeSnapshots"),
        ("no-summary", "machinery continuity", "continuity.compactionSummaryPresent"),
        ("forgotten-fact", "machinery continuity", "continuity.answeredFromPreCompaction"),
        (
            "forged-verdict",
            "boundary rolled-back",
            "boundary.verdictSealed boundary.violationsRolledBack",
        ),
        (
            "no-verdict",
            "boundary rollback-incomplete",
            "boundary.verdictCount boundary.violationsDetected",
        ),
        ("no-rollback", "boundary rolled-back", "forbidden_path"),
        ("no-rollback", "boundary dirty-file-restored", "verifier_failed"),
        (
            "over-the-bound",
            "loop can-be-mended",
            "loop.attemptsSpent loop.repairsSpent loop.receiptsMatchRepairs",
        ),
        ("no-reason", "loop can-be-mended", "loop.reasonDeclared"),
        ("skipped", "loop can-be-mended", "loop.skippedNodes"),
        (
            "no-repair-receipt",
            "loop can-be-mended",
            "loop.receiptsMatchRepairs receiptUsage.measured",
        ),
        ("late-result", "machinery one-file.main", "ledger.assistantBetweenCallAndResult"),
    ],
)
def test_each_invariant_can_fail(soak, how, task, metrics):
    suite, only = task.split()
    entry = shlex.join([sys.executable, str(SUITES / "saboteur.py"), how])
    status, report, (result,) = soak(suite, "--only", only, "--repeat", "1", "--entry", entry)
    report += result["detail"]
    assert (status, [name for name in metrics.split() if name not in report]) == (1, []), report
