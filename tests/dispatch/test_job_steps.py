"""`srun` and `mpirun` inside confined commands, on two nodes of a real Slurm."""

import socket
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import support.lab
from msgspec.structs import replace
from support.lab import ADDRESSES, NODES, join_lab, open_lab
from support.laptop import apart, slurm_node, work_from_laptop
from support.rig import need, wait_for
from support.server import calls
from support.workers import report

from quire.dispatch.transports import NodeError
from quire.dispatch.transports.slurm import SlurmTransport
from quire.settings.schema import Node, Slurm
from quire.workspace.processes import Processes

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm")]

RING = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size, local, count = 1 << 18, *mine = calloc(count, 4), *sum = calloc(count, 4);
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &local);
    mine[count - 1] = rank + 1;
    MPI_Allreduce(mine, sum, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) printf("%d ranks, %d here, sum %d\n", size, local, sum[count - 1]);
    return MPI_Finalize();
}
"""
REACH = """
import socket, sys
for place in sys.argv[1:]:
    host, port = place.split(":")
    try:
        socket.create_connection((host, int(port)), 5).close()
        print(place, "open")
    except OSError as error:
        print(place, error.strerror)
"""
PMI = r"""
import os, socket
server = socket.socket(fileno=int(os.environ["PMI_FD"]))
for request in ("cmd=init pmi_version=1 pmi_subversion=1", "cmd=barrier_in", "mcmd=spawn"):
    server.send(f"{request}\n".encode())
    print((server.recv(999).split() or [b"closed"])[0].decode())
"""
MPI = """export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_mpi_yield_when_idle=1"""


@pytest.fixture(scope="module")
def cluster():
    with (
        pytest.MonkeyPatch.context() as patch,
        TemporaryDirectory(dir=Path.home(), prefix="quire-test-") as local,
        open_lab(ssh=True) as lab,
    ):
        need("slurmctld", "slurmd", "sinfo", "munged")
        # PMIx takes it that each node has temporary files of its own. They need not be in /tmp.
        patch.setattr(support.lab, "_SLURM", support.lab._SLURM + f"TmpFS={local}/%n\n")
        for node in NODES:
            Path(local, node).mkdir()
        lab.start_slurm()
        yield lab


@pytest.fixture
def lab(cluster):
    yield cluster
    cluster.run("scancel", "--user=root")
    wait_for(lambda: not cluster.jobs)


def two_nodes(**more):
    return [{"id": "hpc", "slurm": {"nodes": 2, "ntasks": 4, "args": ["--exclude=c"], **more}}]


def check(rig, lab, script, nodes=None, *, launcher=(), timeout_ms=120_000, **settings):
    """Run a script as a check on the cluster, and return what it printed in each `section`."""
    head = 'exec > log 2>&1\nsection() { echo "== $1"; }\n'
    rig.commit({"Makefile": "test:\n\tbash job.sh\n", "job.sh": head + script, ".gitignore": "log"})
    main = [calls("verify", check="test", timeout_ms=timeout_ms)]
    server = join_lab(rig, lab, nodes or two_nodes(), main, fleet={"checksNode": "hpc"}, **settings)
    rig.quire("run", "Go.", launcher=launcher)
    assert (rig.project / "log").exists(), server.last.results
    parts = (part.partition("\n") for part in rig.text("log").split("== ")[1:])
    return {name: text.strip() for name, _, text in parts} | {"result": server.last.results[0]}


def test_srun_places_tasks_and_passes_on_all_that_a_shell_gives_it(rig, lab):
    script = r"""
section all; srun hostname | sort | xargs
section job; srun -N2 -n2 -l printenv SLURM_JOB_ID | sort | xargs; echo $SLURM_JOB_ID
section one; srun -N1 -n1 -w b --chdir=sub sh -c 'hostname; basename "$PWD"'
section variables; f() { echo "$A $B $(ulimit -n) $(umask)"; }; export -f f
(ulimit -Sn 321; umask 027; A='x  y' srun -N1 -n1 --export=ALL,B=z bash -c f)
section input; echo fed | srun -N2 -n2 cat | xargs
section status; srun -Q -N1 -n1 sh -c 'exit 7' 2> /dev/null; echo $?
section missing; srun -N1 -n1 no-such-program 2>&1 | grep -v ^srun:
section together; for n in 1 2; do
  srun -N1 -n1 --exact sh -c "touch up$n; until [ -e up1 -a -e up2 ]; do sleep .1; done" &
