"""The example under "When a node is lost" in docs/nodes.md: shared files, over SSH and on Slurm."""

import json

import pytest
from support.lab import join_lab, open_lab
from support.rig import need, wait_for
from support.server import calls
from support.workers import report, verdict, worker_processes, worker_receipts

pytestmark = pytest.mark.system

SOURCE = "int main() { return 0 }\n"
PROJECT = {
    ".gitignore": "build/\n",
    "loader.cpp": SOURCE,
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.16)
project(mesh CXX)
enable_testing()
add_executable(loader loader.cpp)
add_test(NAME loads COMMAND loader)
""",
}


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_build_is_fixed_on_one_node_and_reviewed_on_another_though_one_is_cut_off(rig, kind):
    need("make")

    def builder(_):
        if not worker_receipts(rig):
            return [calls("bash", command="echo 'half an edit' >> loader.cpp; sleep 300")]
        return [
            calls("read", path="loader.cpp"),
            calls("edit", path="loader.cpp", edits=[{"oldText": "0 }", "newText": "0; }"}]),
            calls("verify", check="test"),
            report("loader.cpp"),
        ]

    need("cmake", "g++")
    rig.commit(PROJECT)
    ways = {n: {"host": n} if kind == "ssh" else {"slurm": {"args": ["-w", n]}} for n in "abc"}
    nodes = [{"id": f"node-{name}", **way} for name, way in ways.items()]
    review = {"node": "node-c", "max_cycles": 2}
    main = [calls("dispatch", task="FIX", node="node-a", review=review, failover=True)]
    scripts = {"Review the project": [calls("git", op="diff"), verdict(True)], "FIX": builder}
    with open_lab(**{kind: True}) as lab:
        server = join_lab(rig, lab, nodes, main, scripts, fleet={"silenceMs": 8_000})
        with rig.start("run", "Fix the build on node-a, and review it on node-c.") as process:
            wait_for(rig.sleepers)
            lab.plug("a", up=False)
            assert process.wait() == 0, process.stderr.read()
        assert not rig.sleepers()
        assert not worker_processes(rig)
        if kind == "slurm":
            wait_for(lambda: not [job for job in lab.jobs if "COMPLETING" not in job])
    rig.launcher = ()
    assert "The review passed in cycle 1" in server.last.results[0]
    assert rig.text("loader.cpp") == SOURCE.replace("0 }", "0; }")
    lost, built, reviewed = worker_receipts(rig)
    assert [
        (work["commission"]["node"]["id"], end["attestation"]["host"], end["outcome"])
        for work in (each["worker"] for each in (lost, built, reviewed))
        for end in [work["settlement"]]
    ] == [("node-a", "a", "stalled"), ("node-b", "b", "succeeded"), ("node-c", "c", "succeeded")]
    (hop,) = built["worker"]["commission"]["reroutes"]
    assert (hop["fromNode"], hop["toNode"], hop["restored"]) == ("node-a", "node-b", ["loader.cpp"])
    assert [(check["check"], check["passed"]) for check in built["checks"]] == [("test", True)]
    assert bool(built["worker"]["settlement"]["slurmJob"]) == (kind == "slurm")
    for receipt in rig.receipts:
        assert json.loads(rig.quire("receipt", "verify", receipt["runId"], "--json").stdout)[
            "verified"
        ]
    committed = rig.quire("commit", "-am", "Fix the loader").stdout
    assert "Tested-by" in committed
    assert "Reviewed-by" in committed
    rig.quire("receipt", "verify", "--commit", "HEAD")
