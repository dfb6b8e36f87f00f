"""Snapshots, undo and redo, on real files with real git."""

import asyncio
import json
import os
import shutil
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.folders import FIXTURES
from support.rig import wait_for
from support.server import calls, says

from quire import Cancel, QuireError, events
from quire.settings.paths import Paths
from quire.settings.schema import UndoSettings
from quire.testing import ScriptedModel, call, say
from quire.workspace.undo import changes, recorder
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.moves import undo
from quire.workspace.undo.report import loss_lines
from quire.workspace.undo.store import UndoStore, open_store

pytestmark = pytest.mark.system

SAMPLE = FIXTURES / "snapshots-v1"


def tree_state(root):
    """Return the mode, link target and content of each path, apart from git's own data."""
    found = {}
    for path in root.rglob("*"):
        if ".git" not in path.parts:
            mode = path.lstat().st_mode
            content = path.read_bytes() if stat.S_ISREG(mode) else None
            found[path.relative_to(root)] = (mode, path.is_symlink() and path.readlink(), content)
    return found


def script_call(rig, text):
    (rig.root / "wreck.sh").write_text(text)
    return call("bash", command=f"bash {rig.root}/wreck.sh")


def store_of(rig):
    return Paths.from_environment().snapshots_of(rig.project)


@pytest.fixture(params=["at once", "in the background"])
def _timing(request, monkeypatch):
    monkeypatch.setattr(recorder, "_QUICK_SECONDS", 99 if request.param == "at once" else 0)


@pytest.mark.usefixtures("_timing")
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


async def test_the_users_index_refs_and_stash_are_untouched(rig):
    rig.commit({"a": "1"})
    rig.put({"a": "stashed"})
    rig.git("stash")
    rig.put({"a": "staged"})
    rig.git("add", "a")

    def git_files():
        return {p: p.read_bytes() for p in (rig.project / ".git").rglob("*") if p.is_file()}

    before = git_files()
    await rig.bash("echo x > a")
    rig.quire("undo")
    assert (rig.text("a"), git_files()) == ("staged", before)


async def test_nested_repositories_and_tracked_files_that_are_ignored_are_covered(rig):
    rig.commit({".gitignore": "*.dat\nout/\n", "ref.dat": "1", "out/keep": "1"})
    rig.put({"lib/a.dat": "1", "lib/b": "1"})
    rig.git("-C", "lib", "init")
    rig.git("-C", "lib", "add", "a.dat")
    before = tree_state(rig.project)
    await rig.bash("rm ref.dat out/keep lib/a.dat lib/b")
    rig.quire("undo")
    assert tree_state(rig.project) == before


async def test_hard_links_are_kept_and_a_new_one_harms_no_other_file(rig):
    rig.put({"a": "a", "c": "c", "d": "d"})
    (rig.project / "b").hardlink_to(rig.project / "a")
    await rig.bash("echo x > a; ln -f d c")
    rig.quire("undo")
    assert [rig.text(name) for name in "abcd"] == ["a", "a", "c", "d"]
    assert (rig.project / "a").samefile(rig.project / "b")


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


async def test_what_the_user_changes_while_the_model_thinks_is_not_the_turns(rig, monkeypatch):
    monkeypatch.setattr(recorder, "_QUICK_SECONDS", 99)
    await rig.play(
        call("bash", command="echo 1 | tee a both"),
        lambda _: rig.put({"mine": "x", "both": "mine"}) or call("bash", command="echo 2 >> both"),
    )
    assert "of yours: both." in rig.quire("undo", expect=1).stderr
    rig.quire("undo", "--force")
    assert os.listdir(rig.project) == ["mine"]


async def test_what_has_no_copy_is_named_and_left_alone(rig):
    rig.configure(undo={"maxFileBytes": 100})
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
async def test_undo_stops_before_removing_what_became_of_data_with_no_copy(rig, command):
    rig.configure(undo={"maxFileBytes": 100})
    rig.commit({".gitignore": "out/\n"})
    rig.put({"out/a": "precious", "big": "x" * 101})
    await asyncio.sleep(0.02)
    await rig.bash(command)
    after = tree_state(rig.project)
    assert "may hold data that has no other copy" in rig.quire("undo", expect=1).stderr
    assert tree_state(rig.project) == after


async def test_force_saves_a_file_of_any_size_before_overwriting_it(rig):
    rig.configure(undo={"maxFileBytes": 100})
    await rig.bash("echo small > a")
    rig.put({"a": "x" * 101})
    rig.quire("undo", "--force")
    rig.quire("redo")
    assert rig.text("a") == "x" * 101


