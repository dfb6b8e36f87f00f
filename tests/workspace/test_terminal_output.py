"""Output is shown as a terminal would leave it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.workspace.capture import decode_output


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\r  0%\r 50%#\r100%##\ndone\n", "100%##\ndone\n"),
        ("long text\rshort", "shorttext"),
        ("long text\r\x1b[Kshort", "short"),
        ("long text\x1b[2K\x1b[1Gshort", "short"),
        ("frame\r", "frame"),
        ("a\r\nb\r\r\n", "a\nb\n"),
        ("wait |\b/\b-\bok\n", "wait ok\n"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2\n"),
        ("epoch 1\n\rstep 1\x1b[A\n\rstep 2\x1b[A\repoch 2", "epoch 2\nstep 2"),
        ("\x1b[?25l\x1b[1;31mred\x1b[m\x1b(B\x1b[?25h", "red"),
        ("\x1b]8;;https://a\x1b\\link\x1b]8;;\x07", "link"),
        ("\x1b[01m\x1b[Ka.c:1:\x1b[m\x1b[K error\n", "a.c:1: error\n"),
        ("\x1b[9Atop", "top"),
    ],
)
def test_what_a_terminal_leaves(written, shown):
    assert decode_output(written.encode()) == shown


@given(st.lists(st.lists(st.text("ab #%", min_size=1), min_size=1)))
def test_a_line_that_is_erased_for_each_frame_ends_as_its_last(bars):
    written = "".join("".join(f"\r\x1b[K{frame}" for frame in bar) + "\n" for bar in bars)
    assert decode_output(written.encode()) == "".join(f"{bar[-1]}\n" for bar in bars)
