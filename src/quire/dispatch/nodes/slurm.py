"""A worker as a Slurm job or step: what `srun` is asked, and what its messages mean."""

import os
import re
from pathlib import Path
from shlex import join, quote

from quire.core.process import Launch
from quire.core.work import WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.nodes.reaching import launch_for
from quire.settings.schema import Node, Slurm
from quire.workspace.environment import user_environment

_EXPORTED = "HOME,USER,LOGNAME,LANG,PATH,QUIRE_PATH,SLURM_CONF"
_ENDINGS: list[tuple[str, WorkerOutcome, str]] = [
    (r"DUE TO TIME LIMIT", "time_limit", "reached its time limit. Raise slurm.time"),
    (r"DUE TO PREEMPTION", "preempted", "was preempted"),
    (
        r"(?i)oom[-_]kill|out of memory|exceeded (job |step |virtual )*memory limit",
        "out_of_memory",
        "ran out of memory. Raise slurm.memory",
    ),
    (r"(?i)node failure", "stalled", "lost its node"),
    (r"CANCELLED AT|has been (cancelled|revoked)", "canceled", "was cancelled in Slurm"),
]


class SlurmJob:
    """Its name is its own, so that it can be cancelled before its number is known."""

    def __init__(self, node: Node, asked: Slurm, name: str, root: Path) -> None:
        self._node, self._asked, self._name, self._root = node, asked, name, root
        self._allocation = asked.job_id or (None if node.host else _allocation_around(asked))

    def launch(self, worker: str) -> Launch:
        srun = ["srun", *self._options, *self._asked.args, "bash", "-lc", self._script(worker)]
        if self._node.host:
            # A job that still waits would not notice that the connection has closed.
            watched = f"< <(exec 2>/dev/null; cat; {self._scancel} >&2; kill $$)"
            srun = ["bash", "-c", f"exec {join(srun)} {watched}"]
        own_job = (name for name in os.environ if re.match("SLURM_(?!CONF)", name))
        is_inside = "SLURM_JOB_ID" in os.environ
        dropped = dict.fromkeys(own_job) if is_inside and not self._allocation else {}
        path = {"QUIRE_PATH": user_environment(self._root).get("PATH")}
        return launch_for(self._node, srun, self._root, dropped | path)

    def number(self, placed: protocol.Placed) -> str:
        """In an allocation it is the step's, so that cancelling it leaves the rest alone."""
        return f"{placed.job}.{placed.step}" if self._allocation else placed.job

    def cancellation(self, number: str | None) -> Launch:
        command = join(["scancel", number]) if number else self._scancel
        return launch_for(self._node, ("sh", "-c", command), self._root)

    @property
    def _scancel(self) -> str:
        return f'scancel --name={quote(self._name)} --user="$(id -un)"'

    @property
    def _options(self) -> list[str]:
        asked = self._asked
        values = {
            "job-name": self._name,
            "nodes": 1,
            "ntasks": 1,
            "export": _EXPORTED,
            "partition": asked.partition,
            "account": asked.account,
            "time": asked.time,
            "cpus-per-task": asked.cpus,
            "mem": asked.memory,
            "gres": asked.gres,
            "jobid": self._allocation,
            "chdir": self._root,
        }
        options = [f"--{name}={value}" for name, value in values.items() if value]
        # If Quire is itself a step, that step may hold every CPU of the allocation.
        sharing = "--overlap" if "SLURM_STEP_ID" in os.environ else "--exact"
        return options + ([sharing] if self._allocation else [])

    def _script(self, worker: str) -> str:
        placed = _saying(protocol.Placed("$SLURM_JOB_ID", "$SLURM_STEP_ID"))
        placed = re.sub(r"\$\w+", r"'\g<0>'", placed)  # out of the quotes, to be expanded
        # A login shell's profile may have set the PATH anew.
        lines = [
            placed,
            "PATH=${QUIRE_PATH:+$QUIRE_PATH:}$PATH",
            "unset QUIRE_PATH SLURM_EXPORT_ENV",
        ]
        for line in (line for each in self._asked.setup for line in each.splitlines()):
            failed = _saying(protocol.CannotStart(f"the set-up line `{line}` failed:"))
            lines.append(f"eval {quote(line)} </dev/null >&2 || {{ {failed}; exit 2; }}")
        return "; ".join([*lines, worker])


def queued_number(errors: str) -> str | None:
    found = re.search(r"srun: job (\d+) queued", errors)
    return found[1] if found else None


def ending(errors: str) -> tuple[WorkerOutcome, str] | None:
    """Return how Slurm says that it ended the job, if it does."""
    said = "\n".join(re.findall(r"(?m)^.*(?:srun: |slurmstepd|\berror: ).*", errors))
    found = ((outcome, why) for sign, outcome, why in _ENDINGS if re.search(sign, said))
    return next(((outcome, f"its job {why}") for outcome, why in found), None)


def _allocation_around(asked: Slurm) -> str | None:
    """A node that names another partition wants a job of its own."""
    fits = asked.partition in (None, os.environ.get("SLURM_JOB_PARTITION"))
    return os.environ.get("SLURM_JOB_ID") if fits else None


def _saying(frame: protocol.Control) -> str:
    line = (protocol.CONTROL + protocol.line_of(frame)).decode().strip()
    return f"echo >&2; echo {quote(line)} >&2"
