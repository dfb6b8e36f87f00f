"""Automatic pruning, `quire prune`, and what `quire doctor` says of undo."""

import json
import os
import pty
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from support.folders import FIXTURES
from support.rig import PNG

from quire.admin.freeing import PruneChoice, PrunePlan, carry_out
from quire.core.text import MB
from quire.core.work import ParentSpan
from quire.models.embedded.catalog import DEFAULT_MODEL
from quire.settings.paths import Paths
from quire.storage.writer_lock import WriterLock
from quire.testing import ScriptedModel, call
from quire.workspace.undo.log import LogEnd, TurnLog, read_logs
from quire.workspace.undo.pruning import delete_store, drop_turns, prune
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import open_store

pytestmark = pytest.mark.system

DAY = 86400
DATA = b"x" * (2 * MB)


@pytest.fixture
def paths(rig):
    return Paths.from_environment()


@pytest.fixture
async def store(rig, paths):
    async with open_store(paths, rig.project) as store:
        yield store


@pytest.fixture
def _state_elsewhere(rig):
    """Put Quire's state on another file system than the project."""
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == rig.root.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["QUIRE_STATE_DIR"] = folder
        yield


def age(path, days):
    for each in (path, *path.rglob("*")):
        os.utime(each, (0, time.time() - days * DAY), follow_symlinks=False)


