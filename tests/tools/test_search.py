import os
import shutil

import pytest
from support.rig import need

from quire.workspace import search, tree_search


@pytest.fixture(params=["rg", "git"])
def backend(request, rig):
    """Leave only git, or git and ripgrep, on PATH."""
    folder = rig.root / "bin"
    folder.mkdir()
    for program in {"git", request.param}:
        need(program)
        (folder / program).symlink_to(shutil.which(program))
    os.environ["PATH"] = str(folder)


@pytest.fixture
def tree(rig):
    rig.git("init")
    rig.put(
        {
            ".gitignore": "*.log\nout/\n",
            ".quire/notes": "tol = 0\n",
            "build/gen.c": "tol = 7\n",
            "data.bin": b"tol = 9\0",
            "out/deep/x.c": "tol = 6\n",
            "run.log": "tol = 8\n",
            "src/a.c": "int n;\ntol = 1;\nint m;\n",
            "src/b:1 é.h": "TOL = 2;\r\ntol = f(3);\r\n",
        }
    )
    (rig.project / "src/empty").mkdir()
    os.mkfifo(rig.project / "src/pipe")
    (rig.project / "src/loop").symlink_to("..")


A, B = "src/a.c:2: tol = 1;", "src/b:1 é.h:2: tol = f(3);"


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({"pattern": "tol"}, [A, B]),
        ({"pattern": r"tol\s=\s\d"}, [A]),
        ({"pattern": r"\);$"}, [B]),
        ({"pattern": "f(3", "literal": True}, [B]),
        ({"pattern": "tol = 2", "ignore_case": True}, ["src/b:1 é.h:1: TOL = 2;"]),
        ({"pattern": "tol", "glob": "*.{c,f90}"}, [A]),
        ({"pattern": "tol", "path": "src", "glob": "src/*.c"}, [A]),
        ({"pattern": "tol", "path": "src/a.c"}, [A]),
        ({"pattern": "tol", "path": "build"}, ["build/gen.c:1: tol = 7"]),
        ({"pattern": "tol", "path": "out"}, ["out/deep/x.c:1: tol = 6"]),
        ({"pattern": "= 1", "context": 1}, ["src/a.c-1- int n;", A, "src/a.c-3- int m;"]),
        ({"pattern": "tol", "mode": "files"}, ["src/a.c", "src/b:1 é.h"]),
        ({"pattern": "int", "mode": "count"}, ["src/a.c: 2"]),
        (
            {"pattern": "= [780]", "include_ignored": True},
            ["build/gen.c:1: tol = 7", "run.log:1: tol = 8"],
        ),
        ({"pattern": "tol", "limit": 1}, [A, "[grep: 1/1+ matches shown | next: limit=2]"]),
        ({"pattern": "--version"}, ["No matches."]),
    ],
)
async def test_grep(rig, tree, backend, arguments, lines):
    assert (await rig.use("grep", **arguments)).split("\n") == lines


async def test_a_bad_pattern_is_explained(rig, tree, backend):
    assert "literal=true" in await rig.use("grep", pattern="f(3")


@pytest.mark.parametrize("piece", [5_000, 9_001])
async def test_grep_finds_the_same_in_a_file_that_is_searched_in_pieces(
    rig, backend, monkeypatch, piece
):
    lines = [f"step {n} " + "x" * (n % 90) + " NaN" * (n % 70 == 0) for n in range(1, 600)]
    lines[300] = "y" * 4_998 + "NaN" + "y" * 20_000
    rig.put({"a": "NaN\n", "b.log": "\n".join(lines), "c": "NaN\n"})
    expected = ["a:1", *(f"b.log:{n}" for n, line in enumerate(lines, 1) if "NaN" in line), "c:1"]
    monkeypatch.setattr(search, "PIECE", piece)
    found = (await rig.use("grep", pattern="NaN")).split("\n")
    assert [line.partition(": ")[0] for line in found] == expected
    assert all("NaN" in line for line in found)
    assert await rig.use("grep", pattern="[x ]NaN", mode="count") == "b.log: 8"
    assert "3/3+ matches" in await rig.use("grep", pattern="NaN", limit=3)


async def test_git_sees_into_submodules_and_runs_none_of_their_filters(rig):
    rig.commit({"a.c": "int a;\n", ".env": "A=1\n", ".gitattributes": "*.c filter=own\n"})
    rig.git("clone", "-q", ".", rig.root / "lib")
    rig.git("-c", "protocol.file.allow=always", "submodule", "add", rig.root / "lib", "extern")
    rig.git("commit", "-m", "Add it")
    rig.git("-C", "extern", "config", "filter.own.clean", f"touch {rig.root}/ran; cat")
    assert await rig.use("git", op="status") == "## main"
    rig.put({"extern/a.c": "int b;\n", "extern/.env": "A=private\n"})
    assert "In the submodule extern:\n M .env\n M a.c" in await rig.use("git", op="status")
    for path in (None, "extern", "extern/a.c"):
        told = await rig.use("git", op="diff", path=path)
        assert ("+int b;" in told, "private" in told) == (True, False)
    assert await rig.use("git", op="diff", path="a.c") == "Nothing to show."
    assert not (rig.root / "ran").exists()


