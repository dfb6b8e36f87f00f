"""The snapshots that stand in where writes cannot be intercepted."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import wait_for
from support.server import calls
from support.undo import (
    in_fallback,
    logs_of,
    run_scripts,
    script_call,
    store_of,
    tree_state,
    undo,
    use_backend,
)

from quire import Cancel, QuireError, events
from quire.settings.paths import Paths
from quire.settings.project_ids import STAMP_NAME
from quire.testing import ScriptedModel, call, say
from quire.workspace.undo import changes, moves, scanned
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import open_store

pytestmark = pytest.mark.system


@pytest.mark.parametrize("in_git", [True, False])
@in_fallback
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
    assert "Undo falls back on snapshots" in rig.notices
    assert (rig.text("same"), Path("private") in after) == ("2", False)
    assert "Not restored" not in rig.quire("undo").stdout
    assert tree_state(rig.project) == before
    rig.quire("redo")
    assert tree_state(rig.project) == after
    rig.quire("undo")
    assert tree_state(rig.project) == before


@in_fallback
async def test_the_users_index_refs_and_stash_are_untouched(rig):
    rig.commit({"a": "1"})
    rig.put({"a": "stashed"})
    rig.git("stash")
    rig.put({"a": "staged"})
    rig.git("add", "a")

    def git_files():
        return tree_state(rig.project / ".git", without=[STAMP_NAME])

    before = git_files()
    await rig.bash("echo x > a")
    rig.quire("undo")
    assert (rig.text("a"), git_files()) == ("staged", before)


@in_fallback
async def test_nested_repositories_and_tracked_files_that_are_ignored_are_covered(rig):
    rig.commit({".gitignore": "*.dat\nout/\n", "ref.dat": "1", "out/keep": "1"})
    rig.put({"lib/a.dat": "1", "lib/b": "1"})
    rig.git("-C", "lib", "init")
    rig.git("-C", "lib", "add", "a.dat")
    before = tree_state(rig.project)
    await rig.bash("rm ref.dat out/keep lib/a.dat lib/b")
    rig.quire("undo")
    assert tree_state(rig.project) == before


@in_fallback
async def test_hard_links_are_kept_and_a_new_one_harms_no_other_file(rig):
    rig.put({"a": "a", "c": "c", "d": "d"})
    (rig.project / "b").hardlink_to(rig.project / "a")
    await rig.bash("echo x > a; ln -f d c")
    rig.quire("undo")
    assert [rig.text(name) for name in "abcd"] == ["a", "a", "c", "d"]
    assert (rig.project / "a").samefile(rig.project / "b")


@pytest.mark.parametrize("command", ["rm a", "rm a b", "mv a c", "sed -i s/1/2/ a"])
@in_fallback
async def test_a_name_that_a_file_lost_is_a_hard_link_again(rig, command):
    rig.put({"a": "1"})
    (rig.project / "b").hardlink_to(rig.project / "a")
    await rig.bash(command)
    await undo(rig)
    assert (rig.text("a"), (rig.project / "a").samefile(rig.project / "b")) == ("1", True)


@in_fallback
async def test_a_lost_name_is_not_joined_to_one_that_the_user_has_changed(rig):
    rig.put({"a": "1"})
    (rig.project / "b").hardlink_to(rig.project / "a")
    await rig.bash("rm a")
    (rig.project / "b").write_text("2")
    await undo(rig)
    assert (rig.text("a"), rig.text("b")) == ("1", "2")


@in_fallback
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


@in_fallback
async def test_what_the_user_changes_while_the_model_thinks_is_not_the_turns(rig):
    await rig.play(
        call("bash", command="echo 1 | tee a both"),
        lambda _: rig.put({"mine": "x", "both": "mine"}) or call("bash", command="echo 2 >> both"),
    )
    assert "of yours: both." in rig.quire("undo", expect=1).stderr
    rig.quire("undo", "--force")
    assert os.listdir(rig.project) == ["mine"]


@in_fallback
async def test_what_has_no_copy_is_read_only_to_commands_but_builds_are_not(rig):
    use_backend(rig, "bubblewrap", maxFileBytes=100)
    rig.commit({".gitignore": "results/\nbuild/\n"})
    kept = {"results/a": "1", "big": "x" * 101}
    rig.put(kept | {"build/a": "1", "small": "1"})
    head = rig.text(".git/HEAD")
    await run_scripts(rig, "for f in results/a big .git/HEAD build/a small; do rm $f || :; done")
    assert {name: rig.text(name) for name in kept} == kept
    assert rig.text(".git/HEAD") == head
    assert not (rig.project / "build/a").exists()
    await undo(rig)
    assert rig.text("small") == "1"


@in_fallback
async def test_an_object_left_empty_by_a_power_cut_is_not_trusted(rig):
    rig.put({"a": "mine\n"})
    await rig.bash("touch b")
    name = rig.git("hash-object", "a").strip()
    (saved := store_of(rig) / "objects" / name[:2] / name[2:]).unlink()
    saved.touch()
    await rig.bash("rm a")
    await undo(rig)
    assert rig.text("a") == "mine\n"


@in_fallback
async def test_what_has_no_copy_is_named_and_left_alone(rig):
    use_backend(rig, "off", maxFileBytes=100)
    rig.commit({".gitignore": "out/\n*.o\ndata/\nidle/\n"})
    rig.put({"out/deep/a": "1", "a.o": "1", "big": "x" * 101, "data/a": "1", "idle/a": "1"})
    await asyncio.sleep(0.02)
    await rig.bash(
        "echo 2 > out/deep/a; rm a.o; echo >> big; seq 99 > huge; sed -i /data/d .gitignore"
    )
    output = rig.quire("undo").stdout.partition("Not restored:\n")[2]
    assert output.splitlines() == [
        "  a.o (deleted; ignored by git)",
        "  big (changed; over undo.maxFileBytes)",
        "  huge (created; over undo.maxFileBytes)",
        "  out (changed; ignored by git)",
    ]
    assert rig.text("data/a") == "1"
    assert "data/" in rig.text(".gitignore")


@pytest.mark.parametrize("command", ["mv out old", "mv out/a .", "gzip big"])
@in_fallback
async def test_undo_stops_before_removing_what_became_of_data_with_no_copy(rig, command):
    use_backend(rig, "off", maxFileBytes=100)
    rig.commit({".gitignore": "out/\n"})
    rig.put({"out/a": "precious", "big": "x" * 101})
    await asyncio.sleep(0.02)
    await rig.bash(command)
    after = tree_state(rig.project)
    assert "may hold data that has no other copy" in rig.quire("undo", expect=1).stderr
    assert tree_state(rig.project) == after


@in_fallback
async def test_a_running_job_neither_claims_the_users_edits_nor_hides_an_ignored_write(
    rig, monkeypatch
):
    monkeypatch.setattr(changes, "_MOMENT_SECONDS", 0)
    rig.commit({".gitignore": "*.cfg\nout/\n"})
    rig.put({"a.cfg": "1", "out/other": ""})
    model = ScriptedModel(
        *(call("bash", command="sleep 999", background=True), say("Ok.")),
        lambda _: rig.put({"mine": "x"}) or call("write", path="out/new", content="x"),
        call("edit", path="a.cfg", edits=[{"oldText": "1", "newText": "2"}]),
        say("Ok."),
    )
    async with rig.open(model) as session:
        await session.run("Start it.")
        assert (await session.run("Go on.")).changed == ("a.cfg", "out/new")
    assert (await undo(rig)).files == ["a.cfg", "out/new"]
    with pytest.raises(QuireError, match="of yours: mine"):
        await undo(rig)
    assert rig.text("mine") == "x"


@in_fallback
async def test_what_another_session_wrote_meanwhile_is_not_undone_unasked(rig):
    waits = rig.play(call("bash", command="touch a; until [ -e b ]; do sleep 0.02; done"), text="A")
    first = asyncio.create_task(waits)
    await asyncio.to_thread(wait_for, (rig.project / "a").exists)
    await rig.run(ScriptedModel(call("write", path="b", content=""), say("Ok.")))
    await first
    turns = json.loads(rig.quire("diff", "--list", "--json").stdout)["turns"]
    assert "of yours: b." in rig.quire("undo", turns[-1]["turn"], expect=1).stderr


@in_fallback
async def test_a_commit_stays_and_undo_says_so(rig):
    rig.commit({"a": "1"})
    await rig.play(
        call("bash", command="echo 2 > a"), call("bash", command="git commit -qam Second")
    )
    assert ".git (changed; git's own data)" in rig.quire("undo").stdout
    assert rig.text("a") == "1"


@in_fallback
async def test_past_the_budget_the_largest_parts_are_left_but_edits_are_saved(rig):
    use_backend(rig, "off", maxFiles=20)
    rig.put({f"data/{n}": "1" for n in range(30)} | {"src/a": "1"})
    await rig.play(
        call("edit", path="data/1", edits=[{"oldText": "1", "newText": "2"}]),
        call("bash", command="rm data/0 src/a"),
    )
    assert "so snapshots leave out data." in rig.notices
    assert "data (changed; beyond undo.maxFiles" in rig.quire("undo").stdout
    assert (rig.text("src/a"), rig.text("data/1")) == ("1", "1")


@in_fallback
async def test_a_change_while_only_a_job_runs_may_be_the_users(rig, monkeypatch):
    monkeypatch.setattr(changes, "_MOMENT_SECONDS", 0)
    job = call("bash", command="until [ -e mine ]; do sleep 0.02; done", background=True)
    async with rig.open(ScriptedModel(job, say("Ok."))) as session:
        await session.run("Go.")
        rig.put({"mine": "x"})
        await asyncio.to_thread(wait_for, lambda: len(rig.seen(events.JobChanged)) == 2)
        with pytest.raises(QuireError, match="of yours: mine"):
            await session.undo()


@in_fallback
async def test_a_cancelled_turn_can_be_undone(rig):
    rig.put({"a": "1"})
    async with rig.open(ScriptedModel(call("bash", command="rm a; echo; sleep 999"))) as session:
        session.subscribe(lambda e: isinstance(e, events.ToolOutput) and session.send(Cancel()))
        assert (await session.run("Go.")).changed == ("a",)
        await session.undo()
    assert rig.text("a") == "1"


@pytest.mark.parametrize("worked_on", [False, True])
@in_fallback
async def test_a_killed_turn_can_be_undone(rig, worked_on):
    rig.put({"a": "1"})
    rig.serve(calls("bash", command="rm a; sleep 999"))
    with rig.start("run", "--autonomy", "full-auto", "Go.") as process:
        wait_for(rig.sleepers)
        process.kill()
    if worked_on:
        (log,) = store_of(rig).glob("turns/*")
        os.utime(log, (0, time.time() - 3600))
        rig.put({"mine": "x"})
        assert "of yours: mine." in rig.quire("undo", expect=1).stderr
    rig.quire("undo", *["--keep-changed"] * worked_on)
    assert sorted(os.listdir(rig.project)) == ["a", *["mine"] * worked_on]


@in_fallback
async def test_a_project_that_holds_quires_home_does_not_copy_it(rig):
    rig.project = rig.root
    await rig.bash("touch a")
    assert rig.quire("undo").stdout.splitlines()[1:] == ["  removed   a"]


@in_fallback
async def test_old_snapshots_are_pruned_and_the_rest_still_work(rig):
    rig.configure(undo={"keepTurns": 1})
    rig.put({"a": "first"})
    first = rig.git("hash-object", "a").strip()
    await rig.bash("echo second > a")
    for path in store_of(rig).rglob("*"):
        os.utime(path, (0, time.time() - 2 * 86400))
    await rig.bash("echo third > a")
    assert subprocess.run(["git", "--git-dir", store_of(rig), "cat-file", "-e", first]).returncode
    rig.quire("undo")
    assert rig.text("a") == "second\n"
    rig.quire("undo", expect=1)


@in_fallback
async def test_why_a_path_has_no_copy_is_stored_as_a_code_and_shown_in_words(rig):
    use_backend(rig, "off")
    rig.put({".gitignore": "out\n", "out": "1"})
    await rig.play(script_call(rig, "rm out"))
    stored = [json.loads(each.read_text()) for each in store_of(rig).glob("notes/*")]
    assert {"out": "ignored"} in [notes.get("uncopied") for notes in stored]
    assert "out (deleted; ignored by git)" in rig.quire("diff").stderr


@in_fallback
async def test_the_spans_of_a_turn_are_compared_in_batches(rig, monkeypatch):
    monkeypatch.setattr(scanned, "_SLICES_AT_ONCE", 2)
    rig.put({"a": "0\n"})
    commands = ["echo 1 | tee a", "mkdir d", "touch 'x\ny' z", "true", "rm z", "echo 2 | tee a"]
    await rig.play(*(call("bash", command=each) for each in commands))
    async with open_store(Paths.from_environment(), rig.project) as store:
        (log,) = logs_of(rig)
        spans = [sorted(each) async for *_, each in scanned.differences_in_slices(store, log.marks)]
    assert spans == [["a"], ["d"], ["x\ny", "z"], ["z"], ["a"]]


@pytest.mark.parametrize("which", [0, -1])
@in_fallback
async def test_a_missing_tree_is_never_taken_for_no_change(rig, which):
    rig.put({"a": "0\n"})
    await rig.bash("echo 1 | tee a")
    (log,) = logs_of(rig)
    tree = log.marks[which].snapshot.tree
    (store_of(rig) / "objects" / tree[:2] / tree[2:]).unlink()
    assert "is damaged: a tree is missing" in rig.quire("undo", expect=1).stderr
    assert rig.text("a") == "1\n"


PATHS = st.sampled_from(["a", "b", "a/c", "a/c/d", "b/e"])
VERBS = st.sampled_from(["write", "folder", "remove", "link", "mode"])
STEPS = st.lists(st.tuples(VERBS, PATHS, st.integers(0, 2)), max_size=6)


def apply_steps(root, steps):
    for verb, name, number in steps:
        path = root / name
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            match verb:
                case "write":
                    path.write_text(str(number))
                case "folder":
                    path.mkdir()
                case "remove":
                    subprocess.run(["rm", "-rf", path], capture_output=True)
                case "link":
                    path.symlink_to(root / ("a", "b", "none")[number])
                case "mode":
                    path.chmod((0o700, 0o755, 0o744)[number])


def test_undo_reverses_any_changes(rig):
    async def round_trip(first, commands):
        async with open_store(Paths.from_environment(), rig.project) as store:
            apply_steps(rig.project, first)
            before = tree_state(rig.project)
            recorder = ChangeRecorder(store, "session", rig.events.append)
            recorder.begin_turn("task")
            for steps in commands:
                async with recorder.span(scan=True):
                    apply_steps(rig.project, steps)
            recorder.close()
            assert not (await moves.undo(store, logs_of(rig)[-1].header.id, "stop")).lost
            assert tree_state(rig.project) == before

    @settings(max_examples=25)
    @given(STEPS, st.lists(STEPS, min_size=1, max_size=3))
    def check(first, commands):
        shutil.rmtree(rig.project)
        rig.project.mkdir()
        asyncio.run(round_trip(first, commands))

    check()
    assert not rig.notices
