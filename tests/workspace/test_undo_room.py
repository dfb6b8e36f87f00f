"""What saving costs, and what happens when there is no room for it."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.rig import need
from support.server import calls, says
from support.undo import (
    LARGE,
    ON_LINUX,
    assert_reversible,
    run_scripts,
    saved_files,
    undo,
    use_backend,
)

from quire import QuireError
from quire.workspace.undo.saved_files import REBUILDS_KEPT

pytestmark = [pytest.mark.system, ON_LINUX]

READER = """
character(len=15) :: line
open(10, file='mesh')
read(10, '(a)') line
print '(a)', line
end
"""


@pytest.fixture(autouse=True)
def _mesh(rig):
    use_backend(rig, "bubblewrap")
    rig.put({"mesh": LARGE})


@pytest.fixture
def _store_elsewhere(rig):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == rig.root.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (rig.home / "state").symlink_to(folder)
        yield


async def test_data_that_nobody_touches_is_neither_opened_nor_copied(rig):
    rig.commit({".gitignore": "results/\n", "a": "1"})
    rig.put({"results/run.h5": "1", "runs/small.h5": "1", "runs/large.dat": LARGE})
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as opens:
        for name in ("mesh", "results/run.h5", "runs/small.h5", "runs/large.dat"):
            assert libc.inotify_add_watch(opens.fileno(), bytes(rig.project / name), 0x20) > 0
        await assert_reversible(rig, "echo 2 > a; ls -lR", state=lambda: rig.text("a"))
        assert opens.read(4096) is None


@pytest.mark.parametrize(
    "script",
    [
        "rm mesh",
        "echo x > t; mv t mesh",
        "mv mesh moved",
        "mkdir d; mv mesh d; mv d e",
        "chmod 600 mesh",
    ],
)
async def test_a_deletion_or_a_rename_costs_no_copy_and_leaves_no_link_behind(rig, script):
    use_backend(rig, "bubblewrap", maxBytes=100)
    inode = (rig.project / "mesh").stat().st_ino
    await assert_reversible(rig, script)
    assert (rig.project / "mesh").stat().st_ino == inode
    assert saved_files(rig, "copies") == []
    subprocess.run(["gzip", "mesh"], cwd=rig.project, check=True)


async def test_an_append_to_a_large_log_costs_nothing(rig):
    await run_scripts(rig, "echo x >> mesh")
    assert saved_files(rig, "*") == []
    await undo(rig)
    assert (rig.bytes("mesh"), (rig.project / "mesh").stat().st_nlink) == (LARGE, 1)


async def test_a_small_file_can_be_renamed_and_appended_to_with_no_budget_left(rig):
    use_backend(rig, "bubblewrap", maxBytes=1)
    rig.put({"a": "one", "b": "two"})
    await assert_reversible(rig, "mv a c; echo x >> b")


async def test_a_file_is_copied_once_in_a_turn_and_a_new_one_never(rig):
    await run_scripts(rig, "echo 1 | tee mesh new", "echo 2 | tee mesh new", "rm mesh new")
    assert [path.read_bytes() for path in saved_files(rig, "*")] == [LARGE]


@pytest.mark.usefixtures("_store_elsewhere")
async def test_with_the_store_on_another_file_system_a_deletion_still_costs_a_link(rig):
    use_backend(rig, "bubblewrap", maxBytes=100)
    rig.commit({"a": "1"})
    await assert_reversible(rig, "rm mesh; echo 2 > a", "git clean -qxfd || :")
    assert (rig.project / "mesh").stat().st_nlink == 1
    assert rig.git("status", "-s") == "?? mesh\n"


async def test_past_the_budget_a_write_fails_and_the_model_and_the_user_are_told(rig):
    use_backend(rig, "bubblewrap", maxBytes=1000)
    told = await rig.bash("echo x > mesh")
    assert "Disk quota exceeded" in told
    for text in (told, rig.notices):
        assert "A write to mesh was refused" in text
        assert "undo.maxBytes leaves" in text
    assert "Not run. A write to mesh was refused" in await rig.use(
        "edit", path="mesh", edits=[{"oldText": "0", "newText": "1"}]
    )
    assert rig.bytes("mesh") == LARGE
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr


def test_on_a_full_disk_a_write_fails_and_the_model_and_the_user_are_told(rig):
    need("unshare", "mount")
    rig.put({"mesh": LARGE * 8})
    (state := rig.home / "state").mkdir()
    launcher = (
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=4m none {state} && exec "$@"',
        "-",
    )
    server = rig.serve(calls("bash", command="echo x > mesh"), says("Ok."))
    shown = rig.quire("run", "--autonomy", "full-auto", "Go.", launcher=launcher).stderr
    told = server.requests[-1].results[-1]
    assert "No space left on device" in told
    assert all("A write to mesh was refused" in text for text in (told, shown))
    assert rig.bytes("mesh") == LARGE * 8


@pytest.mark.parametrize("budget", [1000, 10 * len(LARGE)])
async def test_fortran_reads_a_large_input_that_it_opens_to_write_too(rig, budget):
    need("gfortran")
    use_backend(rig, "bubblewrap", maxBytes=budget)
    (rig.root / "read.f90").write_text(READER)
    subprocess.run(["gfortran", "read.f90", "-o", "read"], cwd=rig.root, check=True)
    assert (await run_scripts(rig, f"{rig.root}/read")).startswith("0123456789abcde")
    assert saved_files(rig, "*") == []
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr


async def test_what_the_user_excludes_goes_unsaved_and_undo_says_so(rig):
    use_backend(rig, "bubblewrap", maxBytes=1000, exclude=["out", "*.chk"])
    rig.put({"out/a": LARGE, "out/read": LARGE, "d/b.chk": "1", "a": "1"})
    await run_scripts(rig, "echo 2 | tee out/a a; rm d/b.chk; : <> out/read")
    assert len(saved_files(rig, "*")) == 1
    assert (await undo(rig)).lost == {
        "d/b.chk": "deleted; under undo.exclude",
        "out/a": "changed; under undo.exclude",
    }
    assert (rig.text("a"), rig.text("out/a")) == ("1", "2\n")


@pytest.mark.parametrize("script", ["mv out/a a", "mv out kept", "mv mesh out; echo x > out/mesh"])
async def test_a_file_that_moves_into_or_out_of_an_excluded_folder_is_not_lost(rig, script):
    use_backend(rig, "bubblewrap", exclude=["out"])
    rig.put({"out/a": "1"})
    await assert_reversible(rig, script)


async def test_rebuilds_neither_pile_up_nor_crowd_out_data(rig):
    use_backend(rig, "bubblewrap", maxBytes=2 * len(LARGE))
    rig.put(
        {"build/CMakeCache.txt": "", "build/a.o": b"\x7fELF", "build/huge.o": b"\x7fELF" + LARGE}
    )
    for number in range(REBUILDS_KEPT + 2):
        await run_scripts(
            rig, f"cd build; for f in *.o; do echo {number} | cat $f - > t; cp t $f; done; rm t"
        )
    assert len(saved_files(rig, "*")) == len(saved_files(rig, "rebuildable")) == REBUILDS_KEPT
    await undo(rig)
    assert sorted(os.listdir(rig.project / "build")) == ["CMakeCache.txt", "a.o"]
    await assert_reversible(rig, "echo x > mesh")


@pytest.mark.parametrize("damage", [b"", LARGE[::-1]], ids=["emptied", "altered"])
async def test_a_damaged_copy_is_not_relied_on(rig, damage):
    await run_scripts(rig, "echo x > mesh; touch new")
    (copy,) = saved_files(rig, "copies")
    copy.write_bytes(damage)
    with pytest.raises(QuireError, match=r"mesh \(its saved copy is damaged or gone\)"):
        await undo(rig)
    assert (rig.text("mesh"), rig.text("new")) == ("x\n", "")
