"""A project's way to a node with a `workdir`, and back. The node is a folder on this machine."""

import os
import shutil
import subprocess
import time
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path

import msgspec
import pytest
from support.undo import ON_LINUX

from quire.admin.stored_data import find_stored_data, remove_stored_data
from quire.core.errors import QuireError
from quire.core.process import Launch, ignore
from quire.dispatch.copies import NodeCopy, SentTree, remote_folder
from quire.dispatch.copies.holds import CopyHolds
from quire.dispatch.workdir import TURN_LINKS
from quire.settings.paths import Paths
from quire.settings.schema import Node, Settings
from quire.workspace.processes import Processes
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.log import LINKS_VARIABLE
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore

GIT = "git -c user.name=A -c user.email=a@b.c -c protocol.file.allow=always"
SECRET = "the-password-that-must-stay-here"
LINES = "".join(f"{number}\n" for number in range(1, 10))


def sh(folder, script):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(folder):
    paths = (p for p in Path(folder).rglob("*") if p.is_symlink() or p.is_file())
    return {str(p.relative_to(folder)) for p in paths if ".git" not in p.parts}


class Trip:
    def __init__(self, folder, runner):
        self.root, self.workdir, self.runner = folder / "my project", folder / "work dir", runner
        self.paths = Paths(*(folder / name for name in ("config", "data", "state", "cache")))
        self.recorded = []
        self.root.mkdir()

    @property
    def copy(self):
        node = Node("far", transport="local", workdir=str(self.workdir))
        return NodeCopy(node, self.root, self.paths, Settings(), self.runner)

    def put(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(text.encode())

    def text(self, name):
        return (self.root / name).read_text()

    @asynccontextmanager
    async def record(self, paths):
        self.recorded += (str(path.relative_to(self.root)) for path in paths)
        yield

    async def work(self, sent, script, *, scan=False):
        """Run a script in a copy as its node does, with undo's log."""
        paths = Paths(*(self.workdir / "home" / name for name in Paths.__struct_fields__))
        store = UndoStore(paths, Path(sent.root), self.runner, Settings().undo)
        with closing(ChangeRecorder(store, "job", ignore)) as recorder:
            async with recorder.span(scan=scan) as span:
                runner = self.runner if scan else span.intercept(self.runner, Coverage(store))
                assert await runner.run(Launch(["bash", "-ec", script], store.root), ignore) == 0

    async def back(self, sent, **more):
        stored = msgspec.json.decode(msgspec.json.encode(sent), type=SentTree)
        return await self.copy.bring_back(stored, record=self.record, **more)


@pytest.fixture
async def trip(tmp_path, monkeypatch):
    monkeypatch.setenv(LINKS_VARIABLE, TURN_LINKS)
    async with aclosing(Processes(tmp_path / "my project")) as runner:
        yield Trip(tmp_path, runner)


async def test_the_source_goes_as_it_is_and_no_secret_does(trip):
    sh(trip.root.parent, f"git init -q lib; cd lib; echo 1 >l.c; git add .; {GIT} commit -qm l")
    trip.put({".env": SECRET, "private/a": SECRET, "gone/.netrc": SECRET, ".npmrc": "a=1"})
    trip.put({"a.c": "old\n", "dos.txt": "a\r\n", "run": "", "old.c": "", "kept.log": ""})
    trip.put({".gitignore": "*.log\n", ".gitattributes": "* text=auto\n", "t/.npmrc": "a=1"})
    trip.put({".quire/safety.yaml": "zeroAccessPaths: [private]\n"})
    sh(trip.root, "chmod +x run; ln -s a.c link; git init -q; git add -f .")
    sh(trip.root, f"{GIT} submodule -q add ../lib; {GIT} commit -qm first; rm -r old.c gone")
    trip.put({"a.c": "new\n", "-new\n é.c": "", "x.log": "", "a.o": "", "lib/l.c": "2\n"})
    trip.put({".npmrc": SECRET, "lib/.env": SECRET})
    sh(trip.root, "truncate -s 21M big.h5")
    repository = "find .git -type f -printf '%p %T@\n' | sort"
    before = sh(trip.root, repository)

    sent = await trip.copy.send("one")

    assert files_in(sent.root) == {
        *("a.c", "dos.txt", "run", "link", "kept.log", "-new\n é.c", "lib/l.c", "t/.npmrc"),
        *(".gitignore", ".gitattributes", ".gitmodules", ".quire/safety.yaml"),
    }
    assert sh(sent.root, "cat lib/l.c; readlink link; test -x run; wc -c <dos.txt") == "2\na.c\n3\n"
    assert sh(sent.root, "git status -z").split("\0") == [" M a.c", " D old.c", "?? -new\n é.c", ""]
    assert "-old\n+new\n" in sh(sent.root, "git diff")
    assert SECRET not in sh(sent.root, "git cat-file --batch-all-objects --batch | strings")
    assert "big.h5" in sent.note
    assert (await trip.back(sent)).text == ""
    assert trip.text(".env") == SECRET
    assert sh(trip.root, repository) == before


async def test_a_later_transfer_carries_the_change_and_the_build_lasts(trip):
    trip.put({"a.c": "1", "b.c": "1", "data": os.urandom(200_000).hex(), "c.c": "1"})
    first = await trip.copy.send("one")
    sh(first.root, "mkdir out new; touch out/CMakeCache.txt out/x a.o new/stray.py; cp /bin/sh app")
    sh(first.root, "echo spoilt >c.c")
    await trip.copy.release(first)
    times = sh(first.root, "stat -c %y b.c app")
    sh(trip.root, "printf 2 >a.c; echo more >>data; touch -d 2001-01-01 a.c")
    sizes = []

    second = await trip.copy.send("two", on_packed=sizes.append)

    assert second.root == first.root
    assert sizes[0] < 2_000
    assert files_in(second.root) == files_in(trip.root) | {
        "out/CMakeCache.txt",
        "out/x",
        "a.o",
        "app",
    }
    assert sh(second.root, "cat a.c c.c; test a.c -nt app; test ! -e new") == "21"
    assert sh(second.root, "stat -c %y b.c app") == times

    await trip.copy.release(first)  # which is no longer its to release
    third = await trip.copy.send("three", on_packed=sizes.append)
    assert third.root != second.root
    assert sizes[1] < 100

    await trip.copy.release(second)
    sh(second.root, "rm -f ../../git/objects/pack/* b.c")  # as a site's purge does
    sh(trip.paths.node_copies, "truncate -s 9 */index-*")  # and a loss of power
    assert sh((await trip.copy.send("four")).root, "cat b.c") == "1"


@ON_LINUX
async def test_a_merge_loses_neither_side(trip):
    names = "theirs joined clash dropped edited removed moved folder/x file mode"
    trip.put(dict.fromkeys(names.split(), LINES) | {"binary": "\0a", ".gitignore": "out\n"})
    trip.put({"out/old.dat": "old", "out/mine.dat": "old"})
    time.sleep(0.02)
    sent = await trip.copy.send("one")
    await trip.work(
        sent,
        r"""sed -i s/1/node/ theirs joined clash removed; printf '\0node' >binary; chmod +x mode
        rm -r dropped edited folder file; mv moved renamed; echo f >folder; mkdir file out
        echo node | tee both file/y out/{old,mine,new}.dat out/other; ln -s theirs link
        ln both twin; cp /bin/sh app; touch a.o; truncate -s 21M big.h5""",
    )
    sh(trip.root, r"sed -i s/9/me/ joined edited moved mode; sed -i s/1/me/ clash; rm removed")
    sh(trip.root, r"printf '\0me' >binary; echo me | tee both out/mine.dat; chmod 600 theirs")

    result = await trip.back(sent, outputs=["out/*.dat", "none/*", "../x"])

    assert " ".join(result.changed) == (
        "dropped file file/y folder folder/x joined link mode renamed theirs twin"
    )
    assert " ".join(result.conflicts) == "binary both clash edited moved out/mine.dat removed"
    assert result.outputs == ("out/new.dat", "out/old.dat")
    assert trip.text("joined") == LINES.replace("1", "node").replace("9", "me")
    assert sh(trip.root, "test -x mode; tail -1 mode; stat -c %a theirs") == "me\n600\n"
    for name in ("binary", "both", "clash", "out/mine.dat"):
        assert "me" in trip.text(name)
        assert "node" in trip.text(f"{name}.from-far")
    assert "node" in trip.text("removed.from-far")
    assert "me" in trip.text("edited")
    assert not files_in(trip.root) & {"app", "a.o", "big.h5", "out/other", "dropped", "removed"}
    assert all(part in result.text for part in ("clash.from-far", "big.h5", "none/*, ../x"))
    assert {*result.changed, *result.outputs, "clash.from-far"} <= set(trip.recorded)

    sh(trip.root, "sed -i s/node/mine/ theirs")
    assert (await trip.back(sent)).text == ""
    sh(sent.root, "sed -i s/9/later/ theirs")
    assert (await trip.back(sent)).changed == ("theirs",)
    assert trip.text("theirs") == LINES.replace("1", "mine").replace("9", "later")


async def test_an_earlier_job_s_output_never_replaces_a_newer_result(trip):
    trip.put({".gitignore": "out\n", "out/ancient": "here"})
    first = await trip.copy.send("one")
    sh(first.root, "mkdir out; printf one | tee out/{newer,absent,ancient,again}")
    sh(first.root, "touch -d '1 hour ago' out/*")
    await trip.copy.release(first)
    trip.put({"out/newer": "here", "out/again": "here"})
    sh(trip.root, "touch -d '1 day ago' out/ancient; sleep 0.02")
    second = await trip.copy.send("two")
    sh(second.root, "printf two >out/again")

    result = await trip.back(second, outputs=["out"])

    names = "newer", "newer.from-far", "absent", "ancient", "again"
    assert [trip.text(f"out/{name}") for name in names] == ["here", "one", "one", "one", "two"]
    assert "left by an earlier one: out/absent, out/ancient, out/newer." in result.text


async def test_what_comes_back_stays_off_what_it_may_not_write(trip):
    (outside := trip.root.parent / "outside").mkdir()
    trip.put({".env": SECRET, "ref.dat": "1", "fixed": "1", "src/a": "1"})
    trip.put({".quire/safety.yaml": "readOnlyPaths: [fixed]\n"})
    sent = await trip.copy.send("one")
    (trip.root / "way").symlink_to(outside)
    sh(sent.root, "mkdir way .GIT; echo 2 | tee .env ref.dat way/x .GIT/x .quire/{safety.yaml,x}")
    sh(sent.root, "rm fixed; ln -s /etc/hostname out")

    result = await trip.back(sent, outputs=["."], is_guarded=lambda path: path.name == "ref.dat")

    assert (result.changed, trip.recorded) == ((), [])
    assert result.conflicts == ("fixed", "out", "ref.dat", "way/x")
    assert (trip.text(".env"), trip.text("ref.dat"), files_in(outside)) == (SECRET, "1", set())
    assert next(trip.paths.set_aside.glob("*/ref.dat")).read_text() == "2\n"
    assert ".quire/safety.yaml" in result.text


async def test_a_dead_quire_s_copy_is_used_again_once_its_work_is_saved(trip):
    trip.put({"a": "1"})
    job, worker = await trip.copy.send("job"), await (copy := trip.copy).send("w", until_exit=True)
    copy._heartbeats["w"].cancel()
    sh(worker.root, "echo work | tee a b")
    assert (await trip.copy.send("while it lives")).name == "far-3"
    records = next(trip.paths.node_copies.glob("*/copies"))
    sh(records, f"sed -i s/_{os.getpid()}_/_0_/ *.json")
    assert (await trip.copy.send("while its lease lasts")).name == "far-4"
    sh(records, "touch -d '1 hour ago' *.json")

    later = await trip.copy.send("later")

    assert (job.name, later.name) == ("far-1", worker.name)
    assert sh(trip.paths.set_aside, "cat */a */b") == "work\nwork\n"
    assert str(trip.paths.set_aside) in later.note
    assert sh(later.root, "cat *") == "1"


async def test_a_reset_leaves_nothing_of_a_trip(trip):
    trip.put({"a": "1"})
    sh((sent := await trip.copy.send("one")).root, "echo 2 >a")
    await trip.back(sent, is_guarded=bool)
    assert any(trip.paths.set_aside.iterdir())
    remove_stored_data(trip.paths, find_stored_data(trip.paths, ["state"]))
    assert not trip.paths.node_copies.exists()
    assert not trip.paths.set_aside.exists()


@ON_LINUX
async def test_only_the_works_own_deletions_come_back(trip):
    trip.put(dict.fromkeys(["earlier", "purged", "touched", "moved", "d/a"], "1"))
    trip.put({f"many/{number}": "" for number in range(150)})
    await trip.work(first := await trip.copy.send("one"), "rm earlier")
    await trip.copy.release(first)
    sent = await trip.copy.send("two")
    await trip.work(sent, "rm -r many touched; mv moved renamed; mv d e")
    await trip.work(sent, "echo 2 >touched")
    sh(sent.root, "rm earlier purged touched")

    result = await trip.back(sent)

    assert files_in(trip.root) == {"earlier", "purged", "touched", "renamed", "e/a"}
    assert result.conflicts == ("earlier", "purged", "touched")
    assert "and so kept: earlier, purged, touched." in result.text
    assert (await trip.back(sent)).text == ""


@pytest.mark.parametrize(("brief", "kept"), [(999, ("queued",)), (0, ("moved", "queued"))])
async def test_snapshots_vouch_only_for_a_brief_commands_deletions(trip, monkeypatch, brief, kept):
    monkeypatch.setattr(remote_folder, "_BRIEF_SECONDS", brief)
    trip.put({"queued": "1", "moved": "2"})
    sh((sent := await trip.copy.send("one")).root, "rm queued")
    await trip.work(sent, "mv moved renamed", scan=True)
    assert (await trip.back(sent)).conflicts == kept
    assert files_in(trip.root) == {*kept, "renamed"}


async def test_a_purged_copy_deletes_nothing_here(trip):
    trip.put({f"src/{number}": "" for number in range(150)})
    sent = await trip.copy.send("one")
    sh(sent.root, f"rm -r src ../{TURN_LINKS}")
    assert len((await trip.back(sent)).conflicts) == 150
    shutil.rmtree(trip.workdir)
    with pytest.raises(QuireError, match="the copy of the project is gone"):
        await trip.back(sent)
    assert len(files_in(trip.root)) == 150


def test_a_stored_hold_opens_and_a_newer_one_is_left_alone(tmp_path):
    sample = (Path(__file__).parents[1] / "fixtures/node-copy-v1.json").read_text()
    (tmp_path / "far-1.json").write_text(sample)
    holds = CopyHolds(tmp_path)
    held = holds.held("far-1", "quire-k3x9m2ab")
    assert (held.sent_at, held.staying, held.brought["old.c"]) == (1798750800 * 10**9, ("app",), "")
    assert holds.take("far", "other", "", 0).name == "far-2"
    (tmp_path / "far-1.json").write_text(sample.replace('"version":1', '"version":2'))
    with pytest.raises(QuireError, match="newer Quire"):
        holds.take("far", "third", "", 0)
