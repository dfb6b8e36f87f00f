"""The table of programs, and the advice with which a run ends."""

import os
import re
import subprocess
import sys

import pytest
from support.folders import TESTS
from support.programs import TABLE, advice
from support.rig import need


def test_every_program_that_a_test_needs_is_in_the_table():
    text = "".join(path.read_text() for path in TESTS.rglob("*.py"))
    needed = re.findall(r'"([\w+-]+)"', " ".join(re.findall(r"\bneed\((.*)\)", text)))
    assert set(needed) <= {line.partition(" ")[0] for line in TABLE.read_text().splitlines()}


def test_the_advice_names_each_package_once():
    reasons = ["Skipped: not installed: mpif90 mpiexec", "Skipped: not installed: llama-server"]
    assert advice([*reasons, "Skipped: private hosts need root"])[1:] == [
        "  micromamba install -c conda-forge 'llama.cpp=*=cpu*'",
        "  sudo apt-get install libopenmpi-dev openmpi-bin",
    ]
    assert advice(["Skipped: private hosts need root"]) == []


def test_with_ripgrep():
    need("rg")


@pytest.mark.parametrize(("in_ci", "status"), [("", 0), ("1", 1)])
def test_a_missing_program_skips_with_advice_but_fails_in_ci(tmp_path, in_ci, status):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, f"--basetemp={tmp_path}/inner", f"{__file__}::test_with_ripgrep"],
        env=os.environ | {"PATH": str(tmp_path), "QUIRE_TEST_NO_SKIPS": in_ci},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert ("sudo apt-get install ripgrep" in done.stdout) == (not in_ci)
