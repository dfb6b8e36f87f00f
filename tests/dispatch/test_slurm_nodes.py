"""Workers and checks as jobs of a real three-node Slurm."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.fleets import code, contract, declare
from support.lab import join_lab, open_lab
from support.rig import need, wait_for
from support.server import calls
from support.workers import makes, report, settlements, worker_receipts

from quire.dispatch.transports.slurm import SlurmTransport
from quire.settings.schema import Node, Slurm

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm")]

SLEEP = calls("bash", command="touch begun; sleep 300")
RUN = ("run", "--agent", "coder", "--node", "hpc", "--json", "X")
WAYS = pytest.mark.parametrize("way", [{}, {"host": "node-b"}], ids=["direct", "login host"])


@pytest.fixture(scope="module")
def cluster():
    with open_lab(ssh=True, slurm=True) as lab:
        yield lab


@pytest.fixture
def lab(cluster):
    yield cluster
    left = cluster.jobs
    cluster.run("scancel", "--user=root")
    wait_for(lambda: not cluster.jobs)
    assert all(job.endswith("COMPLETING") for job in left)


def hpc(way=(), **asked):
    return [{"id": "hpc", "slurm": asked, **dict(way)}]


@WAYS
def test_a_worker_is_a_job_with_what_its_node_asks_for(rig, lab, way):
    def look(_):
        seen.append(lab.run("squeue", "-h", "--format=%i %P %a %l %c %m %N"))
        return calls("bash", command="env > env")

    need("modulecmd")
    seen = []
    (rig.root / "modules/solver").parent.mkdir()
    (rig.root / "modules/solver").write_text("#%Module\nsetenv SOLVER petsc\n")
    setup = [f"module use {rig.root}/modules", "module load solver  # it's needed", "echo hi!"]
    asked = {"partition": "debug", "account": "lab", "time": "01:00:00", "cpus": 2}
    nodes = hpc(way, memory="900M", args=["--nodelist=a"], setup=setup, **asked)
    join_lab(rig, lab, nodes, (), {"X": [look, report("env")]})
    rig.quire(*RUN, launcher=["env", "ONLY_HERE=1", f"PATH=/my/bin:{os.environ['PATH']}"])
    assert ("/my/bin:" in rig.text("env")) == (not way)
    ((end,), (receipt,)) = settlements(rig), worker_receipts(rig)
    assert seen == [f"{end['slurmJob']} debug lab 1:00:00 2 900M a"]
    assert receipt["worker"]["commission"]["node"]["kind"] == "slurm"
    assert "SOLVER=petsc" in rig.text("env")
    assert "ONLY_HERE" not in rig.text("env")
    assert f"host a, Slurm job {end['slurmJob']}" in rig.quire("receipt", "show").stdout


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"partition": "nope"}, "Invalid partition name"),
        ({"gres": "gpu:1"}, "Invalid generic resource"),
        ({"setup": ["cat /no/such"]}, "line `cat /no/such` failed: cat: /no/such: No such file"),
    ],
)
def test_doctor_passes_on_what_went_wrong(rig, lab, asked, said):
    join_lab(rig, lab, hpc(**asked), checked=False)
    assert said in rig.quire("doctor").stdout


def test_time_in_the_queue_counts_against_no_timeout(rig, lab):
    main = [calls("dispatch", task="X", node="hpc", timeout_ms=9_000)]
    join_lab(rig, lab, hpc(), main, {"X": makes("x")})
    nodes = hpc(args=["--begin=now+11"])
    join_lab(rig, lab, nodes, main, {"X": makes("x")}, checked=False, fleet={"silenceMs": 6_000})
    events = rig.quire("run", "--json", "Go.").stdout.splitlines()
    states = [json.loads(line)["state"] for line in events if '"type":"worker"' in line]
    assert list(dict.fromkeys(states)) == ["queued", "running", "succeeded"]


@WAYS
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["cancel", "kill"])
@pytest.mark.parametrize("state", ["PENDING", "RUNNING"])
def test_no_job_outlives_its_run(rig, lab, way, stop, state):
    join_lab(rig, lab, hpc(way), (), {"X": [SLEEP]})
    if state == "PENDING":
        join_lab(rig, lab, hpc(way, args=["--hold"]), checked=False)
    with rig.start(*RUN) as process:
        wait_for(rig.sleepers if state == "RUNNING" else lambda: lab.jobs)
        (job,) = lab.jobs
        process.send_signal(stop)
        process.communicate()
    wait_for(lambda: not (lab.jobs or rig.sleepers()))
    if stop == signal.SIGINT:
        (end,) = settlements(rig)
        assert (end["outcome"], f"{end['slurmJob']} {state}") == ("canceled", job)


@pytest.mark.parametrize(
    ("outcome", "action"),
    [
        ("canceled", ["scancel", "{}"]),
        ("time_limit", ["scontrol", "update", "job={}", "EndTime=now+1"]),
        ("out_of_memory", None),
    ],
)
def test_each_way_that_slurm_ends_a_job_is_told_and_not_retried(rig, lab, outcome, action):
    grow = f"{sys.executable} -c 'import time; x = b\"x\" * 600_000_000; time.sleep(99)'"
    step = SLEEP if action else calls("bash", command=grow)
    join_lab(rig, lab, hpc(memory="400M", time=5), (), {"X": [step]})
    with rig.start(*RUN) as process:
        if action:
            wait_for(rig.sleepers)
            lab.run(*(word.format(lab.jobs[0].split()[0]) for word in action))
        process.communicate()
    assert ([end["outcome"] for end in settlements(rig)], process.returncode) == ([outcome], 1)


def test_a_preempted_worker_begins_again_from_its_start(rig, lab):
    script = {"X": lambda _: makes("x") if rig.receipts else [SLEEP]}
    join_lab(rig, lab, hpc(args=["-w", "a"]), (), script)
    with rig.start(*RUN) as process:
        wait_for(rig.sleepers)
        lab.run("srun", "-p", "urgent", "-w", "a", "-c", "2", "true")
        process.communicate()
    assert [end["outcome"] for end in settlements(rig)] == ["preempted", "succeeded"]
    assert [path.name for path in rig.project.iterdir()] == ["x"]


def test_in_an_allocation_a_worker_is_a_step_and_its_cancel_leaves_the_job(rig, lab):
    join_lab(rig, lab, hpc(), (), {"X": [SLEEP]})
    script = 'echo $SLURM_JOB_ID > ../job; "$@" & echo $! > ../pid; wait; srun true && touch ../on'
    with rig.start(*RUN, launcher=["salloc", "-c2", "bash", "-c", script, "-"]) as process:
        wait_for(rig.sleepers)
        (job,) = lab.jobs
        lab.run("kill", rig.written("../pid"))
        process.communicate()
    assert job == f"{rig.written('../job')} RUNNING"
    assert settlements(rig)[0]["slurmJob"] == f"{rig.written('../job')}.0"
    assert (rig.root / "on").exists()


def test_a_check_runs_as_a_job_and_is_stopped_at_its_timeout(rig, lab):
    rig.commit({"Makefile": "test:\n\techo $$SLURM_JOB_ID > job\nlint:\n\tsleep 300\n"})
    main = [calls("verify", check="test"), calls("verify", check="lint", timeout_ms=3_000)]
    server = join_lab(rig, lab, hpc(), main, fleet={"checksNode": "hpc"})
    said = rig.quire("run", "Go.").stderr
    assert f"Job {rig.written('job')} is running on hpc" in said
    assert rig.entries("toolResult")[0]["details"]["slurmJob"] == rig.written("job")
    assert server.last.results[0].startswith("test passed on hpc")
    assert "stopped after 3 s" in server.last.results[1]
    assert not rig.sleepers()


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", "out_of_memory"),
        ("[2026-01-01T00:00:00] error: Detected 1 oom_kill event in StepId=7.0.", "out_of_memory"),
        ("srun: error: a: task 0: Out Of Memory", "out_of_memory"),
        ("srun: error: Node failure on b", "stalled"),
        ("Notice: jobs that run out of memory are killed.", None),
    ],
)
def test_messages_of_other_configurations(said, outcome):
    transport = SlurmTransport(Node("hpc", slurm=Slurm()), None, None)
    assert (transport.explain_exit(said) or [None])[0] == outcome


def test_what_waits_in_slurm_is_shown_as_queued_and_holds_no_slot(rig, lab):
    def running():
        status = json.loads(rig.quire("fleet", "status", "--json").stdout)
        return sorted(f"{run['agentId']} {run['outcomePhase']}" for run in status["running"])

    join_lab(rig, lab, hpc())
    more = {"checked": False, "budget": {"concurrency": 2}}
    join_lab(rig, lab, hpc(args=["--hold"]), (), {"X": [report()]}, **more)
    declare(rig, contract(code("test")), test={"argv": ["true"], "node": "hpc"})
    with rig.start(*RUN) as worker, rig.start("fleet", "run", "job") as fleet:
        wait_for(lambda: running() == ["coder queued", "test queued"])
        rig.quire("run", "--agent", "coder", "X")
        worker.terminate()
        lab.run("scontrol", "release", ",".join(job.split()[0] for job in lab.jobs))
        assert "fleet job succeeded" in fleet.communicate()[0]
        worker.communicate()
    assert worker_receipts(rig)[-1]["worker"]["commission"]["node"]["id"] == "local"


def test_a_step_that_waits_in_a_given_allocation_leaves_nothing_on_the_login_host(rig, lab):
    need("pgrep")

    def waiting():
        return lab.run("pgrep", "-f", f"^srun .*--chdir={rig.project}")

    join_lab(rig, lab, hpc({"host": "node-b"}))
    lab.run("salloc", "--no-shell")
    number = int(lab.jobs[-1].split()[0])
    with subprocess.Popen([*lab.on(), "srun", f"--jobid={number}", "sleep", "300"]):
        wait_for(lambda: lab.run("squeue", "--steps", "-h"))
        join_lab(rig, lab, hpc({"host": "node-b"}, jobId=number), checked=False)
        with rig.start(*RUN) as process:
            wait_for(waiting)
            process.terminate()
            process.communicate()
        wait_for(lambda: not waiting())
        assert lab.jobs == [f"{number} RUNNING"]
        lab.run("scancel", str(number))
