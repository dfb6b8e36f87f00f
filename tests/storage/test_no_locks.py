"""Quire on a file system that refuses every lock, as Lustre does when mounted with `noflock`."""

import json
import os
import subprocess

import pytest
from support.rig import need
from support.server import calls, says

pytestmark = pytest.mark.system

# Loaded before the C library, it gives Lustre's answer to each request for a lock.
REFUSING = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
static int control(int file, int command, void *argument) {
    if (command == F_SETLK || command == F_SETLKW || command == F_GETLK) return errno = ENOSYS, -1;
    return syscall(SYS_fcntl, file, command, argument);
}
int refuse(int file, int command, void *argument) __asm__("fcntl64");
int refuse(int file, int command, void *argument) { return control(file, command, argument); }
int older(int file, int command, void *argument) __asm__("fcntl");
int older(int file, int command, void *argument) { return control(file, command, argument); }
int whole(int file, int how) __asm__("flock");
int whole(int file, int how) { return errno = ENOSYS, -1; }
"""


def test_a_whole_session_works(rig):
    need("gcc")
    library = rig.root / "refusing.so"
    compiling = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiling, input=REFUSING, text=True, check=True)
    rig.launcher = ["env", f"LD_PRELOAD={library}"]
    trial = "import sqlite3; sqlite3.connect('t.db').execute('create table t(x)')"
    assert subprocess.run([*rig.launcher, "python3", "-c", trial], cwd=rig.root).returncode
    rig.put({"a.py": "def solve(): pass\n"})
    find = calls("code_nav", mode="symbol", query="solve")
    server = rig.serve(calls("bash", command="echo x > made"), find, says("Done."), says("More."))
    assert "lock" not in rig.quire("run", "Go.").stderr.replace(str(rig.root), "")
    assert "a.py:1" in server.last.messages[-1]["content"]
    rig.quire("undo")
    assert not (rig.project / "made").exists()
    rig.quire("run", "--continue", "More.")
    (left := rig.home / "state/trace.sqlite.lock").mkdir()
    os.utime(left, (0, 0))
    counted = rig.quire("trace", "sql", "select count(*) as n from runs")
    assert (json.loads(counted.stdout), counted.stderr) == ([{"n": 2}], "")
    rig.quire("receipt", "verify")
