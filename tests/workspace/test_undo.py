"""Turns, and their undo and redo, on real files with real git."""

import asyncio
import json
import os
import struct
import subprocess
import time
from pathlib import Path

import pytest
from support.rig import wait_for
from support.server import calls, says
from support.undo import (
    LARGE,
    ON_LINUX,
    assert_reversible,
    redo,
    run_scripts,
    script_call,
    store_of,
    tree_state,
    undo,
)

from quire import Cancel, QuireError, events
from quire.settings.project_ids import STAMP_NAME
from quire.testing import ScriptedModel, call, say
from quire.workspace.undo.report import loss_lines

pytestmark = [pytest.mark.system, ON_LINUX]


@pytest.mark.parametrize("in_git", [True, False])
async def test_undo_and_redo_are_exact(rig, in_git):
    if in_git:
        rig.commit({"a": "committed\n", ".gitattributes": "* text=auto eol=lf ident\n"})
    odd = os.fsdecode(b"latin-\xe9 \n:*")
    rig.put({"a": "dirty\r\n$Id: x $\r\n", "d/e/f": "deep", "private": "p", "run": "r", odd: "o"})
    rig.put({"to-folder": "f", "to-file/x": "x", "to-link/x": "x", "edited": "one\n", "same": "1"})
    (rig.project / "empty").mkdir(mode=0o700)
    (rig.project / "private").chmod(0o600)
    (rig.project / "link").symlink_to("a")
    before = tree_state(rig.project)
    script = """echo x > a; rm -r d empty private latin* to-folder to-file; chmod 750 run
        ln -sfn run link; mkdir to-folder; touch to-file to-folder/y; mv to-link moved
        ln -s moved to-link; touch -r same t; printf 2 > same; touch -r t same"""
    await rig.play(
        call("edit", path="edited", edits=[{"oldText": "one", "newText": "two"}]),
        call("write", path="new/folder/file", content="x"),
        script_call(rig, script),
        call("bash", command="chmod 640 edited"),
    )
    after = tree_state(rig.project)
    assert (rig.text("same"), Path("private") in after) == ("2", False)
    assert "Not restored" not in rig.quire("undo").stdout
    assert tree_state(rig.project) == before
    rig.quire("redo")
    assert tree_state(rig.project) == after
    rig.quire("undo")
    assert tree_state(rig.project) == before


