"""Batch jobs on a real Slurm, from a laptop and with shared files."""

import json
import os
import re
import shutil

import pytest
from support.folders import FIXTURES
from support.lab import join_lab, open_lab
from support.laptop import apart, slurm_node, ssh_node, work_from_laptop
from support.rig import wait_for
from support.server import calls, says
from support.workers import told

from quire.core.errors import UsageError
from quire.dispatch.batch_jobs.following import pause_after
from quire.dispatch.batch_jobs.records import BatchJobStore, cluster_of
from quire.dispatch.batch_jobs.states import judge_end
from quire.dispatch.nodes import Preflight, store_preflight
from quire.dispatch.slots import utc_now
from quire.dispatch.transports import JobState
from quire.dispatch.transports.slurm import SlurmTransport
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Node, Slurm
from quire.testing import call

on_cluster = pytest.mark.xdist_group("slurm")
LIMIT = (
    b"slurmstepd-a: error: *** JOB 7 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
)
MEMORY = b"slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch."


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True, slurm=True) as made:
        yield made


def job(command, node="hpc", **options):
    return calls("bash", command=command, background=True, options={"node": node, **options})


def wait(name):
    return calls("jobs", action="wait", id=name)


def results(server):
    return [m["content"] for m in server.requests[-1].messages if m["role"] == "tool"]


def listed(rig):
    return json.loads(rig.quire("jobs", "--json").stdout)["jobs"]


def status(rig, *flags):
    return rig.quire("fleet", "status", *flags).stdout


def gated(gate, then):
    return f"until [ -e {gate} ]; do sleep 0.05; done; {then}"


def stand_in(lab, program, script):
    """Put a script in front of one of the cluster's programs, and return its file."""
    (folder := lab.folder / "home/bin").mkdir(exist_ok=True)
    with (lab.folder / "home/.bashrc").open("a") as profile:
        profile.write(f"PATH={folder}:$PATH\n")
    (path := folder / program).write_text(f"#!/bin/sh\n{script.format(shutil.which(program))}\n")
    path.chmod(0o755)
    return path


@on_cluster
@pytest.mark.system
def test_a_job_outlives_a_kill_and_comes_back_once(rig, lab, outside):
    rig.commit({".gitignore": "out/\n", "a.txt": "old\n"})
    gate, canary = lab.folder / "go-1", outside / "canary"
    work = f"mkdir out; echo 42 > out/u.txt; echo 1 > out/big; echo new > a.txt; touch {canary}"
    rig.put({"sim.sh": gated(gate, f"{work}; srun hostname; echo ENERGY_$((6 * 7)); exit 3")})
    script = [job("sh sim.sh", outputs=["out/*.txt"]), wait("j1"), says("It is done.")]
    script += [calls("bash", command="true", background=True), wait("j1")]
    with apart(rig, lab) as workdir:
        server = work_from_laptop(rig, lab, [slurm_node(workdir, nodes=2, ntasks=2)], script)
        with rig.start("run", "Run it.") as process:
            wait_for(lambda: len(server.requests) == 2 and "RUNNING" in str(lab.jobs))
            process.kill()
        assert "- hpc: its own copy; Slurm, 2 nodes" in server.requests[0].messages[0]["content"]
        (row,) = listed(rig)
        assert (row["state"], row["idInSession"], row["command"]) == ("running", "j1", "sh sim.sh")
        assert "has not ended" in rig.quire("jobs", "fetch", "j1", expect=1).stderr
        gate.touch()
        wait_for(lambda: not lab.jobs)
        # By now Slurm has forgotten it.
        forgetful = stand_in(lab, "squeue", "exit 0")
        rig.quire("run", "--continue", "Is it done?")
        forgetful.unlink()
        news = told(server.requests[-1])
        assert "Job j1 (exit 3, Slurm job" in news
        assert "ENERGY_42" in news
        assert (rig.text("a.txt"), os.listdir(rig.project / "out")) == ("new\n", ["u.txt"])
        assert not canary.exists()
        rig.quire("undo")
        assert (rig.text("a.txt"), (rig.project / "out").exists()) == ("old\n", False)
        assert "fetched before" in rig.quire("jobs", "fetch", row["number"]).stdout
        rig.quire("run", "--continue", "And now?")
        assert results(server)[-2].startswith("Started job j2.")
        assert "ENERGY_42" in results(server)[-1]
        assert told(server.requests[-1]).count("Job j1") == 1
        assert rig.text("a.txt") == "old\n"
        *hosts, last = rig.quire("jobs", "log", "j1", "-n", "3").stdout.split()
        assert (len(set(hosts) & {"a", "b", "c"}), last) == (2, "ENERGY_42")
        record = rig.home / f"state/batch-jobs/{row['id']}/job.json"
        stored = json.loads(record.read_text())
        stored["end"]["at"] = "2001-01-01T00:00:00Z"
        record.write_text(json.dumps(stored))
        assert listed(rig) == []
        assert os.listdir(workdir / "jobs") == []


