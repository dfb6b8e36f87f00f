"""Every route by which a command can change a file leads past the saving of it."""

import asyncio
import errno
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.rig import need, wait_for
from support.server import calls, says
from support.undo import (
    LARGE,
    ON_LINUX,
    assert_reversible,
    is_settled,
    logs_of,
    run_scripts,
    saved_files,
    script_call,
    tree_state,
    undo,
    use_backend,
)

from quire import QuireError
from quire.testing import ScriptedModel, call, say
from quire.workspace.undo.restore import Restorer

pytestmark = [pytest.mark.system, ON_LINUX]

SHELL_ROUTES = {
    "ignored and large": "rm -r results; echo x > mesh",
    "through old links": "echo x > link; echo x > folder-link/a",
    "through new links": "ln -s mesh s; echo x > s; ln a h; echo x >> h; ln -sfn mesh link",
    "through a link to nothing": "ln -s d/made s; echo x > s",
    "through a link in a folder named fd": "mkdir fd; ln -s ../a fd/1; echo x > fd/1",
    "through descriptors": "exec 3< a 4< d; echo x > /dev/fd/3; echo x > /proc/self/fd/4/a",
    "old hard link": "echo x > pair; chmod 600 pair",
    "old hard link, then deleted": "echo x > pair; rm pair",
    "old hard link, deleted first": "rm pair; echo x >> d/pair",
    "hard link in a cache": (
        "mkdir __pycache__; ln a __pycache__/a; rm a; echo x > __pycache__/a; rm -r __pycache__"
    ),
    "moved through a cache": (
        "mkdir .ruff_cache; mv mesh d .ruff_cache; cd .ruff_cache; mv mesh m; echo x > m; "
        "rm -r ../.ruff_cache"
    ),
    "through links in a cache": (
        "mkdir .mypy_cache; cd .mypy_cache; ln -s ../d up; ln -s ../mesh m; ln ../a h; "
        "mv h i; rm up/a; echo x > m; echo x > i; rm -r ../.mypy_cache"
    ),
    "after calls that fail": "rm -f new; mkdir -p d; mkdir a || :; echo x > new; rm a; mkdir a",
    "renamed folder": "mv d e; echo x > e/a; rm e/deep/log; mkdir d; echo y > d/a",
    "folder replaced by a link": "mv d e; ln -s e d; echo x >> d/deep/log",
    "folder replaced by a loop": "rm -r d; ln -s d d",
    "folder not renamed over a link": "mv -T d folder-link || :; rm a",
    "linked to an equal file": "echo a > pair; ln -f pair a",
    "swap": "mv mesh t; mv d/deep/log mesh; mv t d/deep/log",
    "renamed, then written": "mv mesh moved; echo x > moved",
    "appended": "echo x >> d/deep/log; echo x >> a",
    "appended, then cut": "echo x >> mesh; truncate -s 5 mesh",
    "appended, then deleted": "echo x >> mesh; rm mesh",
    "in place": "printf x | dd of=mesh bs=1 seek=9 conv=notrunc; sed -i s/a/b/ a",
    "time put back": "touch -r mesh t; printf x 1<> mesh; touch -r t mesh",
    "modes": "chmod 600 mesh; chmod -R go-rx d; chmod +x a",
    "read-only folder": "chmod u+w locked; rm locked/a; touch locked/b; chmod u-w locked",
    "pipes": "rm pipe; mkfifo other",
    "compressed": "gzip mesh a",
    "by way of a temporary folder": (
        't=$(mktemp -d); mv mesh d "$t"; echo x > "$t/mesh"; rm -r "$t"'
    ),
}
MAIN_ROUTES = ("ignored and large", "through new links", "through descriptors", "renamed folder")

