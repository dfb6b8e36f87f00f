"""A Makefile's variables, against what make itself makes of them."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import need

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