@on_cluster
@pytest.mark.system
def test_the_deletions_of_a_job_and_its_tasks_come_back_and_a_purge_does_not(rig, lab):
    gate = lab.folder / "go-purge"

    def purges(_):
        next(workdir.glob("projects/*/*/*/purged.txt")).unlink()
        gate.touch()
        return wait("j1")

    rig.commit({"own.txt": "1", "task.txt": "2", "purged.txt": "3"})
    rig.put({"sim.sh": gated(gate, "rm own.txt; srun rm -f task.txt")})
    with apart(rig, lab) as workdir:
        nodes = [slurm_node(workdir, nodes=2, ntasks=2)]
        server = work_from_laptop(rig, lab, nodes, [job("sh sim.sh"), purges])
        rig.quire("run", "Run it.")
    assert "and so kept: purged.txt" in results(server)[1]
    assert [path.name for path in rig.project.glob("*.txt")] == ["purged.txt"]


@on_cluster
@pytest.mark.system
def test_an_ignored_output_is_no_change_to_source(rig, lab):
    rig.commit({".gitignore": "out/\n", "Makefile": "test:\n\ttrue\n"})
    script = [calls("write", path="a.c", content="int a;\n"), calls("verify", check="test")]
    script += [job("mkdir out; echo 42 > out/u.dat", outputs=["out"]), wait("j1")]
    with apart(rig, lab) as workdir:
        work_from_laptop(rig, lab, [slurm_node(workdir)], script)
        assert "Running the project's test" not in rig.quire("run", "Run it.").stderr
    assert rig.text("out/u.dat") == "42\n"
    rig.git("add", "a.c")
    assert "Tested-by" in rig.quire("commit", "-m", "Add a").stdout


@on_cluster
@pytest.mark.system
def test_no_failure_on_the_way_loses_a_job_or_its_work(rig, lab):
    rig.commit({".gitignore": "*.out\n"})
    stand_ins = []

    def with_a_dropped_connection(_):
        stand_ins.append(stand_in(lab, "sbatch", '{} "$@" > /dev/null; exit 255'))
        return job("echo 7 > u.out", outputs=["*.out"])

    def with_a_failed_poll_and_a_full_disk(_):
        stand_ins.pop().unlink()
        stand_in(lab, "squeue", 'rm "$0"; echo "slurm_load_jobs error" >&2; exit 1')
        full = '[ "$SLURM_JOB_ID" ] && exec {} "$@"; echo "Disk quota exceeded" >&2; exit 1'
        stand_ins.append(stand_in(lab, "git", full))
        return wait("j2")

    def with_room_again(_):
        stand_ins.pop().unlink()
        return calls("bash", command=gated("u.out", "sleep 1"))

    with apart(rig, lab) as workdir:
        nodes = [slurm_node(workdir), slurm_node(workdir) | {"id": "wrong"}]
        script = [job("true", node="wrong"), with_a_dropped_connection]
        script += [with_a_failed_poll_and_a_full_disk, with_room_again, wait("j2")]
        server = work_from_laptop(rig, lab, nodes, script)
        settings = json.loads(rig.settings_file.read_text())
        settings["fleet"]["nodes"][1]["slurm"]["partition"] = "none"
        rig.configure(**settings)
        said = rig.quire("run", "Run it.").stderr
        refused, dropped, stuck, _, fetched = results(server)
        assert "No job was submitted" in refused
        assert "nvalid partition" in refused
        assert "may have been submitted" in dropped
        assert "slurm_load_jobs error. Batch jobs go on" in said
        assert "j2 (exit 0" in stuck
        assert "results are safe on the node" in stuck
        assert "quota exceeded" in stuck
        assert "Outputs fetched: u.out" in fetched
        assert rig.text("u.out") == "7\n"
        assert [row["idInSession"] for row in listed(rig)] == ["j2"]


