"""A change belongs to the process that made it, and undo leaves the others."""

import asyncio
import os
import shutil
import tempfile
import threading
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support.rig import answering, wait_for
from support.undo import (
    LARGE,
    ON_LINUX,
    is_settled,
    logs_of,
    run_scripts,
    script_call,
    tree_state,
    undo,
    use_backend,
    written_by_agent,
)

from quire import tool
from quire.core.process import Launch, ignore
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say
from quire.workspace.interception import privileges
from quire.workspace.interception.operations import Operation
from quire.workspace.undo import open_files, saver
from quire.workspace.undo.changes import PathChange
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.log import Settled, TurnLog
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.restore import homes_of
from quire.workspace.undo.saved_files import SavedFiles
from quire.workspace.undo.store import open_store
from quire.workspace.undo.versions import FileVersion

pytestmark = [pytest.mark.system, ON_LINUX]

WAIT = "until [ -e go ]; do sleep .02; done"


async def while_waiting(rig, script, ready, meanwhile):
    """Run a script, and act at its `WAIT` once the path `ready` has been noted as changed."""
    turn = asyncio.create_task(run_scripts(rig, script))
    await asyncio.to_thread(wait_for, lambda: turn.done() or is_settled(rig, ready))
    await meanwhile()
    rig.put({"go": ""})
    await turn


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "off"])
async def test_the_users_edits_during_a_command_are_neither_listed_nor_undone(rig, backend):
    async def edit():
        rig.put({"paper": "mine", "new": "mine"})
        (rig.project / "old").unlink()

    use_backend(rig, backend)
    rig.put({"paper": "old", "old": "old"})
    await while_waiting(rig, f"cat paper > a; {WAIT}; touch b", "a", edit)
    assert (await undo(rig)).files == ["a", "b"]
    assert (sorted(os.listdir(rig.project)), rig.text("paper")) == (["go", "new", "paper"], "mine")


@pytest.mark.parametrize("then", ["true", "echo more >> a"])
async def test_the_users_edit_of_a_file_that_the_command_wrote_earlier_is_a_conflict(rig, then):
    async def edit():
        rig.put({"a": "mine\n"})

    rig.put({"a": "old"})
    await while_waiting(rig, f"echo agent > a; touch b; {WAIT}; {then}", "a", edit)
    assert "of yours: a." in rig.quire("undo", expect=1).stderr
    assert (await undo(rig, "keep")).files == ["b"]
    assert rig.text("a").startswith("mine\n")


async def test_the_users_edit_comes_back_if_the_command_had_only_opened_the_file(rig):
    async def edit():
        rig.put({"a": "mine"})

    rig.put({"a": "old"})
    (rig.project / "twin").hardlink_to(rig.project / "a")
    await while_waiting(rig, f": <> a; {WAIT}; echo agent > a", "a", edit)
    await undo(rig)
    assert (rig.text("a"), rig.text("twin")) == ("mine", "mine")


async def test_what_the_user_changes_while_the_model_thinks_is_not_the_turns(rig):
    await rig.play(
        call("bash", command="echo 1 | tee a both"),
        lambda _: rig.put({"mine": "x", "both": "mine"}) or call("bash", command="echo 2 >> both"),
    )
    assert "of yours: both." in rig.quire("undo", expect=1).stderr
    rig.quire("undo", "--force")
    assert os.listdir(rig.project) == ["mine"]


async def test_another_quires_changes_are_its_own_turns(rig):
    async def other():
        await rig.run(ScriptedModel(call("write", path="b", content=""), say("Ok.")))

    turn = asyncio.create_task(
        rig.run(ScriptedModel(script_call(rig, f"touch a; {WAIT}"), say("Ok.")))
    )
    await asyncio.to_thread(wait_for, (rig.project / "a").exists)
    await other()
    rig.put({"go": ""})
    assert (await turn).changed == ("a",)
    rig.quire("undo", logs_of(rig)[0].header.id)
    assert sorted(os.listdir(rig.project)) == ["b", "go"]


async def test_a_slow_save_does_not_make_the_write_seem_to_be_the_users(rig, monkeypatch):
    def slow_copy(*arguments):
        clock.now += 100
        return copy(*arguments)

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, time=time.time)
    copy = SavedFiles.copy
    monkeypatch.setattr(saver, "time", clock)
    monkeypatch.setattr(SavedFiles, "copy", slow_copy)
    rig.put({"a": "old"})
    async with open_store(Paths.from_environment(), rig.project) as store:
        turn = saver.Saver(store, TurnLog.create(store, "session", "task", None))
        writer = saver.Writer(0, Coverage(store))
        turn.before(writer, Operation("write", str(rig.project / "a"), thread=1))
        assert turn.settle_finished(writer, has_returned=lambda _: False)