PYTHON_ROUTES = {
    "memory map": "f = open('mesh', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); m[:1] = b'x'",
    "map of an appended file": "f = open('mesh', 'a+b'); mmap.mmap(f.fileno(), 0)[:1] = b'x'",
    "append, then truncate": "open('mesh', 'ab').truncate(3)",
    "append, then stop appending": (
        "f = os.open('mesh', os.O_WRONLY | os.O_APPEND); fcntl.fcntl(f, fcntl.F_SETFL, 0); "
        "os.write(f, b'x')"
    ),
    "append, then punch a hole": (
        "f = os.open('mesh', os.O_WRONLY | os.O_APPEND); "
        "libc.fallocate(f, 3, ctypes.c_long(0), ctypes.c_long(9))"
    ),
    "truncate by name": "os.truncate('mesh', 1)",
    "from a folder's descriptor": (
        "f = os.open('d', os.O_RDONLY); os.unlink('a', dir_fd=f); "
        "os.rename('deep', 'up', src_dir_fd=f)"
    ),
    "mode by descriptor": "os.fchmod(os.open('a', os.O_RDONLY), 0o700)",
    "exchange": (
        "libc.renameat2(-100, b'd', -100, b'results', 2); "
        "libc.renameat2(-100, b'a', -100, b'mesh', 2); open('a', 'w')"
    ),
    "openat2": (
        "how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_TRUNC, 0, 0); "
        "libc.syscall(437, -100, b'mesh', how, ctypes.c_long(24))"
    ),
    "openat2 in a root": (
        "how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_TRUNC, 0, 16); "
        "libc.syscall(437, os.open('d', 0), b'/a', how, ctypes.c_long(24))"
    ),
    "file with no name": (
        "f = os.open('.', os.O_TMPFILE | os.O_WRONLY); "
        "libc.linkat(-100, b'/proc/self/fd/%d' % f, -100, b'named', 0x400)"
    ),
    "from a thread": "import threading; threading.Thread(target=os.unlink, args=['mesh']).start()",
}
PRELUDE = "import ctypes, fcntl, mmap, os\nlibc = ctypes.CDLL(None, use_errno=True)\n"

CALLS_OF_32_BITS = r"""
static char first[] = "a", second[] = "mesh";
static long call(long number, char *path, long flags) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(path), "c"(flags), "d"(0) : "memory");
    return number;
}
int main(int count, char **arguments) {
    if (count > 1) return call(20, 0, 0) < 0;                      /* getpid */
    return call(10, first, 0) < 0 || call(5, second, 01001) < 0;   /* unlink and open */
}
"""


@pytest.fixture
def project(rig):
    use_backend(rig, "bubblewrap")
    rig.commit({".gitignore": "results/\n"})
    rig.put({name: f"{name}\n" for name in ("a", "pair", "d/a", "results/run", "locked/a")})
    rig.put({"mesh": LARGE, "d/deep/log": LARGE[::-1]})
    (rig.project / "d/pair").hardlink_to(rig.project / "pair")
    (rig.project / "link").symlink_to("a")
    (rig.project / "folder-link").symlink_to(rig.project / "d")
    (rig.project / "locked").chmod(0o555)
    os.mkfifo(rig.project / "pipe")
    return rig.project


@pytest.mark.parametrize(
    ("backend", "route"),
    [("bubblewrap", route) for route in SHELL_ROUTES]
    + [(backend, route) for backend in ("landlock", "off") for route in MAIN_ROUTES],
)
async def test_what_a_shell_does_is_undone_and_redone(rig, project, backend, route):
    use_backend(rig, backend)
    await assert_reversible(rig, SHELL_ROUTES[route])


@pytest.mark.parametrize("route", PYTHON_ROUTES)
async def test_what_a_system_call_does_is_undone_and_redone(rig, project, route):
    await assert_reversible(rig, PRELUDE + PYTHON_ROUTES[route], python=True)


@pytest.mark.parametrize(
    "script",
    [
        "echo x > pair",
        "rm pair",
        "mv pair moved",
        "echo x > pair; rm pair",
        "rm pair d/pair",
        "cp a t; mv t pair",
    ],
)
async def test_two_names_of_a_file_are_one_file_again(rig, project, script):
    await assert_reversible(rig, script)
    assert (project / "pair").samefile(project / "d/pair")
    assert (project / "pair").stat().st_nlink == 2