@on_cluster
@pytest.mark.system
def test_jobs_are_never_left_in_silence(rig, lab):
    rig.commit({"a.txt": "old\n"})
    script = [job("echo new > a.txt; echo begun; sleep 999"), says("Submitted.")]
    script += [calls("bash", command="echo 1 > far.out", node="far", outputs=["*.out"])]
    script += [job("echo 2 > later.txt", node="far"), wait("j2")]
    with apart(rig, lab) as workdir:
        server = work_from_laptop(rig, lab, [slurm_node(workdir), ssh_node(workdir)], script)
        assert "The cluster still has 1 batch job (`echo new" in rig.quire("run", "Go.").stderr
        lab.run("sbatch", "--job-name=quire-serve-big", "--output=/dev/null", "--wrap=sleep 999")
        wait_for(lambda: "begun" in rig.quire("jobs", "log", "J1").stdout)
        own, stray = listed(rig)
        assert (stray["id"], stray["session"]) == ("quire-serve-big", None)
        assert re.search(f"job {own['id']} +running · node hpc · echo new", status(rig))
        assert json.loads(status(rig, "--json"))["batchJobs"] == [own]
        assert "a served model" in rig.quire("jobs").stdout
        assert "Cancel it first" in rig.quire("jobs", "drop", own["id"], expect=2).stderr
        assert "no record of a job `j9`" in rig.quire("jobs", "cancel", "j9", expect=2).stderr
        for each in (own, stray):
            rig.quire("jobs", "cancel", each["number"])
        wait_for(lambda: not lab.jobs)
        assert own["id"] not in status(rig)
        assert "stopped; to fetch" in rig.quire("jobs").stdout
        script[:2], rest = [says("Nothing.")], script[:2]
        assert "This project has 1 batch job" in rig.quire("run", "Something else.").stderr
        both = [rig.start("jobs", "fetch", own["id"]) for _ in range(2)]
        assert sum("Merged from hpc: a.txt" in each.communicate()[0] for each in both) == 1
        assert rig.text("a.txt") == "new\n"
        assert "Job j1: echo new" in rig.quire("undo").stdout
        script[:1] = rest
        rig.quire("run", "--session", own["session"], "Go on.")
        assert "Job j1 (stopped" in told(server.requests[-1])
        assert (rig.text("far.out"), rig.text("later.txt")) == ("1\n", "2\n")
        assert rig.text("a.txt") == "old\n"
        rig.quire("jobs", "drop", "j1")
        assert listed(rig) == []


@on_cluster
@pytest.mark.system
def test_with_shared_files_a_job_is_undone_and_its_end_says_why(rig, lab):
    rig.commit({"a.txt": "old\n", "Makefile": "test:\n\ttrue\n"})
    rig.put({".env": "TOKEN=sk-live-4eC39HqLyjWDarjtT1zdp7dc\n"})
    big = "python3 -c 'import time; a = bytearray(b\"x\" * 300_000_000); time.sleep(999)'"
    script = [job("for n in 1; do echo $(cat .env; echo new) > a.txt; done; make test")]
    script += [job(big, node="small"), job("true", node="broken"), job("sleep 999")]
    script += [job("sleep 999", timeout_ms=100), job("echo sk-live-4eC39HqLyjWDarjtT1zdp7dc")]
    script += [calls("jobs", action="stop", id="j4"), *map(wait, ["j1", "j2", "j3", "j5"])]
    nodes = [{"id": name, "slurm": {}} for name in ("hpc", "small", "broken")]
    server = join_lab(rig, lab, nodes, script, autoCheck=False)
    settings = json.loads(rig.settings_file.read_text())
    settings["fleet"]["nodes"][1]["slurm"] = {"memory": "200M"}
    settings["fleet"]["nodes"][2]["slurm"] = {"setup": ["cat no-such-module"]}
    rig.configure(**settings)
    said = rig.quire("run", "Go.").stderr
    secret, stopped, done, memory, broken, late = results(server)[5:]
    assert "holds a secret" in secret
    assert "j4 (stopped" in stopped
    assert "j1 (exit 0" in done
    assert "j2 (ran out of memory" in memory
    assert "j3 (never started: the set-up line `cat no-such-module` failed" in broken
    assert "No such file" in broken
    assert "j5 (timed out" in late
    assert "Not verified: 1 file changed" in said
    assert "new" in rig.text("a.txt")
    assert "4eC39HqLyjWD" not in rig.text("a.txt")
    rig.quire("undo")
    assert rig.text("a.txt") == "old\n"


