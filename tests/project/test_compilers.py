import json
import os
import shutil
import subprocess

import pytest
from support.programs import need

from quire.project.compilers.database import CompileCommand
from quire.project.compilers.fixed_form import last_column, new_overlong_lines
from quire.project.compilers.python import new_python_faults
from quire.testing import call

C = "int f(int count) {\n  return count;\n}\n"
FORTRAN = "subroutine s(count)\n  implicit none\n  integer :: count\n  print *, count;\nend\n"
FIXED = "".join(f"      {line}\n" for line in FORTRAN.splitlines())
MODULE = "module grid\n  integer :: nx, ny\nend module\n"
USER = "program p\n  use grid\n  implicit none\n  print *, nx\nend\n"
FULL = "      X = " + "1+" * 30 + "12"


@pytest.fixture
def change(rig, monkeypatch):
    """Edit a file, and return the errors that the model is told of."""
    need("bwrap", "gcc", "g++", "gfortran")
    monkeypatch.setattr("quire.project.compilers.compiler._WALL_SECONDS", 999)

    async def change(name, old="count;", new="cuont;", **options):
        edit = call("edit", path=name, edits=[{"oldText": old, "newText": new}])
        (ended,) = await rig.play(edit, **options)
        assert ended.message.text.startswith("Edited"), ended.message.text
        return ended.message.text.partition("check these errors:\n")[2]

    return change


def database(rig, name, flags):
    entry = {"directory": str(rig.project / "build"), "file": f"../{name}", "command": flags}
    rig.put({"build/compile_commands.json": json.dumps([entry])})


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.c", C, "Line 2: 'cuont' undeclared"),
        ("a.h", C, "Line 2: 'cuont' undeclared"),
        ("a b.cpp", "\ufeff" + C.replace("\n", "\r\n"), "Line 2: 'cuont' was not declared"),
        ("a.f90", FORTRAN, "Line 4: Symbol 'cuont' at (1) has no IMPLICIT type"),
        ("a.F", FIXED, "Line 4: Symbol 'cuont'"),
        ("a.py", "def f(count):\n    return count;\n", "Line 2: undefined name 'cuont'"),
    ],
)
async def test_a_misspelt_name_is_reported_once(rig, change, name, text, expected):
    rig.put({name: text})
    assert (await change(name, autonomy="auto-edit")).startswith(expected)
    assert await change(name, "cuont;", "cuont + 1;") == ""
    assert [path.name for path in rig.project.iterdir()] == [name]


async def test_write_and_patch_ask_too_and_count_as_no_check(rig, change):
    patch = "*** Begin Patch\n*** Add File: b.c\n+int g(void) { return hh(); }\n*** End Patch"
    written, patched = await rig.play(
        call("write", path="a.c", content="int x = y;\n"), call("apply_patch", patch=patch)
    )
    assert "'y' undeclared" in written.message.text
    assert "implicit declaration of function 'hh'" in patched.message.text
    assert "verif" in rig.notices


async def test_the_builds_flags_are_used_but_not_its_programs(rig, change):
    rig.put({"a.c": '#include "n.h"\n' + C, "gen/n.h": "", "build/gcc": "#!/bin/sh\nexit 0\n"})
    (rig.project / "build/gcc").chmod(0o755)
    database(rig, "a.c", "./gcc -I ../gen -DSTEP=2 -fplugin=./x.so -c ../a.c")
    assert await change("a.c", "count;", "STEP + count;") == ""
    assert "'cuont' undeclared" in await change("a.c")


def test_only_flags_that_shape_parsing_are_taken():
    words = (
        "ccache /x/g++-12 -B. -specs=s -wrapper w @more -D @more -fplugin=p -Xclang -load -o -Dx "
        "-Wp,-MD,d -MF d -save-temps -fmodule-mapper=|p -J mod -isystem /i -std=c++20 -DA=1 -U B"
    )
    entry = CompileCommand("/b", "a.cc", words)
    assert entry.compiler == "g++-12"
    assert list(entry.flags()) == ["-I/b/mod", "-isystem/i", "-std=c++20", "-DA=1", "-UB"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.c": "#include <not_installed.h>\n" + C},
        {"a.c": C, "Makefile": "CFLAGS = -Dcuont=1\n"},
        {"a.c": '#include "secrets.yaml"\n' + C, "secrets.yaml": "#define cuont hunter2\n"},
        {"a.c": C, ".quire/safety.yaml": "version: 1\ndeny: [gcc]\n"},
        {"a.c": C, ".quire/safety.yaml": "version: 1\nask: [gcc]\n"},
        {"a.h": C, "a.c": 'int cuont;\n#include "a.h"\n'},
        {"a.f90": FORTRAN.replace("  implicit", "  use not_built\n  implicit")},
    ],
)
async def test_nothing_is_said_when_unsure_or_forbidden(rig, change, files):
    rig.commit(files)
    assert await change(next(iter(files))) == ""