done; wait; echo met
section signal; srun -N1 -n1 -w b sh -c 'trap "echo got; exit 0" USR1; touch on; sleep 999 & wait' &
until [ -e on ]; do sleep .1; done; kill -USR1 $!; wait
section pmi; srun -N2 -n2 --mpi=pmi2 python3 pmi.py 2> /dev/null | sort | uniq -c | xargs
section large; srun -n 99 true 2>&1 | grep -c 'Unable to create step'
section refused; srun --output=x true; SLURM_TASK_PROLOG=$PWD/prolog srun -N1 -n1 true
srun -N2 -n2 sh -c 'touch left$SLURM_NODEID; exec sleep 999' > /dev/null 2>&1 &
until [ -e left0 -a -e left1 ]; do sleep .1; done
"""
    rig.commit(
        {"pmi.py": PMI, "sub/file": "", "prolog": f"#!/bin/sh\ntouch {rig.project}/prolog-ran\n"}
    )
    (rig.project / "prolog").chmod(0o755)
    steering = ["env", "SLURM_PARTITION=nope", "SLURM_LABELIO=1", "SLURM_NTASKS_PER_NODE=1"]
    said = check(rig, lab, script, launcher=steering)
    job = rig.entries("toolResult")[0]["details"]["slurmJob"]
    assert said.pop("result").startswith("test passed on hpc")
    assert said.pop("refused").startswith("srun: error: --output cannot be used")
    assert said == {
        "all": "a a b b",
        "job": f"0: {job} 1: {job}\n{job}",
        "one": "b\nsub",
        "variables": "x  y z 321 0027",
        "input": "fed fed",
        "status": "7",
        "missing": "quire: no-such-program: No such file or directory",
        "together": "met",
        "signal": "got",
        "pmi": "2 closed 2 cmd=barrier_out 2 cmd=response_to_init",
        "large": "1",
    }
    assert not rig.sleepers()
    assert not (rig.project / "prolog-ran").exists()


def test_a_task_is_confined_on_its_node_and_its_writes_are_undone(rig, lab):
    outside = lab.within(lambda: socket.create_server((ADDRESSES["login"], 7001)))
    listen = "import socket, sys; s = socket.create_server(('', 7002)); print(flush=True); input()"
    udp = 'import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("login", 7001))'
    fetch = 'import urllib.request as r; r.urlopen("http://login:7001")'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = f"""
on_b() {{ srun -N1 -n1 -w b "$@" 2>&1 | grep -v ^srun:; }}
section write; on_b sh -c 'echo new > data; echo made > made; touch .git/hooks/pre-commit'
section secret; on_b cat .env
section munge; on_b stat -c %F {lab.folder}/munge.socket
section command; python3 reach.py login:7001 b:7002
python3 -m http.server 7003 > /dev/null 2>&1 &
until python3 reach.py a:7003 | grep -q open; do sleep .1; done
section udp; on_b python3 -c '{udp}' | tail -1
section proxy; on_b python3 -c '{fetch}' | tail -1
section task; on_b python3 reach.py login:7001 b:7002 localhost:7002 a:7003
"""
    rig.commit({"data": "old\n", "reach.py": REACH})
    rig.put({".env": "TOKEN=not-for-any-task\n"})
    with outside, subprocess.Popen([*lab.on("b"), sys.executable, "-c", listen], **pipes) as other:
        other.stdout.readline()
        said = check(rig, lab, script)
        other.stdin.write(b"\n")
    assert "Read-only file system" in said["write"]
    assert "Permission denied" in said["secret"]
    assert said["munge"] == "character special file"
    assert said["udp"].startswith("BrokenPipeError")
    assert "HTTP Error 403" in said["proxy"]
    assert said["command"].splitlines() == [
        "login:7001 Network is unreachable",
        "b:7002 Connection refused",
    ]
    assert said["task"].splitlines() == [
        "login:7001 Network is unreachable",
        "b:7002 Connection refused",
        "localhost:7002 Connection refused",
        "a:7003 open",
    ]
    assert (rig.text("data"), rig.text("made")) == ("new\n", "made\n")
    rig.quire("undo")
    assert (rig.text("data"), (rig.project / "made").exists()) == ("old\n", False)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_an_mpi_program_spans_the_nodes(rig, lab, backend):
    need("mpicc", "mpiexec", "bwrap")
    rig.commit({"ring.c": RING})
    script = f"""{MPI}; mpicc ring.c -o ring
