"""What an MCP server changes is saved first, and credited to it and to nobody else."""

import asyncio
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support import mcp_lab
from support.rig import wait_for
from support.undo import ON_LINUX, logs_of, saved_files, tree_state, undo, written_by_agent

from quire import QuireError
from quire.testing import ScriptedModel, call, say

pytestmark = [pytest.mark.system, ON_LINUX]

WAIT = "while not Path('go').exists(): time.sleep(0.02)"
DATABASE = """import sqlite3
kept['db'] = db = sqlite3.connect('notes.db', check_same_thread=False, isolation_level=None)
db.execute('create table if not exists notes(text)')"""


def declare(rig, start="", **more):
    lab = {"command": sys.executable, "args": [mcp_lab.__file__], "env": {"LAB_START": start}}
    rig.put({"../home/config/mcp.json": json.dumps({"mcpServers": {"lab": lab | more}})})


def runs(code, **more):
    return call("mcp", name="lab/run", arguments={"code": code, **more})


async def with_users_edit(rig, code):
    """Run a call, during which the user changes `paper`."""
    rig.put({"paper": "old"})
    turn = asyncio.create_task(rig.play(runs(f"{code}; Path('ready').touch()\n{WAIT}")))
    await asyncio.to_thread(wait_for, lambda: turn.done() or (rig.project / "ready").exists())
    rig.put({"paper": "mine", "go": ""})
    assert [each.message.text for each in await turn] == ["ran"]


async def test_its_writes_are_undone_and_the_users_are_left(rig):
    declare(rig)
    rig.commit({".gitignore": "out/\n"})
    rig.put({"out/a": "1", "out/b": "1"})
    await with_users_edit(rig, "Path('out/a').write_text('2'); os.remove('out/b')")
    assert written_by_agent(rig) == ["out/a", "out/b", "ready"]
    assert not logs_of(rig)[0].marks
    assert (await undo(rig)).files == ["out/a", "out/b", "ready"]
    assert [rig.text(name) for name in ("out/a", "out/b", "paper")] == ["1", "1", "mine"]


@pytest.mark.parametrize("more", [{"intercept": False}, {"args": [mcp_lab.__file__, "docker"]}])
async def test_changes_around_a_server_that_is_out_of_reach_are_in_doubt(rig, more):
    declare(rig, "import sys; del sys.argv[1:]", **more)
    await with_users_edit(rig, "pass")
    assert written_by_agent(rig) == []
    with pytest.raises(QuireError, match="of yours: go, paper, ready"):
        await undo(rig)
    await undo(rig, "overwrite")
    assert rig.text("paper") == "old"


@pytest.mark.parametrize("argument", ["../docker", "notes/docker-tips.md", "/home/ssh/notes"])
async def test_a_path_that_is_named_like_a_program_leaves_a_server_in_reach(rig, argument):
    declare(rig, "import sys; del sys.argv[1:]", args=[mcp_lab.__file__, argument])
    (rig.root / "docker").mkdir()
    await with_users_edit(rig, "pass")
    assert written_by_agent(rig) == ["ready"]


async def test_new_folders_on_the_way_to_a_named_path_are_covered(rig):
    declare(rig)
    code = "Path(path).parent.mkdir(parents=True); Path(path).write_text('1')"
    await rig.play(runs(code, path=str(rig.root / "docs/new/a")))
    assert rig.text("../docs/new/a") == "1"
    await undo(rig)
    assert not (rig.root / "docs").exists()


@pytest.mark.parametrize("given", ["link/a b", "src/../../docs/a b", "file://ROOT/docs/a%20b"])
async def test_a_named_path_is_covered_however_it_is_spelt(rig, given):
    declare(rig)
    rig.put({"../docs/a b": "1", "src/x": ""})
    (rig.project / "link").symlink_to("../docs")
    code = "Path('../docs/a b').write_text('2')"
    await rig.play(runs(code, path=given.replace("ROOT", str(rig.root))))
    assert rig.text("../docs/a b") == "2"
    await undo(rig)
    assert rig.text("../docs/a b") == "1"


async def test_a_hidden_file_is_refused_as_an_encoded_url(rig):
    declare(rig)
    rig.put({"my run/.env": "A=1"})
    (ended,) = await rig.play(runs("pass", path=(rig.project / "my run/.env").as_uri()))
    assert ended.outcome == "blocked"