async def test_a_running_job_neither_claims_the_users_edits_nor_hides_an_ignored_write(rig):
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
    assert "of yours: mine." in rig.quire("undo", expect=1).stderr
    output = rig.quire("undo", "--keep-changed").stdout
    assert "restored  a.cfg\n  removed   out/new\n" in output
    assert rig.text("mine") == "x"


async def test_what_another_session_wrote_meanwhile_is_not_undone_unasked(rig):
    waits = rig.play(call("bash", command="touch a; until [ -e b ]; do sleep 0.02; done"), text="A")
    first = asyncio.create_task(waits)
    await asyncio.to_thread(wait_for, (rig.project / "a").exists)
    await rig.run(ScriptedModel(call("write", path="b", content=""), say("Ok.")))
    await first
    turns = json.loads(rig.quire("diff", "--list", "--json").stdout)["turns"]
    assert "of yours: b." in rig.quire("undo", turns[-1]["turn"], expect=1).stderr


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


@pytest.mark.parametrize("folder", [".", "sub"])
async def test_a_commit_stays_and_undo_says_so(rig, folder):
    rig.commit({f"{folder}/a": "1"})
    rig.project = (rig.project / folder).resolve()
    await rig.bash("echo 2 > a && git commit -qam Second")
    assert ".git (changed; git's own data)" in rig.quire("undo").stdout
    assert rig.text("a") == "1"


async def test_past_the_budget_the_largest_parts_are_left_but_edits_are_saved(rig):
    rig.configure(undo={"maxFiles": 20})
    rig.put({f"data/{n}": "1" for n in range(30)} | {"src/a": "1"})
    await rig.play(
        call("bash", command="rm data/0 src/a"),
        call("edit", path="data/1", edits=[{"oldText": "1", "newText": "2"}]),
    )
    assert "cannot be undone, though write and edit can: data" in rig.notices
    assert "data (changed; beyond undo.maxFiles" in rig.quire("undo").stdout
    assert (rig.text("src/a"), rig.text("data/1")) == ("1", "1")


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


async def test_a_change_while_only_a_job_runs_may_be_the_users(rig):
    job = call("bash", command="until [ -e mine ]; do sleep 0.02; done", background=True)
    async with rig.open(ScriptedModel(job, say("Ok."))) as session:
        await session.run("Go.")
        rig.put({"mine": "x"})
        await asyncio.to_thread(wait_for, lambda: len(rig.seen(events.JobChanged)) == 2)
        with pytest.raises(QuireError, match="of yours: mine"):
            await session.undo()


@pytest.mark.usefixtures("_timing")
async def test_a_cancelled_turn_can_be_undone(rig):
    rig.put({"a": "1"})
    async with rig.open(ScriptedModel(call("bash", command="rm a; echo; sleep 999"))) as session:
        session.subscribe(lambda e: isinstance(e, events.ToolOutput) and session.send(Cancel()))
        assert (await session.run("Go.")).changed == ("a",)
        await session.undo()
    assert rig.text("a") == "1"


@pytest.mark.parametrize("worked_on", [False, True])
def test_a_killed_turn_can_be_undone(rig, worked_on):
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


def test_a_turn_that_only_reads_takes_no_snapshot(rig):
    rig.serve(calls("ls"), says("Ok."))
    rig.quire("run", "Go.")
    assert not store_of(rig).parent.exists()
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr


async def test_without_a_snapshot_nothing_is_changed(rig):
    store_of(rig).parent.parent.mkdir()
    store_of(rig).parent.touch()
    assert "Not run, as it could not be undone" in await rig.use("write", path="a", content="x")
    assert not os.listdir(rig.project)


async def test_a_project_that_holds_quires_home_does_not_copy_it(rig):
    rig.project = rig.root
    await rig.bash("touch a")
    assert rig.quire("undo").stdout.splitlines()[1:] == ["  removed   a"]


