import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.core.errors import ToolError
from quire.testing import ScriptedModel, call, say
from quire.workspace.editing import Edit, apply_edits, diff
from quire.workspace.textfile import TextFile


def edit(old, new, path="f"):
    return call("edit", path=path, edits=[{"oldText": old, "newText": new}])


CHANGES = {
    "crlf": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny", b"a\r\nx\r\ny\r\nc\r\n"),
    "mixed ends": (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nB\nc\n", b"a\r\nB\nc\r\nd\n"),
    "crlf, no last end": (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
    "crlf sent to lf": (b"a\nb\n", "a\r\nb", "a\r\nc", b"a\nc\n"),
    "line removed": (b"a\r\nb\r\nc\r\n", "b\n", "", b"a\r\nc\r\n"),
    "bom": (b"\xef\xbb\xbfa = 1", "a = 1", "a = 2", b"\xef\xbb\xbfa = 2"),
    "latin-1": (b"! \xb5m\nn = 1\n", "n = 1", "n = 2", b"! \xb5m\nn = 2\n"),
    "latin-1 quoted": (b"! \xb5m\nn=1\n", "! \ufffdm\nn=1", "! \ufffdm\nn=2", b"! \xb5m\nn=2\n"),
    "gbk": ("n=1 // 网格\n".encode("gbk"), "n=1", "n=2", "n=2 // 网格\n".encode("gbk")),
    "trailing blanks": (b"a  \nb\t\nc\n", "a\nb\nc", "a\nb\nd", b"a  \nb\t\nd\n"),
    "inner tab": (b"x =\t1\ny = 2\n", "x = 1\ny = 2", "x = 1\ny = 3", b"x =\t1\ny = 3\n"),
    "curly quotes": (
        "# it’s\nn=1\n".encode(),
        "# it's\nn=1",
        "# it's\nn=2",
        "# it’s\nn=2\n".encode(),
    ),
    "spaces for tabs": (
        b"f() {\n\tif (a)\n\t\tb();\n}\n",
        "    if (a)\n        b();",
        "    if (a) {\n        if (c)\n            b();\n    }",
        b"f() {\n\tif (a) {\n\t\tif (c)\n\t\t\tb();\n\t}\n}\n",
    ),
    "dedented": (
        b"def f():\n    if a:\n        b()\n",
        "if a:\n    b()",
        "if a:\n    b()\nelse:\n    c()",
        b"def f():\n    if a:\n        b()\n    else:\n        c()\n",
    ),
    "two spaces for four": (
        b"def f():\n    a()\n",
        "  a()",
        "  if x:\n    a()",
        b"def f():\n    if x:\n        a()\n",
    ),
    "make recipe": (
        b"all:\n\tcc a.c\n",
        "cc a.c",
        "cc a.c\n    strip a",
        b"all:\n\tcc a.c\n\tstrip a\n",
    ),
    "tabs for spaces": (b"if a:\n  b()\n", "\tb()", "\tb()\n\tc()", b"if a:\n  b()\n  c()\n"),
    "tabs removed on purpose": (b"if a:\n\tb()\n", "\tb()", "    b()", b"if a:\n    b()\n"),
    "fixed-form fortran": (
        b"      DO 10 I=1,N\n   10 CONTINUE\n",
        "   10 CONTINUE",
        "      X = 1 +\n     &    2\n   10 CONTINUE",
        b"      DO 10 I=1,N\n      X = 1 +\n     &    2\n   10 CONTINUE\n",
    ),
    "first line moved down": (b"f:\n  a\n  b\n", "a\nb", "z\na\nb", b"f:\n  z\n  a\n  b\n"),
    "first line removed": (b"f:\n  a\n  b\n", "a\nb", "b", b"f:\n  b\n"),
    "lines swapped": (b"f:\n  a\n  b\n", "a\nb", "b\na", b"f:\n  b\n  a\n"),
    "from the margin, in tabs": (
        b"f\n\tg\n\t\tx\n",
        "x",
        "x\n        y",
        b"f\n\tg\n\t\tx\n\t\ty\n",
    ),
    "deeper, in tabs": (b"f\n\tg\n\t\tx\n", "x", "h\n            x", b"f\n\tg\n\t\th\n\t\t\tx\n"),
    "not a recipe": (
        b"X=1\na:\n\tb\n",
        "X=1",
        "ifdef D\n  X=1\nendif",
        b"ifdef D\n  X=1\nendif\na:\n\tb\n",
    ),
    "exact beats loose": (b"a  b\na b\n", "a b", "c", b"a  b\nc\n"),
    "form feed": (b"a\x0cb\nc\n", "c", "d", b"a\x0cb\nd\n"),
}


@pytest.mark.parametrize("case", CHANGES)
async def test_only_the_named_bytes_change(rig, case):
    before, old, new, after = CHANGES[case]
    rig.put({"f": before})
    (ended,) = await rig.play(edit(old, new))
    assert rig.bytes("f") == after, ended.message.text


REFUSALS = {
    "ambiguous": (b"x\ny\nx\n", "x", "z", "at lines 1, 3"),
    "overlapping itself": (b"aaa", "aa", "b", "more than once"),
    "ambiguous when loose": (b"a  b\na\tb\n", "a b", "c", "at lines 1, 2"),
    "no change": (b"x\n", "x", "x", "are the same"),
    "nothing alike": (b"x\n", "qqq", "z", "Nothing in it is similar"),
    "inside a word": (b"    len = 1\n", "    n = 1", "    n = 2", "not in the file"),
    "loosely inside a word": (b"len = 1\n", "n  = 1", "n = 2", "not in the file"),
    "inside a number": (b"tol = 10\n", "tol = 1 ", "tol = 2 ", "not in the file"),
    "loosely inside a number": (b"tol = 10\n", "tol  = 1", "tol = 2", "not in the file"),
    "empty file": (b"", "x", "z", "not in the file"),
    "other block shape": (b"if a:\n    b()\nc()\n", "    b()\n    c()", "d()", "nearest passage"),
    "replacement character": (b"n=1 ! \xb5m\n", "n=1 ! \ufffdm", "n=2 ! \ufffdm", "not UTF-8"),
    "utf-8 into latin-1": (b"! \xb5m\nn=1\n", "n=1", "n=1 ! é", "not UTF-8"),
    "new replacement character": (b"n=1\n", "n=1", "\ufffd", "could not be shown"),
    "lone surrogate": (b"n=1\n", "n=1", "\udcb5", "broken Unicode"),
    "utf-16": ("n=1".encode("utf-16"), "n", "m", "UTF-16"),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_a_refused_edit_changes_nothing_and_says_why(rig, case):
    before, old, new, reason = REFUSALS[case]
    rig.put({"f": before})
    (ended,) = await rig.play(edit(old, new))
    assert ended.outcome == "error"
    assert reason in ended.message.text
    assert rig.bytes("f") == before


async def test_a_miss_shows_the_nearest_passage(rig):
    rig.put({"f": "".join(f"v{n} = {n}\n" for n in range(50)) + "dx = length / n\nend\n"})
    _, ended = await rig.play(call("read", path="f"), edit("dx = lenght / n", "dx = 1"))
    assert ended.message.text.endswith("lines 50-52:\nv49 = 49\ndx = length / n\nend")


async def test_several_edits_apply_together_or_not_at_all(rig):
    rig.put({"f": "a\nb\nc\n"})
    swap = [{"oldText": "c", "newText": "a"}, {"oldText": "a", "newText": "c"}]
    overlap = [{"oldText": "a\nb", "newText": "x"}, {"oldText": "b\nc", "newText": "y"}]
    assert "overlap" in await rig.use("edit", path="f", edits=overlap)
    missing = [*swap, {"oldText": "z", "newText": "y"}]
    assert "Edit 3 of 3" in await rig.use("edit", path="f", edits=missing)
    assert rig.text("f") == "a\nb\nc\n"
    await rig.use("edit", path="f", edits=swap)
    assert rig.text("f") == "c\nb\na\n"


def test_a_diff_has_the_files_own_line_numbers():
    before = "".join(f"{n}\n" for n in range(1, 101))
    hunk = diff(before, before.replace("50\n", "fifty\n"))
    assert hunk == "@@ -47,7 +47,7 @@\n 47\n 48\n 49\n-50\n+fifty\n 51\n 52\n 53"


@given(
    st.lists(
        st.tuples(
            st.sampled_from([b"", b"  ", b"\t"]),
            st.sampled_from([b"", b" \xb5", b" \xc2\xb5", b"  "]),
            st.sampled_from([b"\n", b"\r\n"]),
        ),
        min_size=1,
        max_size=8,
    ),
    st.data(),
)
def test_a_change_within_any_quoted_lines_alters_only_that_word(layout, data):
    lines = [b"%sv%d = 1%s%s" % (indent, n, *rest) for n, (indent, *rest) in enumerate(layout)]
    plain = [n for n, line in enumerate(lines) if line.isascii()]
    if not plain:
        return
    at = data.draw(st.sampled_from(plain))
    first, last = data.draw(st.integers(0, at)), data.draw(st.integers(at, len(lines) - 1))
    old = b"".join(lines[first : last + 1]).decode(errors="replace").replace("\r\n", "\n")
    file = TextFile(b"".join(lines))
    edited = apply_edits(file, [Edit(old, old.replace(f"v{at} = 1", f"v{at} = 2"))])
    assert file.encode(edited.text) == file.data.replace(b"v%d = 1" % at, b"v%d = 2" % at)


@pytest.mark.parametrize("change", [edit("old", "newer"), call("write", path="f", content="newer")])
class TestWhatSurvivesAChange:
    async def test_the_mode_and_not_the_time(self, rig, change):
        rig.put({"f": "old"})
        (rig.project / "f").chmod(0o750)
        os.utime(rig.project / "f", (0, 0))
        await rig.play(call("read", path="f"), change)
        status = (rig.project / "f").stat()
        assert (rig.text("f"), stat.S_IMODE(status.st_mode)) == ("newer", 0o750)
        assert status.st_mtime > 0
        assert [path.name for path in rig.project.iterdir()] == ["f"]

    async def test_a_symbolic_link(self, rig, change):
        rig.put({"real": "old"})
        (rig.project / "f").symlink_to("real")
        await rig.play(call("read", path="f"), change)
        assert (rig.project / "f").is_symlink()
        assert rig.text("real") == "newer"

    async def test_a_hard_link(self, rig, change):
        rig.put({"twin": "old"})
        (rig.project / "f").hardlink_to(rig.project / "twin")
        await rig.play(call("read", path="f"), change)
        assert rig.text("twin") == "newer"


async def test_the_model_is_shown_a_change_that_was_fitted(rig):
    rig.put({"f": "if a:\n\tb\n"})
    (ended,) = await rig.play(edit("b", "b\n    c"))
    assert "\n+\tc" in ended.message.text


async def test_a_model_that_guesses_at_a_file_is_told_to_read_it_and_in_time_is_stopped(rig):
    rig.put({"f": "text\n"})
    guesses = [
        call("edit", path="f", edits=[{"oldText": f"x{n}", "newText": ""}]) for n in range(11)
    ]
    look = call("read", path="f", offset=0, tail=0)
    model = ScriptedModel(*guesses[:5], look, *guesses[5:], say("No."))
    assert "kept repeating edits of f" in (await rig.run(model)).reason
    told = [request.messages[-1].text for request in model.requests]
    assert ("Read f first" in told[1], "text" in told[6], "first" in told[7]) == (True, True, False)
    assert len(told) == 13


@pytest.mark.parametrize("content", [b"", b"a\n", b"a long line of text\n"])
def test_an_empty_old_text_is_refused(content):
    with pytest.raises(ToolError, match="oldText is empty"):
        apply_edits(TextFile(content), [Edit("", "x")])


DT = {"oldText": "dt", "newText": "step"}
X = {"oldText": "x =", "newText": "y ="}


@pytest.mark.parametrize(
    "arguments",
    [
        {"edits": [DT, X], "replace_all": True},
        {"edits": [DT, X], "options": {"replaceAll": "true"}},
        {"edits": [DT, X], "allow_multiple": True},
        {"edits": [DT | {"replace_all": True}, X]},
        {"edits": [DT | {"allow_multiple": True}, X]},
        {"edits": [DT | {"expected_replacements": 3}, X]},
        {"edits": [DT, X | {"replaceAll": False}], "expected_replacements": 3},
    ],
)
async def test_every_occurrence_is_replaced_on_request(rig, arguments):
    rig.put({"f": "dt = 1\r\nx = dt * dt\r\n"})
    assert "in 4 places" in await rig.use("edit", path="f", **arguments)
    assert rig.text("f") == "step = 1\r\ny = step * step\r\n"


async def test_one_edit_that_replaces_all_does_not_loosen_the_others(rig):
    rig.put({"f": "dt dt\nx = x =\n"})
    told = await rig.use("edit", path="f", edits=[DT | {"replace_all": True}, X])
    assert "Edit 2 of 2: oldText occurs more than once" in told
    assert rig.text("f") == "dt dt\nx = x =\n"


@given(st.text("ab\n", max_size=30), st.text("ab", min_size=1, max_size=3))
def test_replacing_all_agrees_with_python(text, old):
    if old in text:
        edited = apply_edits(TextFile(text.encode()), [Edit(old, "aZ", None)])
        assert edited.text == text.replace(old, "aZ")


@pytest.mark.parametrize(("lines_read", "is_shown"), [(0, True), (10, True), (100, False)])
async def test_an_edit_of_an_unseen_passage_shows_it(rig, lines_read, is_shown):
    rig.put({"f": "".join(f"line {n}.\n" for n in range(1, 101))})
    look = call("read", path="f", limit=lines_read) if lines_read else call("ls")
    _, ended = await rig.play(look, edit("line 50.", "changed"))
    told = ended.message.text
    assert [each in told for each in ("line 35.", "+changed", "line 65.")] == [is_shown] * 3
    assert "line 66." not in told
