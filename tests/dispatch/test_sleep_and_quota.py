"""Work on a cluster while the laptop sleeps, and while the node's `workdir` is full."""

import re
from contextlib import contextmanager, suppress

import psutil
import pytest
from support.lab import NODES, open_lab
from support.laptop import apart, slurm_node, work_from_laptop
from support.rig import need, wait_for
from support.server import calls
from support.workers import report

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm")]

CODER = ("run", "--agent", "coder", "--node", "hpc")
GATED = "touch begun.o; until [ -e go.o ]; do sleep .1; done"
FILLING = "echo new > a.txt; echo 42 > u.out; cat /dev/zero > fill.o; true"
SHORT_LEASE = {"silenceMs": 8_000}


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True, slurm=True) as opened:
        yield opened


@pytest.fixture
def workdir(rig, lab):
    with apart(rig, lab) as folder:
        yield folder


@contextmanager
def asleep_until_the_job_ends(process, lab, workdir):
    """Stop Quire and its ssh, let the `GATED` command go on, and wake them when no job is left."""
    begun = wait_for(lambda: next(workdir.glob("projects/*/*/*/begun.o"), None))
    (quire := psutil.Process(process.pid)).suspend()
    stopped = [quire]
    for child in quire.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.suspend()
            stopped.append(child)
    try:
        begun.with_name("go.o").touch()
        wait_for(lambda: not lab.jobs)
        yield stopped
    finally:
        for each in reversed(stopped):
            with suppress(psutil.NoSuchProcess):
                each.resume()


def sleep_through(rig, lab, workdir, *words, drops=False):
    with rig.start(*words) as process:
        with asleep_until_the_job_ends(process, lab, workdir) as stopped:
            for each in stopped:
                if drops and each.name() == "ssh":
                    each.kill()
        said = process.communicate()[1]
    assert process.returncode == 0, said


def batch_job(command):
    options = {"node": "hpc", "outputs": ["*.out"]}
    submit = calls("bash", command=command, background=True, options=options)
    return [submit, calls("jobs", action="wait", id="j1")]


def test_a_worker_goes_on_after_a_sleep(rig, lab, workdir):
    rig.commit({".gitignore": "*.o\n"})
    scripts = {
        "cut short": [calls("read", path="done.txt"), report("done.txt")],
        "WORK": [calls("bash", command=f"{GATED}; echo hours > done.txt"), report("done.txt")],
    }
    work_from_laptop(rig, lab, [slurm_node(workdir)], scripts=scripts, fleet=SHORT_LEASE)
    sleep_through(rig, lab, workdir, *CODER, "WORK")
    assert rig.text("done.txt") == "hours\n"


@pytest.mark.parametrize("drops", [False, True])
def test_a_check_comes_back_after_a_sleep(rig, lab, workdir, drops):
    need("make")
    recipe = f"{GATED}; echo hours > done.txt; echo 1 passed"
    rig.commit({".gitignore": "*.o\n", "Makefile": f"test:\n\t{recipe}\n"})
    main = [calls("verify", check="test", node="hpc")]
    server = work_from_laptop(
        rig, lab, [slurm_node(workdir)], main, fleet=SHORT_LEASE, autoCheck=False
    )
    sleep_through(rig, lab, workdir, "run", "Go.", drops=drops)
    said = server.last.results[0]
    assert rig.text("done.txt") == "hours\n", said
    if drops:  # and with it the command's status
        assert "its lease ran out while Quire was suspended" in said
    else:
        assert said.startswith("test passed on hpc"), said
        assert "ended before it could tell whether the build was current" in said


def test_a_batch_job_comes_back_after_a_sleep(rig, lab, workdir):
    rig.commit({".gitignore": "*.o\n*.out\n"})
    main = batch_job(f"{GATED}; echo 42 > u.out")
    server = work_from_laptop(rig, lab, [slurm_node(workdir)], main, fleet=SHORT_LEASE)
    sleep_through(rig, lab, workdir, "run", "Go.")
    assert "j1 (exit 0" in server.last.results[-1]
    assert rig.text("u.out") == "42\n"


class Disk:
    """A small file system as the `workdir`, which only the host `b` has."""

    def __init__(self, lab, workdir):
        self._lab, self._workdir = lab, workdir
        workdir.mkdir(parents=True)
        self._run("mount", "-t", "tmpfs", "-o", "size=4m", "none", workdir)
        others = ",".join(host for host in NODES if host != "b")
        self.node = slurm_node(workdir, args=[f"--exclude={others}"])

    def fill(self):
        self._run("sh", "-c", 'cat /dev/zero > "$0"/fill', self._workdir)

    def enlarge(self):
        self._run("mount", "-o", "remount,size=64m", self._workdir)

    def _run(self, *command):
        self._lab.run(*command, host="b")


@pytest.fixture
def disk(lab, workdir):
    yield Disk(lab, workdir)
    lab.run("umount", "-l", workdir, host="b")


def test_a_full_workdir_refuses_work_and_takes_it_once_there_is_room(rig, lab, disk):
    rig.commit({"a.txt": "old\n"})
    command = calls("bash", command="echo new > a.txt", node="hpc")
    main = [command, batch_job("true")[0], lambda _: disk.enlarge() or command]
    server = work_from_laptop(rig, lab, [disk.node], main)
    disk.fill()
    rig.quire("run", "Go.")
    *refused, ran = server.last.results
    for said in refused:
        assert "The disk or the quota is full. Free some room" in said
    assert rig.text("a.txt") == "new\n", ran


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_command_that_fills_the_workdir_comes_back(rig, lab, disk, is_batch):
    rig.commit({".gitignore": "*.o\n*.out\n", "a.txt": "old\n"})
    main = [calls("bash", command=FILLING, node="hpc", outputs=["*.out"])]
    server = work_from_laptop(rig, lab, [disk.node], batch_job(FILLING) if is_batch else main)
    rig.quire("run", "Go.")
    said = server.last.results[-1]
    assert (rig.text("a.txt"), rig.text("u.out")) == ("new\n", "42\n"), said
    assert "No space left" in said
    assert ("j1 (exit 0" in said) == is_batch


def test_the_changes_of_a_worker_that_fills_the_workdir_can_be_fetched(rig, lab, disk):
    rig.commit({".gitignore": "*.o\n*.out\n", "a.txt": "old\n"})
    scripts = {"WORK": [calls("bash", command=FILLING), report("a.txt")]}
    work_from_laptop(rig, lab, [disk.node], scripts=scripts)
    said = rig.quire(*CODER, "WORK", expect=1).stderr
    assert "No space left" in said
    assert "spawn_failed" not in said
    rig.quire("fleet", "fetch", re.search(r"quire fleet fetch (\w+)", said)[1])
    assert rig.text("a.txt") == "new\n"