async def test_old_snapshots_are_pruned_and_the_rest_still_work(rig):
    rig.configure(undo={"keepTurns": 1})
    rig.put({"a": "first"})
    first = rig.git("hash-object", "a").strip()
    await rig.bash("echo second > a")
    (abandoned := store_of(rig).with_name("abandoned")).mkdir()
    (patient := abandoned.with_name("patient")).mkdir()
    (patient / "pruned").write_text("99999")
    for folder in (abandoned, patient):
        os.utime(folder, (0, 0))
    for path in store_of(rig).rglob("*"):
        os.utime(path, (0, time.time() - 2 * 86400))
    await rig.bash("echo third > a")
    assert subprocess.run(["git", "--git-dir", store_of(rig), "cat-file", "-e", first]).returncode
    assert (abandoned.exists(), patient.exists()) == (False, True)
    rig.quire("undo")
    assert rig.text("a") == "second\n"
    rig.quire("undo", expect=1)


async def test_a_turn_that_is_pruned_between_listing_and_reading_is_passed_over(rig):
    rig.put({"a": "first"})
    await rig.bash("echo second > a")
    (store_of(rig) / "turns/listed.jsonl").symlink_to("gone")
    rig.quire("undo")
    assert rig.text("a") == "first"


async def test_the_version_1_sample_can_be_undone(rig):
    rig.put({"a.txt": "new\n"})
    (rig.project / "a.txt").chmod(0o644)
    async with open_store(Paths.from_environment(), rig.project) as store:
        store.create()
        shutil.copytree(SAMPLE, store.folder, dirs_exist_ok=True)
        await undo(store, None, "stop")
    assert tree_state(rig.project) == {Path("a.txt"): (0o100600, False, b"old\n")}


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
            watcher = recorder.ChangeRecorder(store, "session", "task", rig.events.append)
            for steps in commands:
                async with watcher.watch():
                    apply_steps(rig.project, steps)
                await watcher.position()
            turn = watcher.log.header.id
            await watcher.aclose()
            assert not (await undo(store, turn, "stop")).lost
            assert tree_state(rig.project) == before

    @settings(max_examples=25)
    @given(STEPS, st.lists(STEPS, min_size=1, max_size=3))
    def check(first, commands):
        shutil.rmtree(rig.project)
        rig.project.mkdir()
        asyncio.run(round_trip(first, commands))

    check()
    assert not rig.notices


def test_a_newer_log_is_refused_whatever_its_header_holds(rig):
    store = UndoStore(Paths.from_environment(), rig.project, None, UndoSettings())
    store.create()
    (store.folder / "turns/a.jsonl").write_text('{"version": 2, "owner": {"host": "h"}}')
    with pytest.raises(QuireError, match="from a newer Quire"):
        read_logs(store)


async def test_why_a_path_has_no_copy_is_stored_as_a_code_and_shown_in_words(rig):
    rig.put({".gitignore": "out\n", "out": "1"})
    await rig.play(script_call(rig, "rm out"))
    stored = [json.loads(each.read_text()) for each in store_of(rig).glob("notes/*")]
    assert {"out": "ignored"} in [notes.get("uncopied") for notes in stored]
    assert "out (deleted; ignored by git)" in rig.quire("diff").stderr


def test_the_many_losses_of_one_folder_take_one_line():
    lost = {f"build/{n}.o": "ignored" for n in range(4)} | {"build/big": "large", "a": "ignored"}
    assert loss_lines(lost, "Lost:")[1:] == [
        "  4 paths in build/ (ignored)",
        "  build/big (large)",
        "  a (ignored)",
    ]


async def test_the_spans_of_a_turn_are_compared_in_batches(rig, monkeypatch):
    monkeypatch.setattr(changes, "_SPANS_AT_ONCE", 2)
    rig.put({"a": "0\n"})
    commands = ["echo 1 | tee a", "mkdir d", "touch 'x\ny' z", "true", "rm z", "echo 2 | tee a"]
    await rig.play(*(call("bash", command=each) for each in commands))
    async with open_store(Paths.from_environment(), rig.project) as store:
        (log,) = read_logs(store)
        spans = [sorted(each) async for *_, each in changes.changes_in_spans(store, log.marks)]
    assert spans == [["a"], ["d"], ["x\ny", "z"], ["z"], ["a"]]


@pytest.mark.parametrize("which", [0, -1])
async def test_a_missing_tree_is_never_taken_for_no_change(rig, which):
    rig.put({"a": "0\n"})
    await rig.bash("echo 1 | tee a")
    async with open_store(Paths.from_environment(), rig.project) as store:
        (log,) = read_logs(store)
    tree = log.marks[which].snapshot.tree
    (store_of(rig) / "objects" / tree[:2] / tree[2:]).unlink()
    assert "is damaged: a tree is missing" in rig.quire("undo", expect=1).stderr
    assert rig.text("a") == "1\n"