async def test_the_approval_shows_the_cost_and_the_users_rules_hold(rig):
    slurm = {"nodes": 2, "ntasks": 8, "cpus": 4, "time": "1:30:00"}
    rig.configure(fleet={"nodes": [{"id": "hpc", "slurm": slurm}]})
    rig.put({"../home/config/safety.yaml": "deny: [./wipe]\nallow: [make]\n"})
    on_node = {"node": "HPC", "background": True}
    assert "Run `quire doctor`" in await rig.bash("make", **on_node)
    paths = Paths.from_environment()
    (node,) = load_configuration(paths, rig.project).settings.fleet.nodes
    store_preflight(paths, rig.project, node, Preflight(utc_now(), True, "fine"))
    asked, unknown, outside = await rig.play(
        call("bash", command="make && srun ./sim", **on_node),
        call("bash", command="make", node="hcp"),
        call("bash", command="make", unsandboxed=True, **on_node),
        autonomy="auto-edit",
    )
    cost = "a batch job on hpc (2 nodes, 32 cores, up to 1.5 h; at most 48 core-hours)"
    assert asked.outcome == "blocked"
    assert cost in asked.message.text
    assert "outside the sandbox" not in asked.message.text
    assert "Did you mean `hpc`?" in unknown.message.text
    assert "cannot leave its sandbox" in outside.message.text
    assert "forbids it" in await rig.bash("srun ./wipe", **on_node)
    assert "which submits the command for you" in await rig.bash("cd run && sbatch job.sh")


@pytest.mark.parametrize(
    ("status", "log", "has_started", "listed_as", "state"),
    [
        ("0", MEMORY, True, None, "exit 0"),
        ("137", MEMORY, True, None, "ran out of memory"),
        ("-11", b"", True, "FAILED", "killed by signal 11"),
        ("", LIMIT, True, None, "reached its time limit"),
        ("", b"", True, "NODE_FAIL", "left no exit status: Slurm says NODE_FAIL"),
        ("", b"", True, None, "left no exit status: its node was lost"),
        ("", b"", False, "CANCELLED", "never started: Slurm says CANCELLED"),
        ("", b"", False, None, "never started"),
    ],
)
def test_the_end_of_a_job(tmp_path, status, log, has_started, listed_as, state):
    transport = SlurmTransport(Node("n", slurm=Slurm()), tmp_path, None)
    job_state = listed_as and JobState("7", "ended", listed_as)
    end = judge_end(status, log, has_started, job_state, transport)
    assert end.state.startswith(state)
    assert end.is_cancelled == (listed_as == "CANCELLED")


def test_polls_slow_down_with_time_and_with_failures():
    assert [pause_after(seconds) for seconds in (0, 100, 10_000)] == [2, 20, 60]
    assert [pause_after(0, failures) for failures in (1, 3, 10_000)] == [4, 16, 300]


def test_partitions_share_a_poll_and_clusters_do_not():
    requests = Slurm("cpu"), Slurm("gpu", args=["--qos=x"]), Slurm(args=["-M", "other"])
    cpu, gpu, other = (cluster_of(Node("n", "login", slurm=each)) for each in requests)
    assert cpu == gpu != other


def test_a_stored_job_opens_and_a_newer_one_is_left_alone(rig):
    store = BatchJobStore(Paths.from_environment())
    shutil.copytree(FIXTURES / "batch-jobs-v1", store.paths.batch_jobs)
    store.folder_of("newer").mkdir()
    store.file_of("newer").write_text('{"version": 99}')
    warnings = []
    (record,) = store.read_all(warnings.append)
    assert (record.name, record.number, record.end.status) == ("quire-job-k3v9x2ab", "4711", 0)
    assert (record.has_results, record.copy.name, record.node.slurm.time) == (True, "hpc-1", 240)
    assert "from a newer Quire" in warnings[0]
    with pytest.raises(UsageError):
        store.update("newer", is_cancelled=True)
    assert store.file_of("newer").read_text() == '{"version": 99}'
