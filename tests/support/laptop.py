"""The lab as seen from a laptop: a cluster with none of the rig's files and no route to its model.

Quire runs on `login`, which plays the laptop, and the model listens on its loopback. The host `b`
is the cluster's login node.
"""

from contextlib import contextmanager

from support.lab import NODES
from support.rig import wait_for
from support.workers import serve_dispatcher


@contextmanager
def apart(rig, lab):
    """Hide the rig's folders from the cluster, and yield a new `workdir` that its hosts share."""
    for host in NODES:
        lab.run("mount", "-t", "tmpfs", "none", str(rig.root), host=host)
    try:
        yield lab.folder / "work" / rig.root.name
    finally:
        if (lab.folder / "slurm.conf").exists():
            lab.run("scancel", "--user=root")
            wait_for(lambda: not lab.jobs)
        for host in NODES:
            lab.run("umount", "-l", str(rig.root), host=host)


def ssh_node(workdir, **more):
    return {"id": "far", "host": "node-b", "workdir": str(workdir), **more}


def slurm_node(workdir, **slurm):
    return ssh_node(workdir, id="hpc", slurm={"partition": "debug", "time": 10, **slurm})


def work_from_laptop(rig, lab, nodes, main=(), scripts=(), *, checked=True, fleet=(), **settings):
    """Have the rig's Quire use these nodes, and return its model server."""
    rig.launcher = lab.on(cwd=rig.project)
    settings["fleet"] = {"nodes": nodes, **dict(fleet)}
    server = lab.within(lambda: serve_dispatcher(rig, main, scripts, **settings))
    server.pages["/v1/models"] = {"data": [{"id": "m"}]}
    if checked:
        assert "gets no work" not in (said := rig.quire("doctor").stdout), said
    return server