@pytest.mark.parametrize(
    "first", ["echo more >> d/log; chmod +x d/a", "mv d e; mv e d2; ln -s d2 d"]
)
async def test_what_a_turn_only_named_survives_its_workers_writes(rig, first):
    async def run(recorder, script):
        async with recorder.span() as span:
            runner = span.intercept(store.runner, Coverage(store))
            assert await runner.run(Launch(["sh", "-ec", script], store.root, None), ignore) == 0
        return span

    rig.put({"d/a": "old", "d/log": LARGE})
    before = tree_state(rig.project)
    async with open_store(Paths.from_environment(), rig.project) as store:
        span = await run(ChangeRecorder(store, "main", ignore), first)
        worker = ChangeRecorder(store, "worker", ignore, span.as_parent)
        await run(worker, "echo longer > d/a; rm d/log")
    await undo(rig)
    assert tree_state(rig.project) == before


async def beside_a_writer(rig, path, script, ready):
    """Run a script while the user's program has a file open, and adds a line to it at `WAIT`."""

    async def write():
        file.write("mine\n")
        file.close()

    rig.put({path: "first\n"})
    file = (rig.project / path).open("a")
    await while_waiting(rig, f"{script}; touch {ready}; {WAIT}", ready, write)


async def test_a_file_that_the_user_is_writing_is_not_changed_by_a_needless_chmod(rig):
    await beside_a_writer(rig, "sim.log", "chmod u+rw sim.log", "a")
    assert (await undo(rig)).files == ["a"]
    assert rig.text("sim.log") == "first\nmine\n"


async def test_a_file_that_the_user_is_writing_moves_back_whole(rig):
    await beside_a_writer(rig, "run/sim.log", "mv run run1", "a")
    assert "of yours: run1/sim.log." in rig.quire("undo", expect=1).stderr
    await undo(rig, "overwrite")
    assert rig.text("run/sim.log") == "first\nmine\n"


async def test_a_file_that_both_have_open_is_shown_as_shared_and_stops_undo(rig):
    await beside_a_writer(rig, "data.db", ": <> data.db", "a")
    assert "may also hold changes of yours: data.db" in rig.quire("diff").stderr
    assert "of yours: data.db." in rig.quire("undo", expect=1).stderr
    assert rig.text("data.db") == "first\nmine\n"


async def test_a_log_that_the_user_has_cut_short_is_not_said_to_be_restored(rig):
    rig.put({"big.log": LARGE})
    await run_scripts(rig, "echo more >> big.log")
    rig.put({"big.log": "short\n"})
    assert "cannot be restored: big.log" in rig.quire("undo", "--force", expect=1).stderr


@pytest.mark.parametrize("is_redone", [False, True])
async def test_a_file_that_was_passed_over_can_be_restored_later(rig, is_redone):
    rig.put({"a": "old", "b": "old"})
    await run_scripts(rig, "echo new | tee a b")
    rig.put({"a": "mine"})
    turn = (await undo(rig, "keep")).log.header.id
    if is_redone:
        rig.quire("redo")
    rig.quire("undo", turn, "--force")
    assert (rig.text("a"), rig.text("b")) == ("old", "old")
    assert "undone already" in rig.quire("undo", turn, expect=1).stderr
    rig.quire("redo")
    assert (rig.text("a"), rig.text("b")) == ("mine", "new\n")


@pytest.mark.parametrize(
    ("name", "is_rebuilt"),
    [("vendor/blob.o", False), ("build/solver.so", False), ("a.o", True), ("b/solver.so", True)],
)
async def test_only_what_a_build_makes_again_goes_unsaved_and_undo_says_so(rig, name, is_rebuilt):
    rig.configure(undo={"maxBytes": 100})
    rig.put({name: b"\x7fELF" + bytes(100), "a.c": "", "b/CMakeCache.txt": ""})
    await run_scripts(rig, f"rm {name}")
    done = await undo(rig)
    assert (name in done.lost, name in done.files) == (is_rebuilt, not is_rebuilt)
    assert (rig.project / name).exists() != is_rebuilt


def test_a_file_is_not_kept_for_having_had_the_number_of_one_that_the_user_changed():
    old, new = (FileVersion("file", size=3, inode=n, saved=f"{n}.a") for n in (1, 2))
    changes = {
        "a": PathChange(old, replace(old, inode=3), named=True),
        "b": PathChange(new, replace(new, inode=1), named=True),
    }
    assert homes_of(changes) == {}


async def approving(rig, own_tool):
    """Run a turn with one call of a tool that declares no effects."""
    model = ScriptedModel(call(own_tool.name), say("Ok."))
    async with rig.open(model, tools=[own_tool], attended=True) as session:
        answering(session, allow=True)
        await session.run("Go.")


