"""A few dozen runs with a fault in saving, undoing or redoing. `make soak` makes 2,000."""

import os
import subprocess
import sys

import pytest
from soak.fault_injection import FAULTS
from support.folders import TESTS
from support.rig import need

pytestmark = pytest.mark.system

RUNS = 9


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_lost_to_a_fault(fault, tmp_path):
    need("git", "unshare", "mount")
    seed = 100 * FAULTS.index(fault)
    options = "--fault", fault, "--runs", str(RUNS), "--seed", str(seed)
    result = subprocess.run(
        [sys.executable, "-m", "soak.undo_faults", *options],
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(TESTS), "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert f"{RUNS} runs, 0 failed." in result.stdout.splitlines()