@pytest.mark.parametrize("failing", ["pair", "d/pair"])
@pytest.mark.parametrize("script", ["rm pair; echo x > d/pair", "echo x > pair; rm pair d/pair"])
async def test_two_names_are_one_file_after_an_undo_that_failed_between_them(
    rig, project, monkeypatch, script, failing
):
    def full_disk(restorer, path, *rest):
        if path == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        put_back(restorer, path, *rest)

    put_back = Restorer._put_back
    await run_scripts(rig, script)
    with monkeypatch.context() as patch:
        patch.setattr(Restorer, "_put_back", full_disk)
        with pytest.raises(QuireError, match="No space left"):
            await undo(rig)
    await undo(rig)
    assert rig.text("pair") == "pair\n"
    assert (project / "pair").samefile(project / "d/pair")


async def test_a_link_that_an_earlier_turn_saved_is_not_written_through(rig, project):
    before = tree_state(project)
    await run_scripts(rig, "rm pair")
    await run_scripts(rig, "echo x > d/pair")
    await undo(rig)
    await undo(rig)
    assert tree_state(project) == before


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86's calls")
async def test_calls_of_32_bits_are_seen(rig, project):
    need("gcc")
    program = rig.root / "old"
    compile_it = ["gcc", "-no-pie", "-xc", "-", "-o", program]
    subprocess.run(compile_it, input=CALLS_OF_32_BITS, text=True, check=True)
    if subprocess.run([program, "trial"]).returncode:
        pytest.skip("this kernel runs no calls of 32 bits")
    await assert_reversible(rig, str(program))


async def test_io_uring_seems_absent_so_that_programs_do_without(rig, project):
    trial = "libc.syscall(425, 1, bytes(120)); print(os.strerror(ctypes.get_errno()))"
    assert await run_scripts(rig, PRELUDE + trial, python=True) == "Function not implemented"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "off"])
async def test_a_granted_folder_is_covered(rig, outside, backend):
    use_backend(rig, backend, writable=[outside])
    for name in ("deleted", "written"):
        (outside / name).write_text(name)
    script = f"cd {outside}; rm deleted; echo x > written; mkdir new; touch new/a"
    await assert_reversible(rig, script, state=lambda: tree_state(outside))


async def test_with_no_sandbox_every_folder_is_covered(rig, outside):
    use_backend(rig, "off")
    (outside / "a").write_text("1")
    await assert_reversible(rig, f"rm {outside}/a", state=lambda: tree_state(outside))


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "off"])
async def test_in_a_temporary_folder_only_what_was_there_is_covered(rig, backend):
    use_backend(rig, backend)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "old").write_text("mine")
        await run_scripts(
            rig, f"cd {folder}; rm old; mkdir d; echo 1 > d/a; mv d e", f"echo 2 > {folder}/e/a"
        )
        assert (await undo(rig)).files == [f"{folder}/old"]
        assert [(folder / name).read_text() for name in ("old", "e/a")] == ["mine", "2\n"]


async def test_a_file_moved_over_a_new_temporary_one_comes_back(rig, project):
    use_backend(rig, "off")
    with tempfile.TemporaryDirectory() as folder:
        await assert_reversible(rig, f"echo x > {folder}/new; mv mesh {folder}/new")


async def test_a_granted_folder_among_the_systems_own_is_covered(rig):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        use_backend(rig, "off", writable=[name])
        (Path(name) / "a").write_text("1")
        await assert_reversible(rig, f"echo 2 > {name}/a", state=lambda: tree_state(Path(name)))


async def test_caches_and_opens_that_write_nothing_are_no_change(rig, project):
    rig.put({"__pycache__/a.pyc": "1"})
    await run_scripts(
        rig, "rm -r __pycache__; : <> mesh; : >> a; touch d/a; mkdir -p d; cp a t; mv t a"
    )
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr
    assert saved_files(rig, "*") == []


