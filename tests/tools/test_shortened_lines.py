"""No tool loses text that the model saw only in shortened form."""

import re

import pytest

from quire.core.text import clip_line
from quire.testing import call

LINE = "TABLE = " + ", ".join(f"{n / 7:.6f}" for n in range(600))
TEXT = f"ORDER = 3\n{LINE}\n"
SHORT = clip_line(f"{LINE}\n", 2_000).rstrip("\n")
READ = call("read", path="f.txt")


def write(content, path="f.txt"):
    return call("write", path=path, content=content)


def patch(*lines):
    return call("apply_patch", patch="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))


LOSSES = {
    "write back": write(f"ORDER = 4\n{SHORT}\n"),
    "write without the mark": write(re.sub(r"\[….*…\]", "", f"ORDER = 4\n{SHORT}\n")),
    "write without the line": write("ORDER = 4\n"),
    "write a copy": write(f"{SHORT}\n", "copy.txt"),
    "artifact": call("artifact", kind="report", path="f.txt", content="ORDER = 4\n"),
    "edit from": call("edit", path="f.txt", edits=[{"oldText": SHORT, "newText": "TABLE = 1"}]),
    "edit to": call("edit", path="f.txt", edits=[{"oldText": "ORDER = 3", "newText": SHORT}]),
    "add": patch("*** Add File: f.txt", "+ORDER = 4", f"+{SHORT}"),
    "delete and add": patch("*** Delete File: f.txt", "*** Add File: f.txt", "+ORDER = 4"),
    "update": patch("*** Update File: f.txt", "@@", f"-{SHORT}", f"+{SHORT}, 1"),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
async def test_a_shortened_line_is_not_lost_and_the_error_says_how_to_see_it(rig, loss):
    rig.put({"f.txt": TEXT})
    shown, refused = await rig.play(READ, loss)
    assert 'whole: offset=2, options={"column":1}]' in shown.message.text
    assert '"column":1' in refused.message.text
    assert rig.text("f.txt") == TEXT
    assert not (rig.project / "copy.txt").exists()


async def test_a_line_that_grep_shortened_is_not_lost(rig):
    rig.put({"f.txt": TEXT})
    grep = call("grep", pattern="85.571429")
    (found,) = await rig.play(grep)
    copied = write(found.message.text.removeprefix("f.txt:2: "), "copy.txt")
    ended = await rig.play(grep, LOSSES["delete and add"], copied)
    assert [each.outcome for each in ended] == ["ok", "error", "error"]


async def test_a_line_that_a_small_window_shortened_is_not_lost(rig):
    rig.put({"f.txt": "é" * 1_900 + "\n", "g.txt": "x\n" * 3_000})
    reads = sum((call("read", path="g.txt", offset=n) for n in range(1, 7)), READ)
    ended = await rig.play(reads, write("é\n"), window=16_000)
    assert "not seen all of line 1" in ended[-1].message.text


@pytest.mark.system
async def test_a_command_whose_output_was_cut_does_not_count_as_reading(rig):
    rig.put({"f.txt": "line\n" * 5_000})
    first = call("read", path="f.txt", limit=1)
    ended = await rig.play(first, call("bash", command="cat f.txt"), write("line\n"))
    assert "not in your view" in ended[-1].message.text


@pytest.mark.parametrize(
    "calls",
    [
        [write(TEXT.replace("= 3", "= 4"))],
        [call("edit", path="f.txt", edits=[{"oldText": "TABLE = 0.0", "newText": "T = 0.0"}])],
        [call("read", path="f.txt", offset=2, options={"column": 1}), write("ORDER = 4\n")],
        [write("a[… 12 characters cut …]b\n", "notes.txt")],
    ],
    ids=["kept", "edited", "read whole", "made-up mark"],
)
async def test_what_loses_nothing_is_allowed(rig, calls):
    rig.put({"f.txt": TEXT})
    assert {each.outcome for each in await rig.play(READ, *calls)} == {"ok"}


async def test_a_file_may_hold_a_mark_of_its_own(rig):
    text = "This is how a result shows a long line: abc[… 12 characters cut …]xyz\n"
    rig.put({"f.txt": text})
    await rig.play(READ, write(text.replace("This", "That")))
    assert rig.text("f.txt").startswith("That")


async def test_a_line_longer_than_a_result_is_read_in_parts(rig):
    line = "".join(f"{n}µ€" for n in range(14_000))
    rig.put({"f.txt": f"\ufeff{line}\r\nend\r\n"})
    parts, reads, column = [], [], "1"
    while column:
        reads.append(call("read", path="f.txt", column=int(column)))
        part, footer = (await rig.play(reads[-1]))[0].message.text.split("\n")
        parts.append(part)
        column = "".join(re.findall(r'"column":(\d+)', footer))
    assert "".join(parts) == line
    ended = await rig.play(READ, *reads[:-1], write("end\n"), reads[-1], write("end\n"))
    assert [each.outcome for each in ended[-3:]] == ["error", "ok", "ok"]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [({"offset": 3, "column": 1}, "only 2 lines"), ({"column": 10**15}, "has only 9 bytes")],
)
async def test_a_part_beyond_the_end_is_an_error(rig, arguments, told):
    rig.put({"f.txt": TEXT})
    assert told in await rig.use("read", path="f.txt", **arguments)
