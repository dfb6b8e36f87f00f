from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.project.languages import GRAMMARS, parse
from quire.project.syntax import MAX_SIZE, new_syntax_errors
from quire.testing import call

# Each has `(1)` on its second line.
SOUND = {
    "a.py": "x = 0\ny = f(1)\n",
    "a.c": "int g(void) {\n  return f(1);\n}\n",
    "a.h": "template <class T> T g() {\n  return f(1);\n}\n",
    "a.cu": "void g() {\n  k<<<2, 2>>>(1);\n}\n",
    "a.F90": "program p\n  call f(1)\nend program\n",
    "a.jl": "x = 0\ny = f(1)\n",
    "a.rs": "fn g() {\n    f(1);\n}\n",
    "a.go": "package p\nvar x = f(1)\n",
    "A.java": "class A {\n  int x = f(1);\n}\n",
    "a.js": "let x;\nx = f(1);\n",
    "a.ts": "let x: number;\nx = f(1);\n",
    "a.tsx": "let x = <b />;\nx = f(1);\n",
    "a.sh": "true\nx=(1)\n",
}


def errors(name, after, before=""):
    return new_syntax_errors(Path(name), before, after)


@pytest.mark.parametrize(("name", "text"), SOUND.items())
def test_a_lost_bracket_is_found(name, text):
    assert errors(name, text) == []
    first, *_ = errors(name, text.replace("(1)", "(1"), text)
    assert first.startswith(("Line 1: ", "Line 2: "))
    assert ("probably" in first) == (name != "a.py")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", '{\n"a": 1\n"b": 2}', "Line 3: Expecting ',' delimiter"),
        ("a.toml", "a = 1\nb = \n", "Line 2: Invalid value"),
        ("a.toml", "a = 1\nb = [\n", "Line 2: Invalid value"),
        ("a.py", "\ufeffx = 1\r\nreturn x\r\n", "Line 2: 'return' outside function"),
        ("a.py", "x = f'{y}' +\n", "Line 1: invalid syntax"),
    ],
)
def test_the_standard_library_names_line_and_cause(name, text, expected):
    (found,) = errors(name, text)
    assert found.startswith(expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "type Grid = list[float]\n"),
        ("a.py", "def first[T](xs: list[T]) -> T: ...\n"),
        ("a.py", 'print(f"{row["name"]}")\n'),
        ("a.py", "x = '\\d' is 1\nraise SystemExit\n"),
        ("a.py", "# coding: latin-1\nx = '\udce9'\n"),
        ("a.json", '{\n// why\n"a": 1}'),
        ("a.json", '{"a": 1}\n{"a": 2}\n'),
        ("a.json", ""),
        ("tsconfig.json", '{"a": 1,}'),
        ("a.c", "API_EXPORT int WINAPI f(void) { FOR_EACH(x, xs) { g(x); } }\n"),
        ("a.c", "#define local static\nlocal unsigned f(void) { return 0; }\n"),
        ("a.c", "void f() {\n#if A\nif (a) {\n#else\nif (b) {\n#endif\n}\n}\n"),
        ("a.c", "#if 0\nnot code (\n#endif\n#define n 1 /* one,\n or so */\n"),
        ("a.f", "C     A COMMENT (\n      X = 1 +\n     &  2\n      END\n"),
        pytest.param("a.js", "let " + "変" * 2000 + ";", id="characters across reads"),
        ("a.txt", "(("),
        pytest.param("a.py", "(" + " " * MAX_SIZE, id="too large"),
    ],
)
def test_what_may_be_valid_raises_no_alarm(name, text):
    assert errors(name, text) == []


@pytest.mark.parametrize("name", ["a.py", "a.c", "a.F90", "a.js"])
def test_an_old_error_is_not_reported_when_it_moves(name):
    broken = SOUND[name].replace("(1)", "(1")
    assert errors(name, "\n\n" + broken, broken) == []


def test_mending_one_error_does_not_take_the_blame_for_the_next():
    assert errors("a.py", "x = 1\nif x\n", "x = = 1\nif x\n") == []


@pytest.mark.parametrize("old", ["int f() { return g(1; }\n", "API int WINAPI f() { }\n"])
def test_a_new_error_beside_an_old_one_is_reported(old):
    old += "\n"
    assert errors("a.c", old + "int h() { return 2 }\n", old) == ["Line 3: probably a missing `;`"]


def test_at_most_three_are_reported():
    assert len(errors("a.c", "int f() { return 1 }\n" * 9)) == 3


def test_a_parse_that_runs_out_of_time_gives_no_tree():
    with pytest.raises(TimeoutError):
        parse("c", b"int x;", seconds=0)


@given(st.sampled_from([*GRAMMARS, ".py", ".json", ".toml"]), st.text('({["#\\\n\r\0 aé=;'))
def test_a_file_that_did_not_change_has_no_new_errors(suffix, text):
    assert errors("a" + suffix, text, text) == []


async def test_write_and_edit_save_the_file_and_end_with_its_new_errors(rig):
    def edit(old, new):
        return call("edit", path="a.py", edits=[{"oldText": old, "newText": new}])

    ended = await rig.play(
        call("write", path="a.py", content="x = (1\n"), edit("(1", "(1)"), edit("x = ", "x = [")
    )
    written, mended, broken = (each.message.text for each in ended)
    assert written.splitlines()[-1].startswith("Line 1: '(' was never closed")
    assert mended == "Edited a.py at line 1."
    assert broken.splitlines()[-1].startswith("Line 1: '[' was never closed")
    assert rig.text("a.py") == "x = [(1)\n"
