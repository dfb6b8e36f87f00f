"""The transport that runs a worker as a Slurm job, or as a step of an allocation."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote
from typing import Literal

from quire.core.process import Launch, Runner
from quire.core.records import new_id
from quire.core.text import one_line
from quire.core.work import WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.allocation import JOB_NAME_VARIABLE, TRANSPORT_VARIABLE, Allocation
from quire.dispatch.transports import (
    JOB_PREFIX,
    JobRequest,
    JobState,
    NodeError,
    NodeUnreachableError,
    Transport,
    WorkerExit,
)
from quire.dispatch.transports._slurm_options import (
    describe_request,
    option_words,
    parse_options,
    requested,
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
    **dict.fromkeys(("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "EXPEDITING"), "queued"),
    **dict.fromkeys(("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE"), "ended"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED"), "ended"),
}
"""A job in any other state holds its nodes."""
_REFUSED = re.compile(
    r"(?:Unable to allocate resources|submission failed|Invalid .*specification).*"
)
_SETTINGS = {
    r"(?i)WallDuration|time limit\b|--time": "slurm.time",
    r"(?i)account/partition|invalid account": "slurm.account or slurm.partition",
    r"(?i)partition": "slurm.partition",
    r"(?i)generic resource|gres": "slurm.gres",
    r"(?i)memory|MaxMem|--mem": "slurm.memory",
    r"(?i)node count|processors|CPU count|MaxCpu|MaxNode|node configuration": (
        "slurm.nodes, slurm.ntasks, slurm.cpus or slurm.memory"
    ),
    r"(?i)MaxSubmit|MaxJobs": "maxWorkers, or wait for other jobs to end",
    r"": "slurm.args, or the node's other `slurm` settings",
}
"""What to change, by the first pattern that fits Slurm's reason for refusing a job."""
_OWN = '--user="$(id -un)"'
_STEERING = "(SLURM|SRUN|SBATCH|SQUEUE|SCANCEL)_[A-Z0-9_]*"
_KEPT = "SLURM_(CONF|CONF_SERVER|JWT|ACCOUNT)|SBATCH_ACCOUNT"
_KEPT_IN_JOB = "SLURM_(JOB_.*|STEPMGR|CPUS_PER_TASK|MEM_PER_.*)"
_CLEAR = f"unset QUIRE_NONE $(env | grep -oE '^{_STEERING}' | grep -vxE '{_KEPT}')"
"""Slurm's commands take options from variables, which could change what a call of Quire's means."""
_REFUSE_BACKSLASH = (
    r'case $log in *\\*) printf "Slurm cannot write to %s, since it drops each backslash from a '
    'path. Choose a QUIRE_HOME or a workdir that has none" "$log" >&2; exit 1;; esac'
)
_FIRST_TASK_ONLY = '[ "$SLURM_PROCID" = 0 ] || exit 0; exec bash -lc "$0"'
_AS_A_JOB = (
    "unset SLURM_OVERLAP SLURM_EXACT SLURM_EXCLUSIVE SLURM_MPI_TYPE SLURM_STDINMODE SLURM_WAIT "
    "SLURM_DISTRIBUTION SLURM_GPU_BIND SLURM_TRES_BIND ${!SLURM_CPU_BIND@}; "
    "export SLURM_NODELIST=$SLURM_STEP_NODELIST SLURM_JOB_NUM_NODES=$SLURM_STEP_NUM_NODES"
)
"""Forgets the options of the worker's own step, which later steps would inherit."""


