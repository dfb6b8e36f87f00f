import pytest
from support.server import calls, says

from quire.testing import call

WRITE = call("write", path="f", content="new\nlines\n")


async def test_missing_folders_are_created(rig):
    assert await rig.use("write", path="a/b/c.txt", content="x\n") == "Created a/b/c.txt (1 line)."
    assert rig.text("a/b/c.txt") == "x\n"


async def test_an_unread_file_is_not_overwritten(rig):
    rig.put({"f": "a week of work"})
    (ended,) = await rig.play(WRITE)
    assert "you have not read it" in ended.message.text
    assert rig.text("f") == "a week of work"


async def test_an_edit_does_not_count_as_reading(rig):
    rig.put({"f": "a week of work"})
    await rig.play(call("edit", path="f", edits=[{"oldText": "week", "newText": "year"}]), WRITE)
    assert rig.text("f") == "a year of work"


@pytest.mark.system
async def test_a_file_changed_since_the_read_needs_another_read(rig):
    rig.put({"f": "one"})
    read = call("read", path="f")
    ended = await rig.play(read, call("bash", command="printf two > f"), WRITE, read, WRITE)
    assert "has changed since you read it" in ended[2].message.text
    assert rig.text("f") == "new\nlines\n"


async def test_what_was_read_is_remembered_after_a_restart(rig):
    rig.put({"f": "one"})
    await rig.play(call("read", path="./f"))
    await rig.play(WRITE, resume=True)
    assert rig.text("f") == "new\nlines\n"


async def test_an_overwrite_keeps_the_byte_order_mark_and_line_ends(rig):
    rig.put({"f": b"\xef\xbb\xbfold\r\n"})
    await rig.play(call("read", path="f"), WRITE)
    assert rig.bytes("f") == b"\xef\xbb\xbfnew\r\nlines\r\n"


async def test_latin_1_read_back_as_replacement_characters_is_not_written(rig):
    rig.put({"f": b"\xb5m"})
    await rig.play(call("read", path="f"), call("write", path="f", content="\ufffdm\n"))
    assert rig.bytes("f") == b"\xb5m"


@pytest.mark.system
@pytest.mark.parametrize("linked", [False, True])
def test_running_out_of_space_leaves_the_old_content(rig, linked):
    old = "x" * 99_990 + "\nEND\n"
    rig.put({"f": old})
    if linked:
        (rig.project / "twin").hardlink_to(rig.project / "f")
    longer = calls("edit", path="f", edits=[{"oldText": "END", "newText": "y" * 100}])
    server = rig.serve(longer, says("Ok."))
    rig.quire("run", "Go.", largest_file=100_000)
    assert "too large" in server.last.results[0]
    assert rig.text("f") == old
    assert not list(rig.project.glob(".quire*"))
