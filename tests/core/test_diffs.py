"""Parsing a unified diff into numbered rows."""

from hypothesis import given
from hypothesis import strategies as st

from quire.core.diffs import diff_rows
from quire.workspace.editing import diff

LINES = st.lists(st.sampled_from(["a", "b c", "-- a/x", "++ b/x", "@@ -1 +1 @@", " ", ""]))


@given(LINES, LINES)
def test_each_row_has_the_number_of_its_line(old, new):
    before, after = ("".join(f"{line}\n" for line in lines) for lines in (old, new))
    rows = [row for row in diff_rows(diff(before, after)) if row.kind != "gap"]
    for row in rows:
        assert (before if row.kind == "removed" else after).split("\n")[row.number - 1] == row.text
    kinds = [row.kind for row in rows]
    assert kinds.count("added") - kinds.count("removed") == len(new) - len(old)


def test_changed_words_are_marked_in_lines_that_are_alike():
    rows = diff_rows(diff("tol = 1e-3  # loose\nx\n", "tol = 1e-6  # tight\nother\n"))
    marked = [[row.text[start:end] for start, end in row.marks] for row in rows]
    assert marked == [["3", "loose"], [], ["6", "tight"], []]