class SlurmTransport(Transport):
    """Runs `srun` through another transport: SSH to the node's login `host`, or the local one.

    The job has a unique name, so that it can be cancelled before its number is known.
    """

    scheduler = "Slurm"

    def __init__(self, node: Node, root: Path, runner: Runner) -> None:
        super().__init__(node, root, runner)
        self._login = (SshTransport if node.host else LocalTransport)(node, root, runner)
        self._request = node.slurm or Slurm()
        self.job_name = JOB_PREFIX + new_id()
        self._options = requested(self._request)
        self._cancel_by_name = self._cancel_command(self.job_name)
        self._allocation = self._request.job_id or self._enclosing_allocation()

    def launch(self, script: str) -> Launch:
        srun = ["srun", *self._flags(), "bash", "-c", _FIRST_TASK_ONLY, self._job_script(script)]
        if not self._login.is_remote:
            return Launch(srun, self.root, env=self._environment())
        # A job that still waits would not notice that the connection has closed.
        watchdog = f"< <(exec 2>/dev/null; cat; {self._cancel_by_name} >&2; kill $$)"
        line = f"{_CLEAR}; exec {join(srun)} {watchdog}"
        return self._login.launch(f"exec bash -c {quote(line)}")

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
        if _REFUSED.search(messages) and protocol.CONTROL.decode() not in stderr:
            return "spawn_failed", _explain_refusal(messages)
        return None

    def script_errors(self, stderr: str) -> str:
        # It may come before or after the last lines of the task.
        return re.sub(r"srun: error: \S+: tasks? \S+: Exited with exit code \d+\n?", "", stderr)

    def is_disconnect(self, status: int) -> bool:
        return self._login.is_disconnect(status)

    async def cancel(self, end: WorkerExit) -> bool:
        """Cancel the job. It is known to be dead only if Slurm ended it on a node in reach."""
        command = f"{_CLEAR}; {self._call('scancel', end.job)}" if end.job else self._cancel_by_name
        await self._login.run_script(command)
        cause = self.explain_exit(end.stderr)
        return cause is not None and cause[0] != "stalled"

    @property
    def login(self) -> Transport:
        return self._login

    def job_request(self) -> JobRequest:
        return describe_request(self._request)

    async def submit(self, name: str, script: str, log: str) -> str:
        own = {"job-name": name, "parsable": None, "no-requeue": None}
        sbatch = join(["sbatch", *self._job_words(own)])
        text = f"#!/bin/bash -l\n{'; '.join(self._setup_lines())}\n{script}\n"
        # To Slurm, `%` starts a pattern.
        output = '"$(printf %s "$log" | sed s/%/%%/g)"'
        line = (
            f"{_CLEAR}; log={log}; {_REFUSE_BACKSLASH}; {sbatch} --output={output} --error={output}"
        )
        if not self._login.is_remote:
            line = f"export QUIRE_PATH={quote(self._environment()['QUIRE_PATH'] or '')}; {line}"
        try:
            answer = await self.output_of(line, text.encode())
        except NodeError as error:
            said = str(error)
            if re.search("Socket timed out|Zero Bytes", said):  # so the job may have been taken
                raise NodeUnreachableError(said) from None
            if "sbatch: " not in said or "Unable to contact" in said:
                raise
            raise NodeError(f"On {self.node.id}, {_explain_refusal(said)}.") from None
        if not (found := re.search(rb"(?m)^(\d+)(;.*)?$", answer)):
            raise NodeError(f"sbatch on {self.node.id} gave no job number.")
        return found[1].decode()

    async def list_jobs(self) -> dict[str, JobState]:
        # `--all` takes in hidden partitions, and also the copies that a federation has revoked.
        squeue = self._call("squeue", "--all", "-h", "--states=all", "-o", "%i|%T|%r|%B|%j")
        listing = (await self.output_of(f"{_CLEAR}; {squeue} {_OWN}")).decode(errors="replace")
        lines = sorted(listing.splitlines(), key=lambda line: "|REVOKED|" not in line)
        rows = (line.split("|", 4) for line in lines)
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
        await self.output_of(self._cancel_command(name))

    @classmethod
    async def open_allocation(cls, root: Path, runner: Runner) -> Allocation | None:
        from quire.dispatch.transports._slurm_allocation import SlurmAllocation

        return await SlurmAllocation.open(root, runner)

    def _call(self, *words: str) -> str:
        """Return a call of `squeue` or `scancel`, on the cluster to which jobs are sent."""
        clusters = self._options.get("clusters")
        return join([*words, *([f"--clusters={clusters}"] if clusters else [])])

    def _cancel_command(self, name: str) -> str:
        return f"{_CLEAR}; {self._call('scancel', f'--name={name}')} {_OWN}"

    def _enclosing_allocation(self) -> str | None:
        """Return the allocation that Quire runs in, unless the node is of another partition."""
        fits = self._request.partition in (None, os.environ.get("SLURM_JOB_PARTITION"))
        return os.environ.get("SLURM_JOB_ID") if fits and not self._login.is_remote else None

    def _environment(self) -> dict[str, str | None]:
        """Pass on the user's `PATH`, and hide Quire's own job from a job that is to be separate."""
        kept = f"{_KEPT}|{_KEPT_IN_JOB}" if self._allocation else _KEPT
        cleared = (n for n in os.environ if re.match(_STEERING, n) and not re.fullmatch(kept, n))
        return {**dict.fromkeys(cleared), "QUIRE_PATH": user_environment(self.root).get("PATH")}

    def _job_words(self, own: Mapping[str, object]) -> list[str]:
        """Return the options of a job. The node's `args` override all but Quire's `own`."""
        given = parse_options(self._request.args)[0]
        asked = {name: value for name, value in self._options.items() if name not in given}
        asked |= {"export": _EXPORTED} | ({} if self.node.workdir else {"chdir": str(self.root)})
        return [*option_words(asked.items()), *self._request.args, *option_words(own.items())]

    @property
    def _overlaps(self) -> bool:
        """Whether the worker's step leaves its CPUs free for the steps of its commands."""
        if "exclusive" in self._options:  # which `srun` does not take with `--overlap`
            return False
        # If Quire is itself a step, that step may hold every CPU of the allocation.
        return not self._allocation or "SLURM_STEP_ID" in os.environ

    def _flags(self) -> list[str]:
        """Return the options of a step with all the job's tasks, of which only the first stays."""
        own: dict[str, object] = {"job-name": self.job_name, "input": 0, "wait": 0, "mpi": "none"}
        if self._options.get("ntasks") != "1":
            own["cpu-bind"] = "none"
            own |= {"gpu-bind": "none"} if "gpus-per-task" in self._options else {}
        if self._allocation:
            own["jobid"] = self._allocation
        if self._overlaps or self._allocation:
            own["overlap" if self._overlaps else "exact"] = None
        return self._job_words(own)

    def _job_script(self, worker: str) -> str:
        """Return the line that reports the job's start, runs the set-up and becomes the worker."""
        placed = protocol.echo_command(protocol.Placed("$SLURM_JOB_ID", "$SLURM_STEP_ID"))
        placed = re.sub(r"\$\w+", r"'\g<0>'", placed)  # out of the quotes, to be expanded
        sharing = [] if self._overlaps else ["export SLURM_OVERLAP=1"]
        named = f"export {JOB_NAME_VARIABLE}={self.job_name}"
        return "; ".join([placed, _AS_A_JOB, named, *sharing, *self._setup_lines(), worker])

    def _setup_lines(self) -> list[str]:
        # A login shell's profile may have set the PATH anew.
        lines = [
            "PATH=${QUIRE_PATH:+$QUIRE_PATH:}$PATH",
            "unset QUIRE_PATH SLURM_EXPORT_ENV",
            f"export {TRANSPORT_VARIABLE}=slurm",
        ]
        for line in (line for each in self._request.setup for line in each.splitlines()):
            failed = protocol.echo_command(
                protocol.CannotStart(f"the set-up line `{line}` failed:")
            )
            lines.append(f"eval {quote(line)} </dev/null >&2 || {{ {failed}; exit 2; }}")
        return lines


def _explain_refusal(said: str) -> str:
    reason = one_line(re.sub(r"^On \S+: |\b(srun|sbatch): (error: )?", "", said), 400).rstrip(".")
    setting = next(name for pattern, name in _SETTINGS.items() if re.search(pattern, reason))
    return f"Slurm refused the job: {reason}. Change {setting}"
