"""A Makefile's variables, against what make itself makes of them."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import need

from quire.project.evidence.recipes import calls_in_recipe
from quire.project.evidence.variables import selecting_variables
from quire.project.makefile import Makefile


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A = x # why\nA += $(B)\nB := y \\\n z", "x y   z"),
        ("", ""),
        ("quick: A = x", "$(A)"),
        ("A = x\nifdef FULL\nA += y\nendif", "$(A)"),
        ("ifdef FULL\nendif\nA = x", "x"),
        ("A := x $(B)\nB = y", "$(A)"),
        ("A = x\nA = y", "$(A)"),
        ("A != echo x", "$(A)"),
        ("define A\nx\nendef", "$(A)"),
        ("include more.mk\nA ?= x", "$(A)"),
        ("A = x\n-include more.mk", "$(A)"),
        ("-include more.mk\nA = x", "x"),
        ("A = $(A)", "$(A)"),
    ],
)
def test_a_value_that_is_not_certain_stays_a_reference(text, value):
    assert Makefile(text).expand("$(A)") == value


@pytest.mark.system
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from("ABC"), st.sampled_from(["=", ":=", "?=", "+="]), st.booleans()),
        max_size=5,
    )
)
def test_a_value_that_is_given_is_the_one_that_make_gives(assignments):
    need("make")
    later = {"A": "$(B)", "B": "${C}", "C": ""}
    lines = [f"{v} {sign} w{n} {later[v] * uses}" for n, (v, sign, uses) in enumerate(assignments)]
    text = "\n".join([*lines, "t:", "\t@echo $(A)"])
    made = subprocess.run(
        ["make", "--no-print-directory", "-f", "-"],
        input=text,
        capture_output=True,
        text=True,
        check=True,
    )
    ours = Makefile(text).expand("$(A)")
    assert "$" in ours or made.stdout.split() == ours.split()


@pytest.mark.parametrize("line", ["include mk/a.mk", "-include $(wildcard mk/*.mk)"])
def test_a_filter_that_an_included_file_exports_reaches_the_runner(tmp_path, line):
    (tmp_path / "mk").mkdir()
    (tmp_path / "mk/a.mk").write_text("include b.mk\n")
    (tmp_path / "b.mk").write_text("include mk/a.mk\nexport PYTEST_ADDOPTS = -k quick\n")
    (tmp_path / "Makefile").write_text(f"{line}\ntest:\n\tpytest\n")
    (call,) = calls_in_recipe(tmp_path, "test")
    assert selecting_variables(call.variables, call.system) == ["PYTEST_ADDOPTS"]


@pytest.mark.parametrize(
    ("recipe", "systems"), [("fpm test", ["fpm"]), ("if which fpm; then fpm test; fi", [])]
)
def test_a_runner_with_no_tally_counts_only_if_it_is_sure_to_run(tmp_path, recipe, systems):
    (tmp_path / "Makefile").write_text(f"test:\n\t{recipe}\n")
    assert [call.system for call in calls_in_recipe(tmp_path, "test")] == systems
