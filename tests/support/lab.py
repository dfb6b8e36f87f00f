"""A private network of four hosts: `login`, and `a`, `b` and `c`, each with sshd and slurmd.

Each host has its own network, name and home folder for root, and all share the files.
"""

import ctypes
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from support.programs import need_namespaces
from support.rig import need, wait_for
from support.workers import serve_dispatcher

ADDRESSES = {"login": "10.77.0.1", "a": "10.77.0.11", "b": "10.77.0.12", "c": "10.77.0.13"}
NODES = list(ADDRESSES)[1:]

_CLONE_NEWNET = 0x40000000
_BOOT = """set -e; hostname {host}; ip link set lo up; mkdir -p /run/sshd
mount --bind {folder}/passwd /etc/passwd; mount --bind {folder}/hosts /etc/hosts
echo up; exec cat"""
_SSHD = """\
HostKey {0}/host_key
AuthorizedKeysFile {0}/user_key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KexAlgorithms curve25519-sha256
Banner {0}/banner
SetEnv SLURM_CONF={0}/slurm.conf
"""
_SSH = """\
Host node-a
  HostName a
Host node-b
  HostName b
Host *
  IdentityFile {0}/user_key
  IdentityAgent none
  HostKeyAlias lab
  StrictHostKeyChecking yes
  ControlMaster auto
  ControlPath {0}/mux-%h
"""
_SLURM = """\
ClusterName=quire
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=sched_interval=1
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=2
ReturnToService=2
NodeName=a,b,c CPUs=2 RealMemory=4000
PartitionName=debug Nodes=a,b,c Default=YES
PartitionName=urgent Nodes=a,b,c PriorityTier=2
"""


class Lab:
    def __init__(self, stack):
        self._stack, self._pids = stack, {}
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (home := folder / "home").mkdir()
        (folder / "passwd").write_text(
            Path("/etc/passwd").read_text().replace(":/root:", f":{home}:", 1)
        )
        names = (f"{address} {host}\n" for host, address in ADDRESSES.items())
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        for host in ADDRESSES:
            boot = ["unshare", "-nmu", "sh", "-c", _BOOT.format(host=host, folder=folder)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(boot, **pipes))
            assert holder.stdout.readline() == b"up\n"
            self._pids[host] = holder.pid
        self._ip("login", "link add eth0 type bridge")
        for host, address in ADDRESSES.items():
            if host != "login":
                peer = f"peer name eth0 netns {self._pids[host]}"
                self._ip("login", f"link add to-{host} up master eth0 type veth {peer}")
            self._ip(host, f"addr add {address}/24 dev eth0", "link set eth0 up")

    def on(self, host="login", cwd="/"):
        """Return the words that start a program on a host."""
        entering = ["nsenter", "-n", "-m", "-u", "-t", str(self._pids[host])]
        return [*entering, "env", "-C", str(cwd), f"SLURM_CONF={self.folder}/slurm.conf"]

    def run(self, *command, host="login"):
        done = subprocess.run([*self.on(host), *command], capture_output=True, text=True)
        return done.stdout.strip()

    def within(self, make):
        """Call a function in the network of `login`, where any socket that it makes will stay."""

        def entered():
            with Path(f"/proc/{self._pids['login']}/ns/net").open() as network:
                assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
            return make()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(entered).result()

    def plug(self, host, *, up):
        self._ip("login", f"link set to-{host} {'up' if up else 'down'}")
        for each in ADDRESSES:
            self._ip(each, "neigh flush all")

    @property
    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i %T").splitlines()

    def start_sshd(self):
        folder = self.folder
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key])
        (folder / "banner").write_text("Authorised use only.\n")
        (folder / "sshd.conf").write_text(_SSHD.format(folder))
        (own := folder / "home/.ssh").mkdir()
        (own / "config").write_text(_SSH.format(folder))
        (own / "known_hosts").write_text(f"lab {(folder / 'host_key.pub').read_text()}")
        (folder / "home/.bashrc").write_text("printf 'Welcome {'; printf 'Quota: 3%%' >&2\n")
        for host in NODES:
            self._serve(host, "/usr/sbin/sshd", "-D", "-f", folder / "sshd.conf")
            wait_for(lambda host=host: "Welcome" in self.run("ssh", host, "true"))

    def start_slurm(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(_SLURM.format(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        subprocess.run(["mungekey", "--keyfile", folder / "munge.key"], check=True)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        self._serve("login", "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        self._serve("login", "slurmctld", "-D")
        for host in NODES:
            self._serve(host, "slurmd", "-D")
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle")

    def _serve(self, host, *command):
        daemon = subprocess.Popen(
            [*self.on(host), *command], stderr=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]}
        )
        self._stack.enter_context(daemon)
        self._stack.callback(daemon.kill)

    def _ip(self, host, *commands):
        batch = "\n".join(commands)
        subprocess.run([*self.on(host), "ip", "-batch", "-"], input=batch, text=True, check=True)

    def _kill_the_rest(self):
        networks = {Path(f"/proc/{pid}/ns/net").readlink() for pid in self._pids.values()}
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                if link.readlink() in networks:
                    os.kill(int(link.parts[2]), signal.SIGKILL)


@contextmanager
def open_lab(*, ssh=False, slurm=False):
    if os.geteuid():
        pytest.skip("private hosts need root")
    need("ip", "nsenter", "unshare", "mount", "hostname")
    if ssh:
        need("sshd", "ssh", "ssh-keygen")
    if slurm:
        need("slurmctld", "slurmd", "sinfo", "munged")
    need_namespaces("unshare", "-nmu", "ip", "link", "add", "type", "veth")
    with ExitStack() as stack:
        lab = Lab(stack)
        stack.callback(lab._kill_the_rest)
        if ssh:
            lab.start_sshd()
        if slurm:
            lab.start_slurm()
        yield lab


def join_lab(rig, lab, nodes, main=(), scripts=(), *, checked=True, fleet=(), **settings):
    """Have the rig's Quire and its model server run on `login`, with these nodes."""
    rig.address, rig.launcher = ADDRESSES["login"], lab.on(cwd=rig.project)
    settings["fleet"] = {"nodes": nodes, **dict(fleet)}
    server = lab.within(lambda: serve_dispatcher(rig, main, scripts, **settings))
    server.pages["/v1/models"] = {"data": [{"id": "m"}]}
    if checked:
        assert "gets no work" not in (said := rig.quire("doctor").stdout), said
    return server
