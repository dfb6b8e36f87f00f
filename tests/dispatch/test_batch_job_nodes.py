"""Batch jobs whose node is lost. They have a Slurm of their own, which they leave broken."""

import pytest
from support.lab import join_lab, open_lab
from support.rig import wait_for
from support.server import calls

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm")]


def test_a_job_that_loses_a_node_says_so_and_is_not_run_again(rig):
    def lose_the_node(_):
        wait_for(lambda: all((rig.project / name).exists() for name in requests))
        lab.plug("b", up=False)
        lab.run("scontrol", "update", "NodeName=b", "State=DOWN", "Reason=lost")
        return calls("jobs", action="wait", id="j1")

    # Only on `a` is anything left to write why its job ended.
    requests = {"wide": {"nodes": 2, "args": ["-w", "a,b"]}, "narrow": {"args": ["-w", "b"]}}
    nodes = [{"id": name, "slurm": slurm} for name, slurm in requests.items()]
    script = [
        calls("bash", command=f"echo begun; touch {name}; sleep 999", node=name, background=True)
        for name in requests
    ]
    script += [lose_the_node, calls("jobs", action="wait", id="j2")]
    rig.commit({"a.txt": "old\n"})
    with open_lab(slurm=True) as lab:
        server = join_lab(rig, lab, nodes, script, autoCheck=False)
        rig.quire("run", "Go.")
        assert lab.jobs == []
    *_, wide, narrow = (m["content"] for m in server.last.messages if m["role"] == "tool")
    assert "j1 (lost its node" in wide
    assert "j2 (left no exit status: Slurm says NODE_FAIL" in narrow
    assert "begun" in narrow
