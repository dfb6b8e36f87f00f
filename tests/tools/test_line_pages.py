"""Pages of lines, against a reading of one line at a time."""

import io

from hypothesis import given
from hypothesis import strategies as st

from quire.core.text import byte_length, clip_line
from quire.workspace.lines import next_lines

BITS = [b"a", b"\n", b"\r\n", b"\r", b"\x0c", "\u00e9".encode(), b"\xff", b"x" * 78]


@given(st.lists(st.sampled_from(BITS), max_size=30), st.integers(1, 9), st.integers(0, 300))
async def test_a_page_has_the_lines_that_fit(bits, count, budget):
    data = b"".join(bits)
    texts = [raw.decode(errors="replace").replace("\r\n", "\n") for raw in io.BytesIO(data)]
    lines = [clip_line(text, max(80, budget)) for text in texts]
    fit = [each for n, each in enumerate(lines) if byte_length("".join(lines[: n + 1])) <= budget]
    expected = (fit or lines[:1])[:count]
    page = await next_lines(io.BytesIO(data), count, budget)
    assert (page.lines, page.more) == (expected, len(expected) < len(lines))