def access_list(user):
    """Return, as the kernel stores it, a list by which only the owner and `user` may read."""
    entries = [(1, 7, -1), (2, 5, user), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


@pytest.mark.parametrize(
    "script",
    [
        "open('d/shared', 'w').write('new'); open('d/plain', 'w').write('new')",
        "open('new', 'w').write('new'); os.replace('new', 'd/shared')",
        "shutil.rmtree('d')",
        "os.removexattr('d/shared', 'user.origin'); os.setxattr('d', 'user.origin', b'other')",
        "os.chown('d/plain', -1, os.getgid()); os.removexattr('d', 'user.origin')",
    ],
)
async def test_groups_access_lists_and_attributes_come_back(rig, script):
    rig.put({"d/shared": "old", "d/plain": "old"})
    folder = rig.project / "d"
    group = max(os.getgroups() or [os.getgid()]) if os.geteuid() else 1234
    try:
        for path in (folder, folder / "shared"):
            os.chown(path, -1, group if path != folder else -1)
            os.setxattr(path, "user.origin", b"run 7\xff")
            os.setxattr(path, "system.posix_acl_access", access_list(4321))
        os.setxattr(folder, "system.posix_acl_default", access_list(4322))  # which `plain` lacks
    except OSError as error:
        pytest.skip(f"The file system takes no access lists: {error}")

    def state():
        return tree_state(rig.project), {
            path: (path.stat().st_gid, {n: os.getxattr(path, n) for n in os.listxattr(path)})
            for path in rig.project.rglob("*")
        }

    await assert_reversible(rig, f"import os, shutil\n{script}", python=True, state=state)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")
@pytest.mark.parametrize("owner", [(-1, 1234), (1234, -1)], ids=["group", "user"])
@pytest.mark.parametrize("script", ["ln -f b a", "mv b a", "mv a t; mv b a; mv t b"])
async def test_a_strangers_file_that_took_a_name_is_not_overwritten(rig, owner, script):
    rig.put({"a": "first", "b": "second"})
    for name in "ab":
        os.chown(rig.project / name, *owner)
        (rig.project / name).chmod(0o666)
    await assert_reversible(rig, script)


async def test_the_users_index_refs_and_stash_are_untouched(rig):
    rig.commit({"a": "1"})
    rig.put({"a": "stashed"})
    rig.git("stash")
    rig.put({"a": "staged"})
    rig.git("add", "a")

    def git_files():
        files = filter(Path.is_file, (rig.project / ".git").rglob("*"))
        return {path: path.read_bytes() for path in files if path.name != STAMP_NAME}

    before = git_files()
    await rig.bash("echo x > a")
    rig.quire("undo")
    assert (rig.text("a"), git_files()) == ("staged", before)


async def test_turns_are_undone_one_by_one_and_the_model_is_told(rig):
    await rig.play(call("write", path="a", content="1"), text="Make a.")
    await rig.play(call("bash", command="ls"))
    await rig.play(call("bash", command="echo 2 > b"), text="Make b.")
    turns = json.loads(rig.quire("diff", "--list", "--json").stdout)["turns"]
    assert [(turn["task"], turn["files"]) for turn in turns] == [
        ("Make b.", ["b"]),
        ("Make a.", ["a"]),
    ]
    assert rig.quire("undo").stdout == f"Undid turn {turns[0]['turn']}: Make b.\n  removed   b\n"
    rig.quire("undo")
    assert "No turn has changes left" in rig.quire("undo", expect=1).stderr
    model = ScriptedModel(say("Ok."))
    await rig.run(model, resume=turns[0]["sessionId"])
    assert 'undid the changes of the turn "Make b."' in model.requests[0].messages[-2].text
    rig.quire("redo")
    assert os.listdir(rig.project) == ["a"]


async def test_the_note_of_an_undo_names_the_sources_and_folds_a_build(rig):
    await rig.play(call("bash", command="mkdir build; touch build/{1..40}.o main.c"))
    rig.quire("undo")
    model = ScriptedModel(say("Ok."))
    await rig.run(model, resume=rig.ledger.parent.name)
    assert "before it: main.c, build/ (40 files)." in model.requests[0].messages[-2].text


async def test_several_turns_are_undone_and_redone_in_order(rig):
    rig.put({"a": "0\n", "log": LARGE})
    states = [tree_state(rig.project)]
    for script in ("echo 1 | tee -a a log", "mkdir d; mv a log d", "echo 2 > d/log", "rm -r d"):
        await run_scripts(rig, script)
        states.append(tree_state(rig.project))
    for move, expected in ((undo, states[-2::-1]), (redo, states[1:]), (undo, states[-2::-1])):
        for state in expected:
            await move(rig)
            assert tree_state(rig.project) == state


async def test_a_later_turn_that_only_touches_a_large_file_causes_no_conflict(rig):
    rig.put({"log": LARGE})
    await run_scripts(rig, "echo more >> log")
    await run_scripts(rig, "touch -d tomorrow log")
    await undo(rig)
    assert rig.bytes("log") == LARGE


async def test_diff_is_the_same_after_an_undo_and_a_redo(rig):
    rig.put({"deleted": "first\n", "replaced": "second\n", "written": "third\n"})
    rig.put({"moved": "4\n", "mode": "5\n", "log": "6\n"})
    script = "rm deleted; sed -i s/second/2/ replaced; echo 3 > written"
    await run_scripts(rig, f"{script}; mv moved there; chmod +x mode; echo 7 >> log")
    patch = rig.quire("diff").stdout
    assert {"-first", "-second", "-third"} <= set(patch.splitlines())
    for _ in range(2):
        await undo(rig)
        await redo(rig)
        assert rig.quire("diff").stdout == patch


async def test_diff_is_a_patch_that_git_applies(rig):
    rig.commit({"a": b"caf\xe9\r\n"})
    await rig.bash("echo new >> a; printf 'b\\0' > b")
    after = tree_state(rig.project)
    with rig.start("diff", text=False) as process:
        patch, _ = process.communicate()
    assert rig.quire("diff", "--stat").stdout == "changed   a\ncreated   b\n"
    rig.quire("undo")
    subprocess.run(["git", "apply"], input=patch, cwd=rig.project, check=True)
    assert tree_state(rig.project) == after


async def test_diff_lists_what_is_not_source_with_its_size(rig):
    rig.commit({".gitignore": "*.h5\n", "a": "1\n"})
    rig.put({"run.h5": LARGE})
    await run_scripts(rig, "echo 2 > a; rm run.h5")
    assert rig.quire("diff").stdout.endswith("-1\n+2\n\nOther files:\ndeleted   run.h5 (1MB)\n")


async def test_what_the_user_changed_is_named_and_never_lost(rig):
    await rig.bash("echo model > a; echo model > b")
    rig.put({"a": "mine", "unrelated": "mine"})
    assert "may hold changes of yours: a. Use" in rig.quire("undo", expect=1).stderr
    assert rig.text("b") == "model\n"
    assert "a (kept as it was)" in rig.quire("undo", "--keep-changed").stdout
    assert sorted(os.listdir(rig.project)) == ["a", "unrelated"]
    await rig.bash("echo model > a")
    rig.put({"a": "mine again"})
    rig.quire("undo", "--force")
    assert rig.text("a") == "mine"
    rig.quire("redo")
    assert rig.text("a") == "mine again"


async def test_force_saves_a_file_of_any_size_before_overwriting_it(rig):
    rig.configure(undo={"maxFileBytes": 100, "maxBytes": 100})
    await rig.bash("echo small > a")
    rig.put({"a": "x" * 101})
    rig.quire("undo", "--force")
    rig.quire("redo")
    assert rig.text("a") == "x" * 101


async def test_an_undo_that_fails_in_part_can_be_repeated_and_redone(rig):
    rig.put({"a": "1", "b": "1"})
    await rig.bash("rm a b; mkdir a")
    rig.put({"a/mine": ""})
    assert "All was restored but a (" in rig.quire("undo", expect=1).stderr
    (rig.project / "a/mine").unlink()
    rig.quire("undo")
    assert (rig.text("a"), rig.text("b")) == ("1", "1")
    rig.quire("redo")
    assert os.listdir(rig.project) == ["a"]


async def test_a_folder_that_stays_is_not_said_to_be_removed(rig):
    await rig.bash("mkdir d e")
    rig.put({"d/mine": ""})
    assert rig.quire("undo").stdout.splitlines()[1:] == ["  removed   e/"]


async def test_undo_refuses_while_a_job_runs(rig):
    job = call("bash", command="touch a; sleep 999", background=True)
    async with rig.open(
        ScriptedModel(job, say("Ok."), call("jobs", action="stop"), say("Ok."))
    ) as session:
        await session.run("Go.")
        await asyncio.to_thread(wait_for, rig.sleepers)
        assert "has a turn or a job running" in rig.quire("undo", expect=1).stderr
        with pytest.raises(QuireError, match="job running"):
            await session.undo()
        await session.run("Stop it.")
        assert (await session.undo(on_conflict="overwrite")).files == ["a"]


async def test_a_cancelled_turn_can_be_undone(rig):
    rig.put({"a": "1"})
    async with rig.open(ScriptedModel(call("bash", command="rm a; echo; sleep 999"))) as session:
        session.subscribe(lambda e: isinstance(e, events.ToolOutput) and session.send(Cancel()))
        assert (await session.run("Go.")).changed == ("a",)
        await session.undo()
    assert rig.text("a") == "1"


@pytest.mark.parametrize("worked_on", [False, True])
def test_a_killed_turn_can_be_undone(rig, worked_on):
    rig.put({"a": "1", "open": "1"})
    rig.serve(calls("bash", command="rm a; sleep 999 > open"))
    with rig.start("run", "--autonomy", "full-auto", "Go.") as process:
        wait_for(rig.sleepers)
        process.kill()
    rig.put({"mine": "x"})
    if worked_on:
        (log,) = store_of(rig).glob("turns/*")
        os.utime(log, (0, time.time() - 3600))
        rig.put({"open": "mine"})
        assert "may hold changes of yours:" in rig.quire("undo", expect=1).stderr
    rig.quire("undo", *["--force"] * worked_on)
    assert [rig.text(name) for name in ("a", "open", "mine")] == ["1", "1", "x"]


def test_a_turn_that_only_reads_makes_no_store(rig):
    rig.serve(calls("ls"), says("Ok."))
    rig.quire("run", "Go.")
    assert not store_of(rig).parent.exists()
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr


async def test_without_a_store_nothing_is_changed(rig):
    store_of(rig).parent.parent.mkdir()
    store_of(rig).parent.touch()
    assert "Not run, as it could not be undone" in await rig.use("write", path="a", content="x")
    assert not os.listdir(rig.project)


async def test_a_project_that_holds_quires_home_does_not_copy_it(rig):
    rig.project = rig.root
    await rig.bash("touch a")
    assert rig.quire("undo").stdout.splitlines()[1:] == ["  removed   a"]


async def test_a_turn_that_is_pruned_between_listing_and_reading_is_passed_over(rig):
    rig.put({"a": "first"})
    await rig.bash("echo second > a")
    (store_of(rig) / "turns/listed.jsonl").symlink_to("gone")
    rig.quire("undo")
    assert rig.text("a") == "first"


def test_the_many_losses_of_one_folder_take_one_line():
    lost = {f"build/{n}.o": "ignored" for n in range(4)} | {"build/big": "large", "a": "ignored"}
    assert loss_lines(lost, "Lost:")[1:] == [
        "  4 paths in build/ (ignored)",
        "  build/big (large)",
        "  a (ignored)",
    ]