async def test_a_named_folder_on_another_file_system_is_deleted_and_comes_back(rig):
    declare(rig)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (folder := Path(elsewhere, "run")).mkdir()
        (folder / "a").write_text("1")
        await rig.play(runs("import shutil; shutil.rmtree(path)", path=str(folder)))
        assert not folder.exists()
        await undo(rig)
        assert (folder / "a").read_text() == "1"


async def test_outside_the_project_only_what_a_call_names_is_covered(rig):
    declare(rig, "Path('installed').touch()")
    rig.configure(undo={"maxBytes": 10_000})
    rig.put({"../state.db": "1" * 100_000, "../docs/a": "1"})
    code = "Path('../state.db').write_text('2'); Path(path, 'a').write_text('2')"
    (ended,) = await rig.play(runs(code, path=str(rig.root / "docs")))
    assert (ended.message.text, len(saved_files(rig, "copies"))) == ("ran", 1)
    assert (await undo(rig)).files == [str(rig.root / "docs/a")]
    assert [rig.text(name) for name in ("../state.db", "../docs/a", "installed")] == ["2", "1", ""]


async def test_each_write_belongs_to_the_turn_of_the_latest_call(rig):
    declare(rig)
    late = f"def late():\n {WAIT}\n Path('a').write_text('late')\n Path('done').touch()\n"
    first = runs(f"{late}import threading; threading.Thread(target=late).start()")
    rig.put({"a": "old"})
    model = ScriptedModel(first, say("Ok."), runs("Path('a').write_text('2')"), say("Ok."))
    async with rig.open(model) as session:
        await session.run("One.")
        rig.put({"go": ""})
        await asyncio.to_thread(wait_for, (rig.project / "done").exists)
        await session.run("Two.")
        await session.undo()
        assert rig.text("a") == "late"
        await session.undo()
    assert {str(path) for path in tree_state(rig.project)} == {"a", "go"}
    assert rig.text("a") == "old"


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_a_database_that_it_keeps_open_is_saved_in_each_turn(rig, monkeypatch, journal):
    def notes():
        with closing(sqlite3.connect(rig.project / "notes.db")) as database:
            return [text for (text,) in database.execute("select * from notes")]

    def adds(number):
        return runs(f"kept['db'].execute('insert into notes values ({number})')")

    monkeypatch.setattr("quire.extensions.mcp_stdio._SECONDS_TO_EXIT", 999)
    closes = "import atexit; atexit.register(db.close)"
    declare(rig, f"{DATABASE}\ndb.execute('pragma journal_mode = {journal}')\n{closes}")
    model = ScriptedModel(adds(1), say("Ok."), adds(2), adds(3), say("Ok."), adds(4), say("Ok."))
    async with rig.open(model) as session:
        await session.run("One.")
        await session.run("Two.")
        await session.undo()
        await session.run("Three.")
    assert notes() == [1, 4]
    await undo(rig)
    assert notes() == [1]


async def test_undo_leaves_a_server_running_that_has_no_file_open(rig):
    declare(rig)
    first = runs("kept['n'] = '1'; Path('a').write_text('0')")
    model = ScriptedModel(first, say("Ok."), runs("Path('b').write_text(kept['n'])"), say("Ok."))
    async with rig.open(model) as session:
        await session.run("One.")
        await session.undo()
        await session.run("Two.")
    assert {path.name: path.read_text() for path in rig.project.glob("?")} == {"b": "1"}


async def test_what_the_user_adds_between_calls_to_a_file_that_it_has_open_is_in_doubt(rig):
    declare(rig, "kept['file'] = open('log', 'ab', buffering=0)")
    async with rig.open(ScriptedModel(runs("kept['file'].write(b'its ')"), say("Ok."))) as session:
        await session.run("Go.")
        with (rig.project / "log").open("a") as log:
            log.write("mine")
    with pytest.raises(QuireError, match="of yours: log"):
        await undo(rig)
    assert rig.text("log") == "its mine"


async def test_a_write_that_cannot_be_saved_fails(rig):
    declare(rig, "kept['file'] = open('open', 'r+')")
    rig.configure(undo={"maxBytes": 10_000})
    rig.put({"big": "1" * 100_000, "open": ""})
    (ended,) = await rig.play(runs("Path('big').write_text('2')"))
    assert "[undo] A write to big was refused" in ended.message.text
    rig.put({"open": "1" * 100_000})
    (ended,) = await rig.play(runs("kept['file'].truncate(0)"))
    assert ended.message.text.startswith("Not run. A write to open was refused")
    assert rig.text("big") == rig.text("open") == "1" * 100_000