async def test_a_python_tools_own_writes_are_saved_and_all_else_is_in_doubt(rig):
    def in_project(name):
        return rig.project / name

    @tool()
    def tidy() -> str:
        """Change files, while another thread does too."""
        in_project("out/a").write_text("2")
        shutil.rmtree(in_project("old"))
        in_project("new/deep").mkdir(parents=True)
        in_project("moved").rename(in_project("new/deep/moved"))
        in_project("link").symlink_to("run")
        in_project("link").chmod(0o700)
        with in_project("log").open("a") as log:
            log.write("2")
        (user := threading.Thread(target=in_project("paper").write_text, args=["mine"])).start()
        user.join()
        return "Done."

    rig.commit({".gitignore": "out/\n"})
    rig.put(dict.fromkeys(["out/a", "old/deep/b", "moved", "run", "log", "paper"], "1"))
    before = tree_state(rig.project, without=[".git", ".quire", "paper"])
    await approving(rig, tidy)
    assert " ".join(written_by_agent(rig)) == "link log moved new/deep/moved old/deep/b out/a run"
    assert "of yours: paper." in rig.quire("undo", expect=1).stderr
    await undo(rig, "keep")
    assert tree_state(rig.project, without=[".git", ".quire", "paper"]) == before
    assert rig.text("paper") == "mine"


async def test_a_python_tools_deletion_is_saved_in_a_project_apart_from_the_store(rig):
    @tool()
    def tidy() -> str:
        """Delete a file."""
        (rig.project / "a").unlink()
        return "Done."

    rig.put({"a": "1"})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (rig.home / "state").symlink_to(folder)
        await approving(rig, tidy)
        assert (await undo(rig)).files == ["a"]
    assert rig.text("a") == "1"


async def test_an_edit_during_a_privileged_command_is_neither_signed_nor_undone(rig, monkeypatch):
    monkeypatch.setattr(privileges, "os", SimpleNamespace(geteuid=lambda: 1000))
    use_backend(rig, "off")
    rig.put({"paper": "old"})
    waits = call("bash", command=f"touch a apptainer; {WAIT}")
    turn = asyncio.create_task(rig.play(call("write", path="own", content="x"), waits))
    await asyncio.to_thread(wait_for, lambda: turn.done() or (rig.project / "a").exists())
    rig.put({"paper": "mine", "go": ""})
    await turn
    assert written_by_agent(rig) == ["own"]
    assert "of yours: a, apptainer, go, paper." in rig.quire("undo", expect=1).stderr
    assert (await undo(rig, "keep")).files == ["own"]
    assert rig.text("paper") == "mine"


@pytest.mark.parametrize(
    ("command", "is_privileged"),
    [
        ("make && /usr/bin/sudo make install", True),
        ("sh -c 'mpirun apptainer exec a.sif sim'", True),
        ("podman-compose up", True),
        ("npx podman-mcp-server@latest", True),
        ("./run-singularity.sh", True),
        ("sed -i s/a/b/ docs/singularity.md", False),
        ("/home/su/bin/tidy --case su-3 'su(2)'", False),
        ("./submit.sh", False),
    ],
)
def test_only_a_privileged_programs_own_name_ends_interception(monkeypatch, command, is_privileged):
    monkeypatch.setattr(privileges, "os", SimpleNamespace(geteuid=lambda: 1000))
    assert privileges.needs_privileges(command) is is_privileged


@pytest.mark.parametrize(("kind", "told"), [("ext4", True), ("nfs4", None)])
def test_a_refused_lease_tells_nothing_on_nfs(tmp_path, monkeypatch, kind, told):
    (mounts := tmp_path / "mountinfo").touch()
    device = mounts.stat().st_dev
    mounts.write_text(f"1 1 {os.major(device)}:{os.minor(device)} / / rw shared:1 - {kind} x rw\n")
    monkeypatch.setattr("quire.workspace.mounts.MOUNT_TABLE", mounts)
    uncached = open_files._leases_need_server.__wrapped__
    monkeypatch.setattr(open_files, "_leases_need_server", uncached)
    with mounts.open("a"):
        assert open_files.is_being_written(str(mounts)) is told


async def test_a_diff_does_not_disown_what_a_leftover_process_goes_on_to_write(rig):
    def is_closed_twice():
        (log,) = logs_of(rig)
        return sum(isinstance(each, Settled) and not each.is_open for each in log.path_lines()) >= 2

    rig.put({"out": "old\n"})
    script = f"(echo one; {WAIT}; echo two) > out 2>&1 & until grep -q one out; do :; done"
    async with rig.open(ScriptedModel(script_call(rig, script), say("Done."))) as session:
        await session.run("Go.")
        assert "+one" in (await asyncio.to_thread(rig.quire, "diff")).stdout
        rig.put({"go": ""})
        await asyncio.to_thread(wait_for, is_closed_twice)
    assert "+two" in rig.quire("diff").stdout
    await undo(rig)
    assert rig.text("out") == "old\n"