section mpirun; mpirun --bind-to none ./ring
section pmix; srun --mpi=pmix ./ring
"""
    said = check(rig, lab, script, sandbox={"backend": backend})
    assert said["mpirun"] == said["pmix"] == "4 ranks, 2 here, sum 10", said


def test_a_timeout_ends_the_tasks_of_a_job_that_has_whole_nodes(rig, lab):
    nodes = two_nodes(ntasks=2, args=["--exclusive"])
    script = "section began; srun --exclusive sh -c 'echo up; sleep 999'"
    said = check(rig, lab, script, nodes, timeout_ms=9_000)
    assert said["began"].startswith("up\nup")
    assert "stopped after 9 s" in said["result"]
    assert not rig.sleepers()


def test_a_worker_keeps_to_its_part_of_a_given_allocation(rig, lab):
    lab.run("salloc", "--no-shell", "-N3", "-n6")
    nodes = two_nodes(ntasks=2, jobId=int(lab.jobs[-1].split()[0]))
    line = "srun sh -c 'hostname > on-$SLURM_PROCID'; srun -N1 -n1 -w c true 2> refused"
    steps = [calls("bash", command=line), report("on-0", "on-1")]
    server = join_lab(rig, lab, nodes, (), {"X": steps})
    rig.quire("run", "--agent", "coder", "--node", "hpc", "X")
    assert "job with 2 nodes. In bash, srun and mpirun" in server.last.messages[0]["content"]
    assert (rig.text("on-0"), rig.text("on-1")) == ("a\n", "b\n")
    assert "exclude" in rig.text("refused")
    rig.quire("undo")
    assert not list(rig.project.glob("on-*"))


def test_the_tasks_of_a_worker_in_a_copy_keep_to_the_users_rules(rig, lab):
    rig.commit({"a.txt": "old\n"})
    (rig.settings_file.parent / "safety.yaml").write_text("readOnlyPaths: [a.txt]\n")
    rig.put({"task.sh": "hostname > on-$SLURM_PROCID; echo new > a.txt"})
    steps = [calls("bash", command="srun sh task.sh"), report("on-0", "on-1")]
    with apart(rig, lab) as workdir:
        work_from_laptop(rig, lab, [slurm_node(workdir, nodes=2)], (), {"X": steps})
        rig.quire("run", "--agent", "coder", "--node", "hpc", "X")
    assert rig.text("on-0") != rig.text("on-1")
    assert rig.text("a.txt") == "old\n"


async def test_the_users_variables_change_no_call_and_a_refusal_is_explained(
    tmp_path, lab, monkeypatch
):
    steering = {"SBATCH_PARTITION": "nope", "SBATCH_ARRAY_INX": "1-3", "SQUEUE_NAMES": "other"}
    for name, value in {**steering, "SCANCEL_STATE": "PENDING", "SLURM_CLUSTERS": "x"}.items():
        monkeypatch.setenv(name, value)
    log = tmp_path / "100%j"
    async with aclosing(Processes(tmp_path)) as processes:

        def on_login(launch, *sinks):
            return processes.run(replace(launch, argv=[*lab.on(), *launch.argv]), *sinks)

        def transport(**asked):
            node = Node("hpc", slurm=Slurm(**asked))
            return SlurmTransport(node, tmp_path, SimpleNamespace(run=on_login))

        slurm = transport(nodes=2, ntasks=4)
        number = await slurm.submit("quire-x", "echo $SLURM_NTASKS; sleep 999", str(log))
        assert wait_for(lambda: log.exists() and log.read_text()) == "4\n"
        (job,) = (each for name, each in (await slurm.list_jobs()).items() if name == "quire-x")
        assert (job.id, job.phase, job.host) == (number, "running", "a")
        await slurm.cancel_job("quire-x")
        with pytest.raises(NodeError, match=r"Invalid partition name.*Change slurm\.partition"):
            await transport(partition="nope").submit("quire-y", "true", str(log))
        with pytest.raises(NodeError, match=r"LAB\\me, since it drops each backslash"):
            await slurm.submit("quire-z", "true", f"'{tmp_path}/LAB\\me'")
    monkeypatch.undo()
    wait_for(lambda: not lab.jobs)
