"""The transport that runs a worker as a Slurm job, or as a step of an allocation."""

import os
import re
from pathlib import Path
from shlex import join, quote
from typing import Literal

from quire.core.process import Launch, Runner
from quire.core.records import new_id
from quire.core.text import format_count
from quire.core.work import WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.transports import (
    JOB_PREFIX,
    JobRequest,
    JobState,
    NodeError,
    Transport,
    WorkerExit,
)
from quire.dispatch.transports.local import LocalTransport
from quire.dispatch.transports.ssh import SshTransport
from quire.settings.schema import Node, Slurm
from quire.workspace.environment import user_environment

_EXPORTED = "HOME,USER,LOGNAME,LANG,PATH,QUIRE_PATH,SLURM_CONF"
_EXIT_MESSAGES: list[tuple[str, WorkerOutcome, str]] = [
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
_PHASES: dict[str, Literal["queued", "ended"]] = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "SPECIAL_EXIT", "RESV_DEL_HOLD"), "queued"),
    **dict.fromkeys(("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), "queued"),
    **dict.fromkeys(("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE"), "ended"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED"), "ended"),
}
"""A job in any other state holds its nodes."""
_OWN = '--user="$(id -un)"'


class SlurmTransport(Transport):
    """Runs `srun` through another transport: SSH to the node's login `host`, or the local one.

    The job has a unique name, so that it can be cancelled before its number is known.
    """

    scheduler = "Slurm"

    def __init__(self, node: Node, root: Path, runner: Runner) -> None:
        super().__init__(node, root, runner)
        self._login = (SshTransport if node.host else LocalTransport)(node, root, runner)
        self._request = node.slurm or Slurm()
        self.job_name = self._name = JOB_PREFIX + new_id()
        self._cancel_by_name = _cancel_command(self._name)
        self._allocation = self._request.job_id or self._enclosing_allocation()

    def launch(self, script: str) -> Launch:
        srun = [
            "srun",
            *self._flags(),
            *self._request.args,
            "bash",
            "-lc",
            self._job_script(script),
        ]
        if not self._login.is_remote:
            return Launch(srun, self.root, env=self._environment())
        # A job that still waits would not notice that the connection has closed.
        watchdog = f"< <(exec 2>/dev/null; cat; {self._cancel_by_name} >&2; kill $$)"
        return self._login.launch(f"exec bash -c {quote(f'exec {join(srun)} {watchdog}')}")

    def find_job(self, placed: protocol.Placed | None, stderr: str) -> str | None:
        """Return the job's number or, in an allocation, the step's, which is cancelled alone."""
        if placed:
            return f"{placed.job}.{placed.step}" if self._allocation else placed.job
        queued = re.search(r"srun: job (\d+) queued", stderr)
        return queued[1] if queued else None

    def explain_exit(self, stderr: str) -> tuple[WorkerOutcome, str] | None:
        messages = "\n".join(re.findall(r"(?m)^.*(?:srun: |slurmstepd|\berror: ).*", stderr))
        for pattern, outcome, reason in _EXIT_MESSAGES:
            if re.search(pattern, messages):
                return outcome, f"its job {reason}"
        return None

    def is_disconnect(self, status: int) -> bool:
        return self._login.is_disconnect(status)

    async def cancel(self, end: WorkerExit) -> bool:
        """Cancel the job. It is known to be dead only if Slurm ended it on a node in reach."""
        command = join(["scancel", end.job]) if end.job else self._cancel_by_name
        await self._login.run_script(command)
        cause = self.explain_exit(end.stderr)
        return cause is not None and cause[0] != "stalled"

    @property
    def login(self) -> Transport:
        return self._login

    def job_request(self) -> JobRequest:
        request = self._request
        nodes = request.nodes or 1
        cores = (request.ntasks or nodes) * (request.cpus or 1)
        hours = _hours(request.time)
        parts = (
            format_count(nodes, "node"),
            format_count(cores, "core"),
            request.gres,
            f"memory {request.memory}" if request.memory else None,
            f"up to {hours:.3g} h" if hours else "the partition's time limit",
            request.partition and f"partition {request.partition}",
            " ".join(request.args),
        )
        return JobRequest(", ".join(filter(None, parts)), hours and cores * hours)

    async def submit(self, name: str, script: str, log: str) -> str:
        sizes = {"nodes": self._request.nodes, "ntasks": self._request.ntasks}
        flags = _options(self._resources() | sizes | {"job-name": name})
        sbatch = join(["sbatch", "--parsable", "--no-requeue", *flags, *self._request.args])
        text = f"#!/bin/bash -l\n{'; '.join(self._setup_lines())}\n{script}\n"
        answer = await self.output_of(f"{sbatch} --output={log}", text.encode())
        if not (found := re.search(rb"(?m)^(\d+)(;.*)?$", answer)):
            raise NodeError(f"sbatch on {self.node.id} gave no job number.")
        return found[1].decode()

    async def list_jobs(self) -> dict[str, JobState]:
        listing = await self.output_of(f"squeue {_OWN} -h --states=all -o '%i|%T|%r|%B|%j'")
        rows = (line.split("|", 4) for line in listing.decode(errors="replace").splitlines())
        return {
            name: JobState(
                number,
                _PHASES.get(state, "running"),
                state,
                "" if reason == "None" else reason,
                None if host == "n/a" else host,
            )
            for number, state, reason, host, name in (row for row in rows if len(row) == 5)
            if name.startswith(JOB_PREFIX)
        }

    async def cancel_job(self, name: str) -> None:
        await self.output_of(_cancel_command(name))

    def _enclosing_allocation(self) -> str | None:
        """Return the allocation that Quire runs in, unless the node is of another partition."""
        fits = self._request.partition in (None, os.environ.get("SLURM_JOB_PARTITION"))
        return os.environ.get("SLURM_JOB_ID") if fits and not self._login.is_remote else None

    def _environment(self) -> dict[str, str | None]:
        """Pass on the user's `PATH`, and hide Quire's own job from a job that is to be separate."""
        env = {"QUIRE_PATH": user_environment(self.root).get("PATH")}
        if "SLURM_JOB_ID" in os.environ and not self._allocation:
            env |= dict.fromkeys(name for name in os.environ if re.match("SLURM_(?!CONF)", name))
        return env

    def _resources(self) -> dict[str, object]:
        request = self._request
        return {
            "export": _EXPORTED,
            "partition": request.partition,
            "account": request.account,
            "time": request.time,
            "cpus-per-task": request.cpus,
            "mem": request.memory,
            "gres": request.gres,
            "chdir": None if self.node.workdir else self.root,
        }

    def _flags(self) -> list[str]:
        own = {"job-name": self._name, "nodes": 1, "ntasks": 1, "jobid": self._allocation}
        options = _options(own | self._resources())
        # If Quire is itself a step, that step may hold every CPU of the allocation.
        sharing = "--overlap" if "SLURM_STEP_ID" in os.environ else "--exact"
        return options + ([sharing] if self._allocation else [])

    def _job_script(self, worker: str) -> str:
        """Return the line that reports the job's start, runs the set-up and becomes the worker."""
        placed = protocol.echo_command(protocol.Placed("$SLURM_JOB_ID", "$SLURM_STEP_ID"))
        placed = re.sub(r"\$\w+", r"'\g<0>'", placed)  # out of the quotes, to be expanded
        return "; ".join([placed, *self._setup_lines(), worker])

    def _setup_lines(self) -> list[str]:
        # A login shell's profile may have set the PATH anew.
        lines = [
            "PATH=${QUIRE_PATH:+$QUIRE_PATH:}$PATH",
            "unset QUIRE_PATH SLURM_EXPORT_ENV",
        ]
        for line in (line for each in self._request.setup for line in each.splitlines()):
            failed = protocol.echo_command(
                protocol.CannotStart(f"the set-up line `{line}` failed:")
            )
            lines.append(f"eval {quote(line)} </dev/null >&2 || {{ {failed}; exit 2; }}")
        return lines


def _options(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]


def _cancel_command(name: str) -> str:
    return f"scancel --name={quote(name)} {_OWN}"


def _hours(time: str | int | None) -> float | None:
    """Read a time limit: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time).strip())):
        return None
    parts = list(map(int, found[2].split(":")))
    hours, minutes, seconds, *_ = (*([] if found[1] or len(parts) == 3 else [0]), *parts, 0, 0)
    return 24 * int(found[1] or 0) + hours + minutes / 60 + seconds / 3600 or None
