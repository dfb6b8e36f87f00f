"""Comparing what two runs left: results count, and a program's own timings do not."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.project.compare.outputs import RunOutputs, compare_runs
from quire.project.compare.plan import ComparisonPlan, ShellStep
from quire.project.compare.request import ComparisonRequest
from quire.project.compare.shell import Measurement
from quire.project.validation.contract import Artifact, Tolerances

NOON = 1_800_014_400  # UTC
HYDRO = """Final Origin Energy =  {}
Elapsed time         = {:10.2g} (s)
Grind time (us/z/c)  = {} (per dom)  ( {} overall)
FOM                  = {} (z/s)
"""


def finding(old, new, old_again=None, *, name="log", artifact=None, redact=str, **request):
    """Compare a run of 2 s with one of 1 s."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()

        def run(number, content, seconds):
            path = folder / f"{number}-{name}"
            if isinstance(content, np.ndarray):
                np.save(path, content)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
            return RunOutputs(Measurement(0, "", NOON, seconds), folder, {name: path})

        declared = {name: artifact} if artifact else {}
        step = ShellStep("", folder)
        plan = ComparisonPlan(
            ComparisonRequest(**request), folder, (), step, (), declared, "", redact
        )
        repeats = old_again and run(2, old_again, 2), None
        return compare_runs(plan, run(0, old, 2), run(1, new, 1), repeats)[0]


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        (HYDRO.format(2.5, 1.9, 3.1, 1.91, 322), HYDRO.format(2.5, 0.9, 1.5, 0.93, 666),
         HYDRO.format(2.5, 1.9, 3.2, 1.94, 312)),
        ("E = 1.5, took 1.9 s", "E = 1.5, took 900 ms", None),
        ("E = 1.5\nTime: 1.9s", "E = 1.5\nTime: 0.9s", None),
        ("E = 1.5 (0.21 s)", "E = 1.5 (0.10 s)", "E = 1.5 (0.22 s)"),
        ("E = 1.5 at 2027-01-15T12:00:00", "E = 1.5 at 2027-01-15T12:00:01", None),
        ("step,E,wall_s\n1,1.5,0.2", "step,E,wall_s\n1,1.5,0.1", None),
        ("# job x7\n1.5", "# job y8\n1.5", "# job z9\n1.5"),
        ("12.3 GFLOPS, E = 1.5", "24.1 GFLOPS, E = 1.5", None),
        ("E = 1.5 elapsed time 1.9", "E = 1.5 elapsed time 0.9", None),
        ("Elapsed: 1.91234 s\n1", "Elapsed: 0.91234 s\n1", "Elapsed: 1.92345 s\n1"),
        ("# E=1.5, id=7", "# E=1.5, id=8", "# E=1.5, id=9"),
        ("u = 1.50\n", "\ufeffu =  1.5D0\r\n\r\n", None),
    ],
)  # fmt: skip
def test_timings_and_layout_do_not_count(old, new, again):
    found = finding(old, new, again)
    assert (found.matches, found.is_compared) == (True, True), found.detail


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        ("took 1.9 s, E = 1.5", "took 0.9 s, E = 1.6", "took 1.8 s, E = 1.5"),
        ("time = 0.1 E = 1.5", "time = 0.1 E = 1.6", "time = 0.1 E = 1.7"),
        ("12.3 GFLOPS, residual = 1e-9", "12.3 GFLOPS, residual = 1e-3", None),
        ("100 it/s loss 0.5\n1", "100 it/s loss 0.7\n1", None),
        ("E = 1.5 steps/s 300\n1", "E = 1.6 steps/s 300\n1", None),
        ("0.5 s elapsed, E = 0.7", "0.5 s elapsed, E = 0.8", None),
        ("1\ncollapse time = 0.9 s", "1\ncollapse time = 0.8 s", None),
        ("1\nelapsed = 0.123456", "1\nelapsed = 0.123999", "1\nelapsed = 0.123456"),
        ("n E elapsed\n1 2 0.1\nmass 0.5", "n E elapsed\n1 2 0.1\nmass 0.6", None),
        ("# E = 1.5, id 7\n1", "# E = 1.6, id 8\n1", "# E = 1.5, id 9\n1"),
        (b"\1 \2", b"\1\t\2", None),
        ("Elapsed time = 100", "Elapsed time = 50", None),
        ("simulated time = 1.9 s", "simulated time = 0.9 s", None),
        ("time step = 0.001 s", "time step = 0.002 s", None),
        ("wall shear = 0.5", "wall shear = 0.6", None),
        ("T_wall = 0.5", "T_wall = 0.6", None),
        ("t,E\n0.1,1.5", "t,E\n0.2,1.5", None),
        ("peak at 03:10:00", "peak at 03:20:00", None),
        ("Converged\n1.5", "Diverged\n1.5", None),
        ("! total energy = -15.8", "! total energy = -15.9", None),
        ("1;-0,75", "1;0,75", None),
        ("1;1,05", "1;1,5", None),
        ("1\n2", "1", None),
        ("3.14159265358979323846", "3.14159265358979323847", None),
        (b"\0\1", b"\0\2", None),
    ],
)
def test_a_changed_result_counts(old, new, again):
    assert not finding(old, new, again).matches


@pytest.mark.parametrize(("old", "new"), [("", ""), ("Go\nElapsed: 1.9 s", "Go\nElapsed: 0.9 s")])
def test_timings_alone_are_nothing_to_compare(old, new):
    assert not finding(old, new).is_compared


def test_the_worst_difference_is_shown_within_the_tolerance_and_beyond():
    old, new = "a = 1.0\nb = 2.0\nc = 3", "a = 1.001\nb = 2.1\nc = 3"
    worst = "worst at line 2, `b`: 2.1 where the base has 2.0"
    assert f"2 of 3, {worst}" in finding(old, new).detail
    assert f"within tolerance, {worst}" in finding(old, new, relative=0.1).detail
    assert finding(old, new, ignore=("^[ab] ",)).matches


def test_a_secret_is_hidden_before_its_line_is_cut_short():
    secret = "hunter" * 30
    old, new = (
        f"{secret} 1\n{secret} a\n{secret} took 1 s",
        f"{secret} 2\n{secret} b\n{secret} took 1 s",
    )
    assert "hunter" not in repr(finding(old, new, redact=lambda text: text.replace(secret, "?")))


def test_arrays_are_read_with_the_contracts_tolerances():
    loose = Artifact("u.npy", numerical_tolerances=Tolerances(relative=0.1))
    arrays = np.array([1.0, 2.0]), np.array([1.0, 2.1])
    assert not finding(*arrays, name="u.npy").matches
    found = finding(*arrays, name="u.npy", artifact=loose)
    assert found.matches
    assert "worst at index [1]: 2.1 where the base has 2.0" in found.detail


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=6), st.sampled_from(" ,;\n"), st.data())
def test_changing_any_one_value_is_seen(values, gap, data):
    changed = list(values)
    changed[data.draw(st.integers(0, len(values) - 1))] += 1
    old, new = ("took 0.5 s, u: " + gap.join(map(repr, each)) for each in (values, changed))
    assert finding(old, old).matches
    assert not finding(old, new, absolute=0.5).matches
