"""A batch job as the user of a terminal meets it, on a real Slurm."""

import pytest
from support.lab import join_lab, open_lab
from support.rig import wait_for
from support.server import calls, says
from support.tmux import Tmux

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm")]


class OnLogin(Tmux):
    def tmux(self, *arguments, text=None):
        if "new-session" in arguments:
            arguments = *arguments[:-3], *self._rig.launcher, *arguments[-3:]
        return super().tmux(*arguments, text=text)


def test_a_job_is_approved_left_and_taken_up_again(rig):
    rig.commit({"a.txt": "old\n"})
    job = calls("bash", command="echo 42 > u.txt", node="hpc", background=True)
    script = [calls("write", path="b.txt", content="new\n"), job, says("Sent."), says("It is 42.")]
    with open_lab(slurm=True) as lab:
        nodes = [{"id": "hpc", "slurm": {"time": 30, "cpus": 2}}]
        server = join_lab(rig, lab, nodes, script, autonomy="auto-edit")
        lab.run("scontrol", "update", "partition=debug", "state=down")
        terminal = OnLogin(rig)
        terminal.send("Run it.")
        terminal.expect("as a batch job on hpc (1 node, 2 cores, up to 0.5 h; at most 1 core-hours")
        terminal.expect("Using the node")
        terminal.expect("lets it use the node hpc")
        terminal.expect("Allow this bash call?")
        terminal.send("y")
        terminal.expect("Sent.")
        terminal.press("C-d")
        terminal.expect("The cluster still has 1 batch job (`echo 42 > u.txt` on hpc)")
        rig.quire("undo")
        terminal = OnLogin(rig, "--continue")
        terminal.expect("1 job")
        lab.run("scontrol", "update", "partition=debug", "state=up")
        terminal.expect("Job j1 ended, exit 0: echo 42 > u.txt It is 42.")
        assert "Job j1 (exit 0" in str(server.requests[-1].messages[-1])
        wait_for(lambda: len(rig.receipts) == 2)
        assert "Job j1 (exit 0" in rig.quire("receipt", "list").stdout
        assert "Job: echo 42" in rig.quire("undo").stdout
        assert not (rig.project / "u.txt").exists()
