"""`quire fleet cancel`, from another process than the run's."""

import json

import psutil
import pytest
from support.fleets import agent, code, contract, declare
from support.lab import join_lab, open_lab
from support.rig import wait_for
from support.server import calls
from support.workers import report, serve_dispatcher, settlements, waits_for

pytestmark = pytest.mark.system

SLEEP = calls("bash", command="sleep 999")


def running(rig, count=1):
    def listed():
        return json.loads(rig.quire("fleet", "status", "--json").stdout)["running"]

    wait_for(lambda: len(listed()) == count)
    return listed()


def cancel(rig, name):
    return json.loads(rig.quire("fleet", "cancel", name, "--json").stdout)


def test_one_worker_is_cancelled_and_the_other_goes_on(rig):
    main = [calls("dispatch", tasks=["ONE", "TWO"])]
    serve_dispatcher(rig, main, {"": [waits_for("go"), report()]})
    with rig.start("run", "Go.") as process:
        first, second = running(rig, 2)
        run = first["runId"]
        assert cancel(rig, f" {run[:7].upper()}")["outcomes"] == {run: "canceled"}
        assert [each["runId"] for each in running(rig)] == [second["runId"]]
        again = rig.quire("fleet", "cancel", run).stdout
        assert f"already ended (canceled). `quire fleet cancel {first['batchId']}`" in again
        rig.put({"go": ""})
        process.communicate()
    assert sorted(end["outcome"] for end in settlements(rig)) == ["canceled", "succeeded"]
    rig.quire("receipt", "verify", run)
    for name in ("", "no-such-run"):
        assert "names no worker" in rig.quire("fleet", "cancel", name, expect=2).stderr


def test_a_contract_is_cancelled_while_it_runs_or_waits_for_slots(rig):
    serve_dispatcher(rig, (), {"": [waits_for("go"), report()]}, budget={"concurrency": 1})
    declare(rig, contract(agent("a"), agent("b", "a")))
    with rig.start("fleet", "run", "job") as process:
        (run,) = running(rig)
        with rig.start("run", "--agent", "coder", "X") as waiting:
            wait_for(lambda: "waits for slots" in rig.quire("fleet", "status").stdout)
            (plan,) = json.loads(rig.quire("fleet", "status", "--json").stdout)["queue"]
            assert cancel(rig, plan["batchId"])["outcomes"] == {}
            waiting.communicate()
        assert cancel(rig, run["batchId"])["outcomes"] == {run["runId"]: "canceled"}
        err = process.communicate()[1]
    assert (process.returncode, waiting.returncode) == (1, 1)
    assert "stopped by `quire fleet cancel`" in err
    rig.put({"go": ""})
    assert "succeeded" in rig.quire("fleet", "run", "job", "--resume").stdout


def test_a_command_stops_with_its_run(rig):
    serve_dispatcher(rig)
    declare(rig, contract(code("a", command="slow")), slow={"argv": ["sleep", "999"]})
    with rig.start("fleet", "run", "job") as process:
        (run,) = running(rig)
        done = cancel(rig, run["runId"])
        process.communicate()
    assert (done["id"], done["outcomes"]) == (run["batchId"], {run["runId"]: "canceled"})


@pytest.mark.xdist_group("slurm")
def test_a_job_is_gone_whether_queued_running_or_left_by_a_dead_quire(rig):
    nodes = [{"id": "hpc", "slurm": {}}, {"id": "busy", "slurm": {}}]
    with open_lab(slurm=True) as lab:
        server = join_lab(rig, lab, nodes, (), {"X": [SLEEP]})
        with rig.start("run", "--agent", "coder", "--node", "hpc", "X") as process:
            wait_for(lambda: server.requests)
            assert [*cancel(rig, running(rig)[0]["runId"])["outcomes"].values()] == ["canceled"]
            process.communicate()
        wait_for(lambda: not lab.jobs)
        lab.run("scontrol", "update", "PartitionName=debug", "State=DOWN")
        for is_killed in (False, True):
            with rig.start("run", "--agent", "coder", "--node", "busy", "X") as process:
                wait_for(lambda: lab.jobs)
                (run,) = running(rig)
                if is_killed:  # with its reaper and its srun, as by a power cut
                    family = [owner := psutil.Process(process.pid), *owner.children(recursive=True)]
                    for end in (psutil.Process.suspend, psutil.Process.kill):
                        for each in family:
                            end(each)
                    process.wait()
                    assert lab.jobs
                done = cancel(rig, run["runId"])
                process.communicate()
            wait_for(lambda: not lab.jobs)
            assert ("is dead" in done["text"], len(done["jobs"])) == (is_killed, is_killed)
