"""What a transport asks of its scheduler, on a cluster that shares no files."""

import subprocess

import pytest
from support.lab import open_lab
from support.laptop import apart, slurm_node, work_from_laptop

from quire.dispatch.transports.slurm import SlurmTransport
from quire.dispatch.workdir import in_workdir
from quire.settings.schema import Node, Slurm


@pytest.mark.parametrize(
    ("workdir", "path"),
    [
        ("/a b/$(id)`id`", "/a b/$(id)`id`/x y"),
        ("~/w", "/h/w/x y"),
        ("w", "/h/w/x y"),
        ("$SCRATCH/${USER}_q", "/s/me_q/x y"),
        ("$UNSET/w", ""),
    ],
)
def test_the_node_expands_a_workdir(workdir, path):
    word = in_workdir(Node("n", "h", workdir=workdir), "x y")
    env = {"HOME": "/h", "SCRATCH": "/s", "USER": "me"}
    shown = subprocess.run(["sh", "-c", f"printf %s {word}"], env=env, capture_output=True)
    assert shown.stdout.decode() == path


@pytest.mark.parametrize(
    ("time", "core_hours"),
    [
        (30, 4),
        ("30:00", 4),
        ("2:30:00", 20),
        ("1-12", 288),
        ("0-1:30", 12),
        (None, None),
        ("0", None),
    ],
)
def test_the_most_that_a_job_can_cost(tmp_path, time, core_hours):
    node = Node("n", slurm=Slurm(time=time, nodes=2, ntasks=4, cpus=2))
    assert SlurmTransport(node, tmp_path, None).job_request().core_hours == core_hours


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
def test_the_doctor_passes_a_node_that_sees_no_file_and_no_model(rig):
    with open_lab(ssh=True, slurm=True) as lab, apart(rig, lab) as workdir:
        work_from_laptop(rig, lab, [slurm_node(workdir)])
        assert lab.run("ls", str(rig.root), host="a") == ""
        assert (workdir / "home").is_dir()