async def test_the_parser_stands_in_where_a_command_needs_approval(rig, change):
    rig.put({"a.c": C})
    rig.configure(sandbox={"network": True})
    said = await change("a.c", "count;", "cuont", autonomy="auto-edit")
    assert said == "Line 2: probably a missing `;`"


@pytest.mark.parametrize("text", ["{", "[1]", '[{"directory": "\\u0000", "file": "a.c"}]'])
async def test_a_broken_database_is_passed_over(rig, change, text):
    rig.put({"a.c": C, "compile_commands.json": text})
    assert "'cuont' undeclared" in await change("a.c")


async def test_the_builds_modules_are_used_until_they_are_stale(rig, change):
    rig.put({"grid.f90": MODULE, "p.f90": USER, "build/x": ""})
    subprocess.run(["gfortran", "-c", "../grid.f90"], cwd=rig.project / "build", check=True)
    assert "Symbol 'nq'" in await change("p.f90", "nx", "ny, nq")
    assert await change("grid.f90", "ny", "ny, nz") == ""
    assert await change("p.f90", "nq", "nz") == ""
    assert list(rig.project.rglob("*.mod")) == [rig.project / "build/grid.mod"]


async def test_a_slow_file_is_tried_once(rig, change, monkeypatch):
    slow, log = rig.root / "bin/gcc", rig.root / "log"
    slow.parent.mkdir()
    slow.write_text(f"#!/bin/sh\necho run >> {log}\nwhile :; do :; done\n")
    slow.chmod(0o755)
    monkeypatch.setenv("PATH", f"{slow.parent}:{os.environ['PATH']}")
    assert shutil.which("gcc") == str(slow)
    rig.put({"a.c": C})
    assert await change("a.c") == await change("a.c", "cuont", "cnout") == ""
    assert log.read_text() == "run\n"


async def test_column_72_is_named_unless_the_build_allows_more(rig, change):
    rig.put({"a.f": f"{FULL}\n      END\n"})
    assert (await change("a.f", "12", "123")).startswith("Line 1: code passes column 72, so `3`")
    database(rig, "a.f", "gfortran -ffixed-line-length-132 -c ../a.f")
    assert await change("a.f", "123", "1234") == ""


@pytest.mark.parametrize(
    ("line", "is_cut"),
    [
        (FULL, False),
        (FULL + "+Y", True),
        (FULL + "34567890", True),
        ("\t" + FULL[6:] + "3", True),
        ("      PRINT *, '!" + "x" * 60 + "'", True),
        (FULL + " ! why", False),
        (FULL + "&", False),
        ("C" + FULL * 2, False),
        ("      X = 1 ! " + FULL, False),
        ("      X = 1".ljust(72) + "MAIN0010", False),
        ("      X = 1".ljust(75) + "00000010", False),
        ("      X = 1".ljust(72) + "HYB   10\n" + FULL + "HYB   20", False),
    ],
)
def test_only_code_counts_as_passing_the_last_column(line, is_cut):
    assert bool(new_overlong_lines("", line, 72)) == is_cut
    assert new_overlong_lines(line, f"\n{line}", 72) == []


def test_the_last_column_follows_the_flags():
    flags = ["", "-ffixed-line-length-none", "-ffixed-line-length-0", "FFLAGS = -extend-source"]
    assert [last_column(each, "") for each in flags] == [72, None, None, 132]


@pytest.mark.parametrize(
    "text",
    [
        "import os\n",
        "from numpy import *\nzeros(3)\n",
        "globals().update(a=1)\nprint(a)\n",
        "print(a)  # noqa: F821\n",
        "def f(x: list['batch']): ...\n",
        "print(__file__, get_ipython())\n",
    ],
)
def test_python_that_may_run_raises_no_alarm(text):
    assert new_python_faults("a.py", "", text) == []


def test_a_removed_import_is_blamed_on_the_change():
    assert new_python_faults("a.py", "import os\nos.sep\n", "os.sep\n") == [
        (1, "undefined name 'os'")
    ]
