"""The tree of a project's source files, and which changes count as changes to source."""

import os

import pytest
from support.rig import need

from quire.settings.paths import Paths
from quire.testing import call
from quire.workspace.undo.sources import present_tree
from quire.workspace.undo.store import open_store

FILES = {"a.c": "int a;\n", "src/b.f90": "end\n", ".gitignore": "*.log\nout/\n"}


async def tree_of(rig):
    async with open_store(Paths.from_environment(), rig.project) as store:
        return await present_tree(store)


def gits_tree(rig):
    rig.git("add", "-A")
    return rig.git("write-tree").strip()


@pytest.mark.parametrize("index", ["plain", "split", "version 4", "damaged", "missing"])
async def test_the_tree_is_the_one_that_git_would_commit(rig, index):
    rig.commit(FILES | {"gone.c": "", "run.sh": ""})
    rig.put({"a.c": "int b;\n", "new/c.c": "int c;\n", "run.log": "", "out/x": "", "é \n": "odd"})
    (rig.project / "gone.c").unlink()
    (rig.project / "run.sh").chmod(0o755)
    (rig.project / "link").symlink_to("a.c")
    if index == "split":
        rig.git("update-index", "--split-index")
    elif index == "version 4":
        rig.git("update-index", "--index-version", "4")
    elif index != "plain":
        (rig.project / ".git/index").unlink()
        rig.put({".git/index": "DIRC"} if index == "damaged" else {})
    tree = await tree_of(rig)
    (rig.project / ".git/index").unlink(missing_ok=True)
    assert tree == gits_tree(rig)


async def test_a_later_tree_follows_the_files_and_not_the_earlier_one(rig):
    rig.commit(FILES)
    rig.put({"draft.c": "int d;\n", "notes": "n\n"})
    await tree_of(rig)
    (rig.project / "draft.c").unlink()
    (rig.project / "a.c").unlink()
    rig.put({"a.c/inner": "a folder now\n", "notes": "m\n"})
    assert await tree_of(rig) == gits_tree(rig)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
async def test_a_file_that_git_is_told_to_pass_over_is_still_watched(rig, flag):
    rig.commit(FILES)
    rig.git("update-index", flag, "a.c")
    before = await tree_of(rig)
    rig.put({"a.c": "int changed;\n"})
    assert await tree_of(rig) != before


async def test_a_build_folder_is_left_out_even_if_git_does_not_ignore_it(rig):
    rig.commit(FILES)
    before = await tree_of(rig)
    rig.put({"b/CMakeCache.txt": "", "b/deep/made.c": "int made;\n"})
    assert await tree_of(rig) == before


@pytest.mark.parametrize(("name", "size"), [("field.h5", 10), ("field.txt", 300_000)])
async def test_data_goes_by_its_size_and_time(rig, name, size):
    rig.commit(FILES)
    rig.put({name: "1" * size})
    path = rig.project / name
    os.utime(path, (1_000, 1_000))
    first = await tree_of(rig)
    rig.put({name: "2" * size})
    os.utime(path, (1_000, 1_000))
    assert await tree_of(rig) == first
    os.utime(path, (2_000, 2_000))
    assert await tree_of(rig) != first


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "changed"),
    [
        ("echo 1 > a.c; echo 1 > new.c", ["a.c", "new.c"]),
        ("echo 1 > new.log; mkdir -p out/more; echo 1 > out/more/new", []),
        ("unlink out/result", ["out/result"]),
        ("echo 2 > out/result", ["out/result"]),
        ("mkdir b; touch b/CMakeCache.txt b/made.c", []),
        ("git status; touch a.c; cp a.c copy; mv copy a.c", []),
    ],
)
async def test_a_receipt_names_changes_to_source_and_to_data_that_was_there(rig, command, changed):
    need("bwrap")
    rig.commit(FILES)
    rig.put({"out/result": "1\n"})
    rig.configure(autoCheck=False)
    await rig.bash(command)
    assert rig.receipts[0]["tree"]["changed"] == changed


@pytest.mark.system
async def test_the_two_trees_of_a_receipt_differ_only_by_the_runs_own_changes(rig):
    def edit_as_the_user(_):
        rig.put({"src/b.f90": "! mine\nend\n"})
        return call("bash", command="echo 'int c;' > c.c")

    need("bwrap")
    rig.commit(FILES)
    rig.configure(autoCheck=False)
    await rig.play(call("bash", command="echo 'int b;' > a.c"), edit_as_the_user)
    tree = rig.receipts[0]["tree"]
    assert (tree["changed"], tree["after"]) == (["a.c", "c.c"], gits_tree(rig))
    rig.put({"a.c": FILES["a.c"]})
    (rig.project / "c.c").unlink()
    assert tree["before"] == gits_tree(rig)