async def test_grep_outside_any_repository_and_across_batches(rig, backend):
    rig.put({f"d/{n:04}": f"n = {n}\n" for n in range(1200)})
    assert await rig.use("grep", pattern="= (7|1100)$") == "d/0007:1: n = 7\nd/1100:1: n = 1100"


async def test_a_match_in_a_very_long_line_stays_in_view(rig, backend):
    rig.put({"f": "x" * 50_000 + "NEEDLE" + "y" * 50_000})
    found = await rig.use("grep", pattern="NEEDLE")
    assert "xNEEDLEy" in found
    assert len(found) < 520


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({"pattern": "*.c"}, ["src/a.c"]),
        (
            {"pattern": "**/*.c", "include_ignored": True},
            ["build/gen.c", "out/deep/x.c", "src/a.c"],
        ),
        ({"pattern": "e*"}, ["src/empty/"]),
        ({"pattern": "./src/*.h"}, ["src/b:1 é.h"]),
        ({"pattern": "*.?", "limit": 1}, ["src/a.c", "[find: 1/1+ paths shown | next: limit=2]"]),
        ({"pattern": "*.f90"}, ["No paths."]),
    ],
)
async def test_find(rig, tree, arguments, lines):
    assert (await rig.use("find", **arguments)).split("\n") == lines


async def test_find_newest_first(rig):
    rig.put({"a": "", "b": ""})
    os.utime(rig.project / "a", (0, 0))
    assert await rig.use("find", pattern="*", order="mtime") == "b\na"


async def test_a_nested_repository_has_its_own_ignore_rules(rig):
    rig.put({"lib/.gitignore": "*.o\n", "lib/a.o": "", "lib/a.c": ""})
    rig.git("init", "lib")
    assert await rig.use("find", pattern="a.*") == "lib/a.c"


async def test_ls_applies_no_ignore_rules(rig, tree):
    assert (await rig.use("ls")).split() == [
        *(".git/", ".gitignore", ".quire/", "build/", "data.bin", "out/", "run.log", "src/")
    ]
    assert await rig.use("ls", limit=1) == ".git/\n[ls: 1/8 entries shown | next: limit=2]"
    assert "is not a folder" in await rig.use("ls", path="run.log")


async def test_a_file_name_that_is_not_utf_8(rig):
    (rig.project / os.fsdecode(b"\xb5.c")).touch()
    assert await rig.use("ls") == "\ufffd.c"


async def test_git_shows_status_diff_and_log(rig):
    assert "not a git repository" in await rig.use("git", op="status")
    rig.git("init", "-b", "main")
    rig.put({"a": "1\n", "--stat": "1\n"})
    rig.git("add", ".")
    rig.git("commit", "-m", "First")
    rig.put({"a": "2\n", "--stat": "3\n"})
    assert await rig.use("git", op="status", path="a") == "## main\n M a"
    assert (await rig.use("git", op="diff", path="--stat")).endswith("-1\n+3")
    assert await rig.use("git", op="diff", name_only=True) == "--stat\na"
    assert await rig.use("git", op="diff", cached=True) == "Nothing to show."
    assert (await rig.use("git", op="log")).endswith("Test: First")


@pytest.fixture
def scratch(rig):
    rig.put({"../scratch/run/case.nml": "nu = 1\n", "../scratch/.env": "nu = 2\n", "z": "nu = 3\n"})
    (rig.project / "inputs").symlink_to(rig.root / "scratch")
    return rig.root / "scratch"


async def test_links_are_searched_last_and_each_file_once(rig, scratch, backend):
    rig.put({"../zfar": "nu = 4\n"})
    links = {"loop": scratch, "back": rig.project, "secret": ".env", "gone": "no", "self": "self"}
    for name, target in links.items():
        (scratch / name).symlink_to(target)
    (rig.project / "a").symlink_to("z")
    (rig.project / "zz").symlink_to("../zfar")
    assert (await rig.use("grep", pattern="nu")).split("\n") == [
        "z:1: nu = 3",
        "zz:1: nu = 4",
        "inputs/run/case.nml:1: nu = 1",
        "[Linked folders not searched, as they lead to a folder above: inputs/loop]",
    ]
    assert await rig.use("find", pattern="inputs/run/*.nml") == "inputs/run/case.nml"


async def test_a_link_that_is_not_followed_is_named(rig, scratch):
    rig.git("init")
    rig.put({".gitignore": "inputs\n", "private/a": "nu = 5\n"})
    rig.put({".quire/safety.yaml": "zeroAccessPaths: [private/]\n"})
    (rig.project / "keys").symlink_to("private")
    assert (await rig.use("grep", pattern="nu")).split("\n") == [
        "z:1: nu = 3",
        "[Linked folders not searched, as git ignores them; give one as path: inputs]",
        "[Linked folders not searched, as they are hidden: keys]",
    ]
    assert await rig.use("find", pattern="src/*.c") == "No paths."


async def test_a_slow_link_does_not_cost_the_other_results(rig, scratch, monkeypatch):
    monkeypatch.setattr(tree_search, "LINK_SECONDS", 0)
    found, remark = (await rig.use("grep", pattern="nu")).split("\n")
    assert (found, "not searched to the end" in remark) == ("z:1: nu = 3", True)