async def test_cmakes_trial_builds_are_not_logged_and_go_with_their_folder(rig):
    need("cmake", "make", "gcc")
    rig.put({"CMakeLists.txt": "cmake_minimum_required(VERSION 3.16)\nproject(a C)\n"})
    before = tree_state(rig.project)
    await run_scripts(rig, "cmake -B build --debug-trycompile </dev/null")
    assert list(rig.project.glob("build/CMakeFiles/CMake*/**/cmTC_*"))
    [log] = logs_of(rig)
    assert "CMakeCache.txt" in log.path.read_text()
    assert "cmTC_" not in log.path.read_text()
    await undo(rig)
    assert tree_state(rig.project) == before


@pytest.mark.parametrize("backend", ["landlock", "off"])
async def test_a_process_that_is_left_running_is_covered(rig, backend):
    use_backend(rig, backend)
    rig.put({"a": "1", "b": "1"})
    script = "(until [ -e go ]; do sleep .02; done; rm a; echo 2 > b) > /dev/null 2>&1 &"
    async with rig.open(ScriptedModel(script_call(rig, script), say("Ok."))) as session:
        await session.run("Go.")
        rig.put({"go": ""})
        await asyncio.to_thread(wait_for, lambda: is_settled(rig, "b"))
        assert (await session.undo()).files == ["a", "b"]
    assert (rig.text("a"), rig.text("b")) == ("1", "1")


async def test_a_job_is_covered_after_its_turn(rig, project):
    job = script_call(rig, "until [ -e go ]; do sleep .02; done; rm mesh", background=True)
    async with rig.open(ScriptedModel(job, say("Ok."))) as session:
        await session.run("Go.")
        rig.put({"go": ""})
        await asyncio.to_thread(wait_for, lambda: not logs_of(rig)[-1].is_running)
        assert (await session.undo()).files == ["mesh"]
    assert rig.bytes("mesh") == LARGE


async def test_a_check_is_covered(rig, project):
    need("make")
    rig.put({"Makefile": "test:\n\trm mesh\n"})
    await rig.use("verify", check="test")
    assert (await undo(rig)).files == ["mesh"]
    assert rig.bytes("mesh") == LARGE


@pytest.mark.parametrize("moment", ["turn_start", "after_tool", "turn_end"])
async def test_a_hook_is_covered(rig, project, moment):
    hook = {"id": "tidy", "kind": "command", "on": moment, "argv": ["rm", "-f", "mesh"]}
    (rig.home / "config/hooks.yaml").write_text(json.dumps([hook | {"timeoutMs": 60_000}]))
    await rig.play(call("write", path="new", content="x"))
    assert (await undo(rig)).files == ["mesh", "new"]
    assert rig.bytes("mesh") == LARGE


@pytest.mark.parametrize(
    "script",
    [
        "chmod u+w locked; rm -r locked; mkdir -p new/a; chmod -R a-w new",
        "chmod 0 a mesh",
        "chmod 400 a; rm -f a; chmod 444 mesh; echo x > mesh || :",
        "echo x > d/a; rm d/deep/log; chmod 600 d/deep d",
        "mv d e; chmod 0 e",
        SHELL_ROUTES["through descriptors"],
    ],
)
def test_a_user_who_is_not_root_is_covered(rig, project, script):
    need("unshare")
    rig.launcher = ("unshare", "--map-user=1000", "--map-group=1000")
    (rig.root / "script").write_text(script)
    rig.serve(calls("bash", command=f"bash -e {rig.root}/script"), says("Ok."))
    before = tree_state(project)
    assert "falls back" not in rig.quire("run", "--autonomy", "full-auto", "Go.").stderr
    for move in ("undo", "redo", "undo"):
        assert "Not restored" not in rig.quire(move).stdout
    assert tree_state(project) == before
