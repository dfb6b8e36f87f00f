"""A project has one root from any subfolder, and one id wherever it moves."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.folders import FIXTURES
from support.server import calls, says

from quire import open_session
from quire.core.errors import UsageError
from quire.core.events import ToolEnded
from quire.core.records import now
from quire.settings.paths import Paths
from quire.settings.project_ids import ProjectRegistry, project_key
from quire.settings.project_root import enter_project, find_project_root, find_undo_root
from quire.storage import folder_identity
from quire.testing import ScriptedModel, call, say

GIT = ".git/HEAD"
SETTINGS = ".quire/settings.yaml"


def state():
    return Paths.from_environment().state


def enter(folder):
    """Record a project as a session does, and return its id."""
    return Paths.from_environment().id_of(enter_project(state(), folder, stores_data=True))


def make(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n")
    return folder


def sent(model):
    return "\n".join(message.text for message in model.requests[-1].messages)


async def run_in(folder, *replies, text="Go.", **options):
    model = ScriptedModel(*replies, say("Done."), say("Done."))
    async with open_session(folder, model=model, **{"autonomy": "full-auto"} | options) as session:
        await session.run(text)
    return session, model


async def store_as_the_first_release_did(folder, *replies, text="Go."):
    os.environ["QUIRE_PROJECT_DIR"] = str(folder)
    session, _ = await run_in(folder, *replies, text=text)
    del os.environ["QUIRE_PROJECT_DIR"]
    (state() / "projects.json").unlink()
    assert session.ledger_path.parent.parent.name == project_key(folder)
    return session


@pytest.mark.parametrize(
    ("files", "root"),
    [
        ([], "a/b"),
        ([GIT], "."),
        ([SETTINGS], "."),
        ([GIT, f"a/{SETTINGS}"], "a"),
        ([SETTINGS, f"a/{GIT}"], "a"),
        ([GIT, "a/.git"], "a"),
        (
            [GIT, "a/.quire/artifacts/PLAN.md", "a/b/.quire/saved/f", "a/.quire/user-tasks.json"],
            ".",
        ),
        ([".quire/exports/s.html"], "a/b"),
    ],
)
def test_the_root_is_the_nearest_marked_folder(rig, files, root):
    start = make(make(rig.project, *files) / "a/b")
    assert find_project_root(state(), start) == rig.project / root


@pytest.mark.parametrize("marker", [GIT, SETTINGS])
@pytest.mark.parametrize("kind", ["HOME", "TMPDIR", "sticky", "above home"])
def test_a_shared_folder_is_not_the_project_of_what_is_in_it(rig, marker, kind):
    start = make(make(rig.project, marker) / "work")
    if kind == "sticky":
        rig.project.chmod(0o1777)
    elif kind == "above home":
        os.environ["HOME"] = str(rig.project / "me")
    else:
        os.environ[kind] = str(rig.project)
    assert find_project_root(state(), start) == start
    assert find_project_root(state(), rig.project) == rig.project


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_users_marker_counts_only_in_their_own_folders(rig):
    start = make(make(rig.project, SETTINGS) / "mine")
    os.chown(rig.project / ".quire", 4242, 4242)
    assert find_project_root(state(), start) == start
    os.chown(start, 4242, 4242)
    assert find_project_root(state(), start) == rig.project


def test_a_folder_does_not_become_a_root_by_having_been_used(rig):
    enter(rig.project)
    assert find_project_root(state(), make(rig.project / "new")) == rig.project / "new"


def test_a_given_root_holds_only_inside_it(rig):
    inner = make(make(rig.project, GIT) / "a/b")
    os.environ["QUIRE_PROJECT_DIR"] = str(inner.parent)
    assert find_project_root(state(), inner) == inner.parent
    assert find_project_root(state(), make(rig.project / "c")) == rig.project


def test_deleting_git_does_not_hand_a_project_to_the_one_around_it(rig):
    inner = make(make(rig.project, GIT) / "inner", GIT)
    own = enter(inner)
    shutil.rmtree(inner / ".git")
    assert enter(make(inner / "src")) == own


async def test_a_subfolder_has_the_projects_settings_and_its_own_paths(rig):
    rig.commit(
        {SETTINGS: "autonomy: read-only\n", "src/a.c": "int inner;\n", "a.c": "int outer;\n"}
    )
    model = ScriptedModel(call("write", path="new.txt", content="x"), say("No."), say("Yes."))
    async with open_session(rig.project / "src", model=model) as session:
        await session.run("Look.", ["a.c"])
        await session.run("Again.")
    assert session.project == rig.project
    assert rig.git("status", "--porcelain", "--ignored") == ""
    assert '<file path="src/a.c">\nint inner;' in sent(model)
    assert sent(model).count("in the subfolder src/") == 1
    assert "started Quire" not in model.requests[0].prompt.system
    _, model = await run_in(rig.project, resume=True)
    assert "started Quire in the project's root" in sent(model)


@pytest.mark.system
async def test_the_roots_safety_rules_hold_in_a_subfolder(rig):
    rules = "zeroAccessPaths: [private]\nreadOnlyPaths: [src/a.c]\ndeny: [touch]\n"
    rig.commit({".quire/safety.yaml": rules, "private/x": "unpublished result", "src/a.c": "old"})
    _, model = await run_in(
        rig.project / "src",
        call("read", path="private/x"),
        call("write", path="src/a.c", content="new"),
        call("bash", command="touch made"),
        call("write", path="src/b.c", content="new"),
        on_event=rig.events.append,
    )
    assert [each.outcome for each in rig.seen(ToolEnded)] == [*["blocked"] * 3, "ok"]
    assert "unpublished result" not in sent(model)
    assert rig.git("status", "--porcelain") == "?? src/b.c\n"


async def test_the_handbook_of_the_subfolder_is_given_at_once(rig):
    rig.commit({"src/AGENTS.md": "Indent with tabs."})
    _, model = await run_in(rig.project / "src")
    assert "Indent with tabs." in sent(model)


async def test_write_roots_are_relative_to_the_folder_given(rig):
    rig.commit({"src/a.c": ""})
    writes = [call("write", path=path, content="x") for path in ("out/f.md", "src/out/f.md")]
    await run_in(rig.project / "src", *writes, write_roots=["out"])
    assert list(rig.project.rglob("f.md")) == [rig.project / "src/out/f.md"]


@pytest.fixture(params=["birth time", "file handle"])
def any_file_system(request, monkeypatch):
    if request.param == "file handle":  # as on NFS
        monkeypatch.setattr(folder_identity, "_birth_time", lambda _: 0)
        monkeypatch.setattr(folder_identity, "_inode_and_generation", lambda _: (0, 0))


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("files", [[], [GIT]])
@pytest.mark.parametrize("first", ["moved", "copy", "project"])
def test_only_the_moved_folder_keeps_the_id(rig, files, first):
    own = enter(make(rig.project, *files))
    assert own == project_key(rig.project)
    shutil.copytree(rig.project, rig.root / "copy")
    rig.project.rename(rig.root / "moved")
    make(rig.project, *files)
    ids = {name: enter(rig.root / name) for name in (first, "moved", "copy", "project")}
    assert ids["moved"] == own
    assert len(set(ids.values())) == 3
    assert ids == {name: enter(rig.root / name) for name in ids}


@pytest.mark.usefixtures("any_file_system")
def test_a_folder_with_a_deleted_projects_inode_is_new(rig):
    own = enter(rig.project)
    rig.project.rmdir()
    assert enter(make(rig.root / "other")) != own


def test_a_folder_is_the_same_on_an_nfs_server_and_its_client(rig, monkeypatch):
    own = enter(rig.project)
    registry = state() / "projects.json"
    registry.write_text(registry.read_text().replace('"device":', '"device":7'))
    monkeypatch.setattr(folder_identity, "_birth_time", lambda _: 0)
    monkeypatch.setattr(folder_identity, "_inode_and_generation", lambda _: (0, 0))
    monkeypatch.setattr(folder_identity, "_file_handle", lambda _: "ab" * 44)
    assert enter(rig.project) == own


def test_a_git_project_survives_a_move_to_another_file_system(rig):
    rig.commit({"a": ""})
    own = enter(rig.project)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as far:
        subprocess.run(["mv", rig.project, far], check=True)
        assert enter(Path(far, "project").resolve()) == own


def test_a_plain_copy_is_new_even_when_the_original_is_out_of_sight(rig):
    own = enter(make(rig.project, GIT))
    subprocess.run(["cp", "-r", rig.project, rig.root / "copy"], check=True)
    rig.project.rename(make(rig.root / "far") / "project")
    assert enter(rig.root / "copy") != own


def test_an_original_takes_its_id_back_from_an_exact_copy(rig):
    own = enter(make(rig.project, GIT))
    copy = shutil.copytree(rig.project, rig.root / "copy")
    moved = rig.project.rename(make(rig.root / "far") / "project")
    enter(copy)
    assert enter(moved) == own != enter(copy)


@pytest.mark.parametrize("planted_in", [".", "nested"])
async def test_a_stamp_that_a_command_could_have_planted_chooses_nothing(rig, planted_in):
    other = make(rig.root / "other", GIT)
    theirs = enter(other)
    enter(make(rig.project, GIT))
    target = make(rig.project / planted_in, GIT)
    shutil.copy2(other / ".git/quire-id", target / ".git")
    other.rename(make(rig.root / "far") / "other")
    session, _ = await run_in(rig.project)
    os.utime(session.ledger_path, (2**32, 2**32))
    assert enter(target) != theirs


async def test_a_session_goes_on_in_the_new_place(rig):
    rig.put({"golden.md": "kept\n", "notes.md": "old\n"})
    model = ScriptedModel(call("read", path="notes.md"), say("Read."))
    async with rig.open(model) as session:
        session.protect("golden.md")
        await session.run("Read it.")
    before_move = rig.entries("turnEnd")[-1]["id"]
    old, rig.project = rig.project, rig.project.rename(rig.root / "moved")
    spoil = call("edit", path="golden.md", edits=[{"oldText": "kept", "newText": "lost"}])
    rewrite = call("write", path="notes.md", content="new\n")
    model = ScriptedModel(spoil, rewrite, say("Done."), spoil, say("Done."))
    async with rig.open(model, resume=session.id) as session:
        await session.run("Go on.")
        assert f"It was {old}," in sent(model)
        session.branch(before_move)
        await session.run("Try again.")
    assert (rig.text("golden.md"), rig.text("notes.md")) == ("kept\n", "new\n")
    assert [each["project"] for each in rig.receipts] == [str(old), *[str(rig.project)] * 2]
    with pytest.raises(UsageError, match=f"belongs to {rig.project}"):
        await run_in(make(old), resume=session.id)


def test_an_old_path_leads_to_the_project_that_had_it_then(rig):
    enter(make(rig.project, GIT))
    moved = rig.project.rename(rig.root / "moved")
    enter(moved)
    enter(make(rig.project))
    locate = ProjectRegistry(state()).locate
    assert locate(str(rig.project / "src"), "2020-01-01T00:00:00.000Z") == moved / "src"
    assert locate(str(rig.project), now()) == rig.project


async def test_what_was_stored_for_a_subfolder_opens_and_moves_with_the_project(rig):
    rig.commit({"src/a.md": "old\n"})
    edit = call("edit", path="a.md", edits=[{"oldText": "old", "newText": "new"}])
    inner = await store_as_the_first_release_did(
        rig.project / "src", call("read", path="a.md"), edit
    )
    await store_as_the_first_release_did(rig.project, call("write", path="b.md", content="x"))
    enter(rig.project)
    rig.project = rig.project.rename(rig.root / "moved")
    start = rig.project / "src"
    enter(start)
    assert find_undo_root(Paths.from_environment(), rig.project, start) == start
    session, _ = await run_in(start, call("write", path="src/a.md", content="3\n"), resume=True)
    assert (session.id, session.project, rig.text("src/a.md")) == (inner.id, rig.project, "3\n")
    assert find_undo_root(Paths.from_environment(), rig.project, start) == rig.project


def test_the_version_1_sample_opens(rig):
    shutil.copy(FIXTURES / "projects-v1.json", make(state()) / "projects.json")
    registry = ProjectRegistry(state())
    moved = Path("/home/user/heat solver")
    assert registry.id_of(moved) == "5d41402abc4b2a76"
    assert registry.locate("/home/user/demo", "2026-12-25T20:00:00.000Z") == moved


@pytest.mark.system
def test_commands_follow_a_move_from_a_subfolder_but_trust_does_not(rig):
    rig.commit({SETTINGS: "autonomy: full-auto\n", "src/a.md": "mine\n"})
    rig.serve(calls("bash", command="rm src/a.md; touch src/b.md"), says("Done."), autoCheck=False)
    rig.quire("trust", cwd=rig.project / "src")
    rig.quire("run", "Remove it.", cwd=rig.project / "src")
    rig.project = rig.project.rename(rig.root / "moved")
    there = {"cwd": rig.project / "src"}
    assert "is not trusted" in rig.quire("trust", "--show", **there).stdout
    assert len(json.loads(rig.quire("session", "list", "--json", **there).stdout)["sessions"]) == 1
    assert rig.receipts[0]["runId"] in rig.quire("receipt", "list", "--json", **there).stdout
    rig.quire("undo", **there)
    assert rig.text("src/a.md") == "mine\n"
    assert str(rig.project / ".quire/exports") in rig.quire("session", "export", **there).stdout