def write(path, data=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def files(*folders):
    return {path for folder in folders for path in folder.rglob("*") if not path.is_dir()}


def ids(store):
    return [log.header.id for log in read_logs(store)]


def ended_log(store, parent=None):
    log = TurnLog.create(store, "session", "A task.", parent and ParentSpan(parent, 0))
    log.append(LogEnd())
    return log


def report(rig, *flags):
    return json.loads(rig.quire("prune", "--json", *flags).stdout)


async def prune_now(store, **limits):
    (store.folder / "pruned").unlink(missing_ok=True)
    store.limits = type(store.limits)(**limits)
    await prune(store)


async def scanned_turn(store, change):
    """Record a turn by snapshots, as the fallback does."""
    with closing(ChangeRecorder(store, "session", print)) as recorder:
        recorder.begin_turn("A task.")
        async with recorder.span(scan=True):
            change()


async def test_turns_that_changed_nothing_displace_no_others(rig, store):
    rig.commit({"a": "0\n"})
    for command in ("echo 1 > a", "echo 2 > a", "git status", "touch t; rm t", ": >> a"):
        await rig.bash(command)
    first, second, *_, last = ids(store)
    await prune_now(store, keep_turns=1)
    assert ids(store) == [second, last]
    assert not (store.folder / "saved" / first).exists()
    rig.quire("undo")
    assert rig.text("a") == "1\n"


async def test_the_end_of_a_session_prunes_once_a_day(rig, store):
    await rig.bash("echo 1 > a")
    age(store.folder / "turns", 31)
    await rig.bash("echo 2 > a")
    _, *kept = ids(store)
    assert len(kept) == 1
    age(store.folder / "pruned", 2)
    await rig.bash("echo 3 > a")
    assert ids(store)[:-1] == kept


async def test_workers_go_with_their_turn_and_keep_it_while_they_run(store):
    done = ended_log(store)
    ended_log(store, ended_log(store, done.header.id).header.id)
    ended_log(store, "dropped0")
    busy = ended_log(store)
    worker = TurnLog.create(store, "worker", "A task.", ParentSpan(busy.header.id, 0))
    write(store.folder / "turns/2020-damaged0.jsonl", b"\0\0")
    age(store.folder, 31)
    await prune_now(store)
    assert files(store.folder / "turns") == {busy.path, worker.path}


async def test_version_1_workers_displace_no_turn_and_expire(rig, store):
    rig.put({"a.txt": "new\n"})
    (rig.project / "a.txt").chmod(0o644)
    store.create()
    shutil.copytree(FIXTURES / "snapshots-v1", store.folder, dirs_exist_ok=True)
    (turn,) = store.folder.glob("turns/*")
    for name in ("worker01", "worker02"):
        covered = turn.read_text().replace('"x0rtakng"', f'"{name}", "covered": true')
        turn.with_name(f"9999-{name}.jsonl").write_text(covered)
    age(store.folder, 2)
    await prune_now(store, keep_turns=1)
    assert ids(store) == ["x0rtakng", "worker02"]
    age(turn.with_name("9999-worker02.jsonl"), 31)
    await prune_now(store)
    assert ids(store) == ["x0rtakng"]
    rig.quire("undo")
    assert rig.text("a.txt") == "old\n"


async def test_only_quires_own_abandoned_stores_are_deleted(store):
    ended_log(store)
    names = ("a" * 16, "b" * 16, "c" * 16, "t0")
    abandoned, patient, used, theirs = (store.folder.with_name(name) for name in names)
    for folder in (abandoned, patient, used, theirs):
        write(folder / "turns/log.jsonl")
    write(patient / "pruned", b"99999")
    age(store.folder.parent, 31)
    age(used / "turns/log.jsonl", 1)
    await prune_now(store)
    assert set(store.folder.parent.iterdir()) == {store.folder, patient, used, theirs}


async def test_objects_and_packs_go_once_nothing_needs_them(rig, store):
    many = rig.project / "many"
    rig.put({f"many/{n}": f"file {n}" for n in range(600)} | {"a": "first"})
    first = rig.git("hash-object", "a").strip()
    await scanned_turn(store, lambda: (shutil.rmtree(many), rig.put({"a": "second"})))
    await scanned_turn(store, lambda: rig.put({"a": "third"}))
    assert files(store.folder / "objects/pack")
    await prune_now(store, keep_turns=1)
    assert files(store.folder / "objects/pack"), "what is new may be in use"
    age(store.folder, 2)
    await prune_now(store, keep_turns=1)
    assert not files(store.folder / "objects/pack")
    assert subprocess.run(["git", "--git-dir", store.folder, "cat-file", "-e", first]).returncode
    await scanned_turn(store, lambda: rig.put({"a": "fourth"}))
    for expected in ("third", "second"):
        rig.quire("undo")
        assert rig.text("a") == expected


@pytest.mark.usefixtures("_state_elsewhere")
@pytest.mark.parametrize("how", ["command", "store", "after a kill"])
async def test_saved_files_on_another_file_system_go_with_their_folder(rig, store, how):
    rig.put({"a.dat": DATA, "b.dat": DATA, "mine": "m"})
    await rig.bash("rm a.dat")
    await rig.bash("rm b.dat")
    saved = rig.project / ".quire/saved"
    (folder,) = report(rig)["undo"]["elsewhere"]
    assert (folder["path"], folder["size"]) == (str(saved), 4 * MB)
    first, second = ids(store)
    drop_turns(store, {first})
    assert sorted(os.listdir(saved)) == sorted([".gitignore", second])
    if how == "command":
        assert report(rig, second, "--yes")["freed"] // MB == 2
    elif how == "store":
        delete_store(store.paths, store.folder)
    else:
        (log,) = read_logs(store)
        log.path.rename(log.path.with_suffix(".dropped"))
        await prune_now(store)
    assert not saved.exists()
    assert files(rig.project) == {rig.project / "mine"}


async def test_sizes_are_true_and_showing_them_deletes_nothing(rig, store):
    rig.put({"changed": DATA, "deleted": DATA * 2, "twin": DATA * 3})
    os.link(rig.project / "twin", rig.project / "other-name")
    await rig.bash("echo > changed; rm deleted twin")
    before = files(rig.root)
    undo = report(rig)["undo"]
    assert [undo[key] for key in ("copies", "deleted", "shared")] == [2 * MB, 4 * MB, 6 * MB]
    told = rig.quire("prune").stdout
    assert "6MB more has other names" in told
    assert ids(store)[0] in told
    assert "gone for good" in rig.quire("prune", "--all", "--dry-run", "--yes").stdout
    assert "Add --yes" in rig.quire("prune", "--undo", expect=2).stderr
    assert files(rig.root) == before
    assert report(rig, "--undo", "--yes")["freed"] // MB == 6
    assert rig.bytes("other-name") == DATA * 3


async def test_what_remains_is_whole(rig, store):
    rig.commit({"a": "0\n", "b": "0\n"})
    await rig.bash("echo 1 > a")
    await rig.bash("echo 1 > b")
    age(read_logs(store)[0].path, 8)
    assert len(report(rig, "--older-than", "1w", "--yes")["items"]) == 1
    assert "compared with the session" in rig.quire("prune", "--sessions", "--yes").stdout
    assert not files(rig.home / "state/sessions")
    for receipt in rig.home.glob("state/receipts/*.json"):
        rig.quire("receipt", "verify", receipt.stem)
    assert "+1" in rig.quire("diff").stdout
    rig.quire("undo")
    assert (rig.text("a"), rig.text("b")) == ("1\n", "0\n")
    rig.quire("redo")
    rig.quire("prune", "--all", "--yes")
    await rig.bash("echo 2 > b")
    assert "+2" in rig.quire("diff").stdout


async def test_other_projects_are_listed_and_pruned_only_when_asked(rig, store):
    here = rig.project
    for name in ("gone", "other", "project"):
        rig.project = rig.root / name
        rig.put({"a": DATA if name == "gone" else "a"})
        await rig.bash("rm a")
    shutil.rmtree(rig.root / "gone")
    listed = [(each["project"], each["exists"]) for each in report(rig)["otherProjects"]]
    assert listed == [(str(rig.root / "gone"), False), (str(rig.root / "other"), True)]
    assert report(rig, "--gone", "--all", "--yes")["freed"] // MB == 2
    assert len(files(rig.home / "state/sessions")) == 2
    rig.quire("prune", "--undo", "--yes", cwd=here)
    assert [len(each["turns"]) for each in report(rig)["otherProjects"]] == [1]
    rig.quire("prune", "--undo", "--all-projects", "--yes")
    assert not list(rig.home.glob("state/snapshots/*/turns/*"))


async def test_a_blob_stays_while_any_session_names_it(rig, paths):
    rig.put({"shared.png": PNG, "own.png": PNG + b"1"})
    await rig.play(call("read", path="shared.png"), call("read", path="own.png"), vision=True)
    age(paths.state, 8)
    await rig.play(call("read", path="shared.png"), vision=True)
    rig.quire("prune", "--sessions", "--older-than", "7", "--yes")
    assert [path.read_bytes() for path in files(paths.blobs)] == [PNG]


async def test_what_is_in_use_or_not_quires_to_prune_stays(rig, paths, store):
    model = write(paths.models / f"{DEFAULT_MODEL}.gguf")
    cache = write(paths.build_cache / "ccache_dir/object")
    result = write(paths.evals / "eval-20260101-000000-abcd.json")
    running = write(paths.evals / "eval-20260101-000000-efgh/plan")
    theirs = [write(path) for path in (paths.models / "llama.gguf", paths.credentials)]
    log = TurnLog.create(store, "session", "A task.", None)
    async with rig.open(ScriptedModel()):
        with closing(WriterLock(running)):
            before = files(rig.home)
            kept = report(rig, "--all", "--all-projects", "--yes")["kept"]
            assert before - files(rig.home) == {result}
        assert f"Turn {log.header.id} is running." in kept
        assert f"Session {rig.ledger.parent.name} is open." in kept
    rig.quire("prune", "--caches")
    assert (cache.exists(), model.exists()) == (False, True)
    rig.quire("prune", "--models", "--evals", "--yes")
    assert (model.exists(), running.exists()) == (False, False)
    assert all(map(Path.exists, theirs))


async def test_a_session_that_opens_while_the_question_stands_stays(rig, store):
    await rig.play()
    choice = PruneChoice(frozenset({"sessions"}))
    (removal,) = PrunePlan(store, choice).removals
    with closing(WriterLock(rig.ledger)):
        assert await carry_out(store, choice, [removal]) == []
    assert rig.ledger.exists()


async def test_build_output_goes_unasked_and_the_turn_can_still_be_undone(rig, store):
    rig.put(
        {
            "a.c": "old",
            "build/CMakeCache.txt": "",
            "build/a.o": b"\x7fELF\2\1\1" + bytes(9) + b"\1\0" + DATA,
        }
    )
    await rig.bash("echo new > a.c; rm build/a.o")
    assert report(rig)["undo"]["builds"] // MB == 2
    assert report(rig, "--builds")["freed"] // MB == 2
    rig.quire("undo")
    assert rig.text("a.c") == "old"


@pytest.mark.parametrize(
    ("flags", "typed", "status", "left"),
    [
        (["--undo"], "y\n", 0, []),
        (["--undo"], "\n", 1, [0, 1, 2]),
        (["--pick"], "1, 3-3\ny\n", 0, [1]),
        (["--pick"], "4\n", 2, [0, 1, 2]),
    ],
)
async def test_a_terminal_is_asked(rig, store, flags, typed, status, left):
    for _ in range(3):
        ended_log(store)
    before = ids(store)
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keys, open(theirs, "wb") as terminal:
        keys.write(typed.encode())
        rig.quire("prune", *flags, stdin=terminal, stdout=terminal, expect=status)
    assert ids(store) == [before[number] for number in left]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--older-than", "3m"], "is not an age"),
        (["--older-than", ""], "is not an age"),
        (["no-such-turn"], "fits no turn"),
        ([""], "fits no turn"),
        (["abc", "--sessions"], "not both"),
        (["--all-projects"], "Say what to free"),
        (["--gone", "--models"], "goes only with"),
        (["--pick"], "needs a terminal"),
    ],
)
async def test_bad_input_removes_nothing(rig, store, flags, error):
    log = ended_log(store)
    assert error in rig.quire("prune", "--yes", *flags, expect=2).stderr
    assert log.path.exists()


def undo_findings(output):
    findings = json.loads(output)["findings"]
    return [(each["level"], each["text"]) for each in findings if each["subject"] == "undo"]


async def test_doctor_names_the_mechanism_and_what_undo_holds(rig):
    rig.configure(undo={"maxBytes": 3 * MB})
    rig.put({"changed": DATA, "deleted": DATA * 2})
    await rig.bash("echo > changed; rm deleted")
    mechanism, copies, links = undo_findings(rig.quire("doctor", "--json").stdout)
    assert mechanism == ("ok", "each file is saved on its first write")
    assert copies[1].startswith("copies take 2MB of 3MB")
    assert links[0] == "warning"
    assert "links hold 4MB" in links[1]
    assert "`quire prune`" in links[1]


async def test_doctor_says_what_snapshots_lack_under_another_listener(rig):
    told = await rig.bash(f"QUIRE_HOME=$PWD/inner {sys.executable} -m quire doctor | grep ' undo '")
    assert "snapshots are in force, because" in told
    assert "undo.maxFileBytes (32MB)" in told
