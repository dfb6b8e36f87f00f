import asyncio
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import PNG

from quire.core.messages import Image
from quire.testing import call
from quire.workspace.lines import last_lines, next_lines, skip_lines

NUMBERS = "".join(f"{n}\n" for n in range(1, 3001))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (
            {"offset": 5, "limit": 2},
            "5\n6\n[read: 2/3000 lines shown (4B of 13.6KB) | next: offset=7]",
        ),
        ({"tail": 2}, "2999\n3000\n[read: 2/3000 lines shown (10B of 13.6KB)]"),
        ({"offset": 3001}, "The file has only 3000 lines. Use a smaller offset."),
    ],
)
async def test_part_of_a_file(rig, arguments, shown):
    rig.put({"f": NUMBERS})
    assert await rig.use("read", path="f", **arguments) == shown


@pytest.mark.parametrize("window", [4_096, 32_000, 1_000_000])
async def test_following_next_gives_every_line_once_within_the_cap(rig, window):
    content = "".join(f"{n:05} {'é' * 20}\n" for n in range(1500))
    rig.put({"f": content})
    pages, offset = [], 1
    while offset:
        (ended,) = await rig.play(call("read", path="f", offset=offset), window=window)
        observation = ended.details["observation"]
        assert observation["shownBytes"] <= min(50 * 1024, window * 0.6)
        assert "offloadPath" not in observation
        pages.append(ended.message.text.rpartition("[read:")[0])
        offset = int(observation.get("next", "=0").partition("=")[2])
    assert "".join(pages) == content


async def test_no_more_than_2000_lines_are_shown(rig):
    rig.put({"f": NUMBERS})
    assert (await rig.use("read", path="f", limit=5000)).endswith("next: offset=2001]")


async def test_both_ends_of_a_terabyte_log(rig):
    """The file is sparse. A read that scanned it would not finish."""
    with (rig.project / "log").open("wb") as log:
        log.write(b"step ok\n" * 2000)
        log.seek(2**40)
        log.write(b"\nresidual 9e9\nDIVERGED\n")
    tail = await rig.use("read", path="log", tail=2)
    assert tail == "residual 9e9\nDIVERGED\n[read: 2/2+ lines shown (22B of 1.0TB)]"
    assert (await rig.use("read", path="log", limit=1)).startswith("step ok\n[read: 1/1+ lines")


@pytest.mark.parametrize("length", [3_000, 100_000, 3_000_000])
@pytest.mark.parametrize("how", [{}, {"tail": 2}])
async def test_a_very_long_line_is_cut_in_the_middle(rig, length, how):
    rig.put({"f": "x" * length + "END\nnext\n"})
    line, after = (await rig.use("read", path="f", **how)).split("\n")[:2]
    assert len(line) <= 2000
    assert "cut …]" in line
    assert (line[-3:], after) == ("END", "next")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (b"", "f is empty."),
        (b"\xef\xbb\xbfa\r\nb", "a\nb"),
        (b"\xb5m", "\ufffdm"),
        (b"\x7fELF" + bytes(2044), "f is 2KB: an ELF program"),
        (b"\x01\x00\x02", "f is 3B: binary data that starts with 01 00 02."),
        (PNG, "f is 48B: an image (image/png). This model cannot see images."),
    ],
)
async def test_kinds_of_file(rig, content, shown):
    rig.put({"f": content})
    assert (await rig.use("read", path="f")).startswith(shown)


async def test_an_image_is_stored_once_and_passed_on(rig):
    rig.put({"plot.png": PNG})
    (ended,) = await rig.play(call("read", path="plot.png"), vision=True)
    (image,) = (block for block in ended.message.content if isinstance(block, Image))
    assert (rig.home / "state/blobs" / image.blob).read_bytes() == PNG


async def test_a_notebook_is_shown_as_cells(rig):
    outputs = [
        {"output_type": "stream", "text": ["4\n"]},
        {
            "output_type": "display_data",
            "data": {"image/png": "A" * 9999, "text/plain": "<Figure>"},
        },
        {"output_type": "error", "ename": "KeyError", "evalue": "'T'"},
    ]
    cells = [
        {"cell_type": "markdown", "source": "# Heat"},
        {"cell_type": "code", "source": ["x = 2\n", "print(x * x)"], "outputs": outputs},
    ]
    rig.put({"n.ipynb": json.dumps({"cells": cells}), "broken.ipynb": '{"cells": [1'})
    assert await rig.use("read", path="n.ipynb") == (
        "# %% cell 1 [markdown]\n# Heat\n\n# %% cell 2 [code]\nx = 2\nprint(x * x)\n"
        "# output:\n4\n# output:\n<Figure> [image/png]\n# output:\nKeyError: 'T'\n"
    )
    assert await rig.use("read", path="broken.ipynb") == '{"cells": [1'


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("read", {}),
        ("grep", {"pattern": "x"}),
        ("write", {"content": "x"}),
        ("edit", {"edits": [{"oldText": "a", "newText": "b"}]}),
    ],
)
async def test_a_named_pipe_is_refused(rig, tool, arguments):
    os.mkfifo(rig.project / "pipe")
    assert "named pipe" in await rig.use(tool, path="pipe", **arguments)


@pytest.mark.parametrize(
    ("path", "told"),
    [
        ("gone", "gone: No such file or directory."),
        (".", "is a folder. Use ls."),
        ("a\0b", "is not a possible path."),
        ("x" * 5000, "File name too long."),
    ],
    ids=["missing", "folder", "nul", "long"],
)
async def test_paths_that_cannot_be_read(rig, path, told):
    assert (await rig.use("read", path=path)).endswith(told)


@given(st.text("ab\né", max_size=40), st.integers(0, 9), st.integers(1, 9))
def test_pages_agree_with_splitting_the_whole_text(text, skip, count):
    async def page():
        file = io.BytesIO(text.encode())
        return await skip_lines(file, skip), await next_lines(file, count, 1000)

    lines = text.splitlines(keepends=True)
    skipped, got = asyncio.run(page())
    assert skipped == min(skip, len(lines))
    assert (got.lines, got.more) == (lines[skip : skip + count], len(lines) > skip + count)
    tail = last_lines(io.BytesIO(text.encode()), count, 1000)
    assert (tail.lines, tail.more) == (lines[-count:], len(lines) > count)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="there is no /proc")
async def test_the_tail_of_a_file_that_claims_to_be_empty(rig):
    assert "ctxt_switches" in await rig.use("read", path="/proc/self/status", tail=20)


async def test_a_guessed_name_is_answered_with_what_is_there_but_for_secrets(rig):
    rig.put({"src/moments.py": "", "src/id_rsa": "", "top": ""})
    told = await rig.use("read", path="src/data/variance.csv")
    assert told.endswith("No such file or directory. Nearby: src/moments.py.")
    assert (await rig.use("read", path="../gone")).endswith("No such file or directory.")
