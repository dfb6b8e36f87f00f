"""Logs of programs that discovery does not run. test_checks.py covers those that it does."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import need

from quire.core.text import KB, MB, escape_controls
from quire.project.diagnosis import diagnose

ERRORS = [
    "a.cpp:3:5: error: no member named 'x'\n  p.x = 1;\n    ^",
    'k.cu(4): error: identifier "n" is undefined\n      y[i] = n;\n             ^',
    "m.f90(7): error #6404: This name does not have a type.   [X]\n  x = 1\n--^",
    "forrtl: severe (174): SIGSEGV, segmentation fault occurred",
    "ld.lld: error: undefined symbol: dgemm_\n>>> referenced by a.c:3",
    "/usr/bin/ld: cannot find -llapack: No such file or directory",
    "ninja: error: 'a.c', needed by 'a.o', missing and no known rule to make it",
    "a.ts(2,1): error TS2304: Cannot find name 'x'.",
    "a.py:1:1: F401 'os' imported but unused",
    'a.py:3: error: Name "x" is not defined  [name-defined]',
    "  ● sums › adds\n    Expected: 3\n    Received: 4",
    "a.cc:9: Failure\nExpected equality of these values:\n  steps",
    "misc_tests.c:173:checks_the_type:FAIL: Expected FALSE Was TRUE",
    "make: ifx: No such file or directory",
    "*** An error occurred in MPI_Init\n*** on a NULL communicator",
    "[a:07] *** An error occurred in MPI_Send\n[a:07] *** MPI_ERR_RANK: invalid rank",
    "Abort(6) on node 0 (rank 0 in comm 0): Fatal error in internal_Send: Invalid rank\n"
    "internal_Send(78).: Invalid rank has value 9",
    "MPICH ERROR [Rank 1] [a] - Abort(6) (rank 1 in comm 0): Fatal error in PMPI_Recv: Invalid tag",
    "srun: error: a: task 1: Segmentation fault",
    "slurmstepd: error: *** STEP 5.4 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
]
NOISE = [
    "srun: error: a: tasks 0-3,6: Exited with exit code 1",
    "srun: error: b: task 4: Killed",
    "slurmstepd-a: error: *** STEP 5.4 ON a CANCELLED AT 2026-01-01T00:00:00 ***",
    "a.c:1:2: warning: unused variable 'error'",
    "a.f90:1:2:\n\n    1 | x\n      | 1\nWarning: Unused variable",
    "make[2]: *** [Makefile:9: all] Error 2",
    "collect2: error: ld returned 1 exit status",
    "FAILED: a.o",
    "misc_tests.c:170:fails_on_null:PASS",
    "[ 50%] Building C object error.c.o",
]


def output(rig, *command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=rig.project, **pipes).stdout


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_is_picked_out_once_whatever_its_colour_and_line_ends(error):
    log = "\n".join([*NOISE, f"\x1b[1m{error}\x1b[0m", *NOISE[::-1]] * 2).replace("\n", "\r\n")
    assert diagnose(log).errors == (error,)


def test_a_traceback_keeps_its_end_and_numpys_message(rig):
    source = "import numpy.testing as t\ndef f(n):\n    f(n-1) if n else t.assert_allclose(1, 2)\n"
    rig.put({"a.py": source + "f(9)\n"})
    (error,) = diagnose(output(rig, sys.executable, "a.py")).errors
    assert 'a.py", line 3' in error
    assert "Not equal to tolerance" in error


def test_unittest(rig):
    source = "import unittest\nclass T(unittest.TestCase):\n  def test_a(s): s.assertEqual(1, 2)\n"
    rig.put({"test_a.py": source})
    found = diagnose(output(rig, sys.executable, "-m", "unittest"))
    assert found.failed_tests == ("test_a (test_a.T.test_a)",)
    assert found.errors[0].endswith("AssertionError: 1 != 2")
    assert found.tally.endswith("FAILED (failures=1)")


@pytest.mark.system
def test_a_sanitizer(rig):
    need("gcc")
    rig.put({"a.c": "int main(void) {\n  int *p = __builtin_malloc(4);\n  return p[2];\n}\n"})
    output(rig, "gcc", "-g", "-fsanitize=address", "a.c")
    (error,) = diagnose(output(rig, "./a.out")).errors
    assert "heap-buffer-overflow" in error
    assert "a.c:3" in error


def test_a_long_failed_run_shows_its_own_error_or_else_its_end():
    head, steps = "1/1 Test #1: drift ....***Failed  0.1 sec\n", "step\n" * 99
    assert diagnose(head + "ERROR STOP 3\n" + steps).errors == (head + "ERROR STOP 3",)
    assert diagnose(head + steps + "diverged\n").errors[0].endswith("step\ndiverged")


def test_the_tail_is_shown_only_when_nothing_is_recognised():
    assert diagnose("step\n" * 99 + "diverged\n").text.endswith("step\ndiverged")
    assert diagnose("step\n3 passed in 0.1s\n").text == "3 passed in 0.1s"


def test_slurms_word_that_tasks_failed_does_not_hide_what_they_said():
    log = "Num processors must be a cube\nsrun: error: a: tasks 0-1: Exited with exit code 255\n"
    assert "must be a cube" in diagnose(log).text


def test_the_first_errors_are_kept_and_the_rest_counted():
    log = "".join(f"a.c:{n}:1: error: {'é' * 999}\n--- FAIL: Test{n}\n" for n in range(500))
    found = diagnose(log)
    assert found.errors[0].startswith("a.c:0:1")
    assert len(found.failed_tests) == 500
    assert found.text.endswith("[495 more errors left out]")
    assert len(found.text.encode()) < 5.5 * KB


@pytest.mark.parametrize("filler", [" ", "a:1:", "\x1b[", "a.f90:1:1:\n\n", " x\n"])
def test_an_error_is_found_after_a_flood(filler):
    log = filler * (MB // 4 // len(filler)) + "\nend\n" + ERRORS[0]
    assert diagnose(log).errors == (ERRORS[0],)


@given(st.lists(st.sampled_from(ERRORS + NOISE) | st.text()))
def test_any_log_gives_a_short_printable_text_without_repeats(parts):
    found = diagnose("\n".join(parts))
    assert len(found.text.encode()) < 5.5 * KB
    assert escape_controls(found.text) == found.text
    assert len(set(found.errors)) == len(found.errors)
    assert found.errors or not set(parts) & set(ERRORS)
