"""The Slurm job that a worker runs in, and the calls of `srun` that stay inside it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from quire.core.errors import QuireError, UsageError
from quire.core.process import Launch, Runner
from quire.core.text import one_line
from quire.dispatch.allocation import Allocation, StepPlan
from quire.dispatch.transports._slurm_options import Options, option_words, parse_options
from quire.workspace.environment import trusted_search_path

_PASSED = """cpu-bind cpus-per-gpu cpus-per-task disable-status distribution exact exclude exclusive
    external-launcher gpu-bind gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags
    hint immediate input job-name kill-on-bad-exit label mem mem-per-cpu mem-per-gpu mpi no-kill
    nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket
    overcommit overlap oversubscribe preserve-env quiet quit-on-interrupt relative resv-ports
    threads-per-core time unbuffered verbose wait"""
_DROPPED = ("account", "partition", "qos", "reservation")  # a step has those of its job
_QUERIES = ("help", "usage", "version")
_HOSTS = r"[\w.,\[\]-]+"  # with a slash, it would name a file
_VALUES = {
    "nodelist": (_HOSTS, "List the nodes by name"),
    "exclude": (_HOSTS, "List the nodes by name"),
    "input": (r"(?i:all|none)|\d+", "Redirect the input in the shell"),
    "mpi": (r"list|none|pmi2|pmix(_v\d+)?|cray_shasta", "See --mpi=list"),
}
_REMEDIES = {
    "output error open-mode": "Redirect in the shell, as in: srun sh -c 'app > out.$SLURM_PROCID'",
    "prolog epilog task-prolog task-epilog": "Run that program in the command, or in each task",
    "multi-prog het-group": "Use a script that chooses a program by $SLURM_PROCID",
    "bcast send-libs": "The nodes share the project, so run the program from there",
    "container container-id": "Start the container in each task",
    "jobid clusters no-allocate": "Tasks run in this job only. The node's settings give its size",
    "pty x11": "Commands have no terminal or display",
}
_AS_OPTIONS = {
    "SLURM_NTASKS": "ntasks",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_CPU_BIND": "cpu-bind",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_HINT": "hint",
    "SLURM_MPI_TYPE": "mpi",
}
"""The variables that a command may set for `srun`. They are checked as those options."""
_FOR_SRUN = ("HOME", "USER", "LOGNAME", "LANG", "PATH", "TMPDIR", "LD_LIBRARY_PATH")
_OF_THE_JOB = re.compile(r"(SLURM|SRUN)_(?!JWT).*")
_OF_THE_WORKER = re.compile(r"SLURM_(STEP_.*|STEPID|SRUN_.*|PROCID|LOCALID|GTIDS|TASK_PID)")
_SOCKETS = ("/run/munge", "/run/slurm/sack.socket")
_FIRST_TASK_ONLY = '[ "$SLURM_LOCALID" = 0 ] || exit 0; exec "$@"'
_QUERY_SECONDS = 60


class SlurmAllocation(Allocation):
    """A job, or the part of one that the worker's step was given."""

    launcher = "srun"
    node_variable = "SLURMD_NODENAME"

    def __init__(
        self, program: Path, nodes: Sequence[str], others: Sequence[str], config: Mapping[str, str]
    ) -> None:
        """`others` are the job's nodes that are not this worker's to use."""
        self.program = program
        self.nodes = nodes
        self.withheld = list(filter(_OF_THE_WORKER.fullmatch, os.environ))
        self._others = others
        self._config = config

    @classmethod
    async def open(cls, root: Path, runner: Runner) -> Self | None:
        """Describe the job, unless its nodes lack Slurm's commands."""

        async def show(*what: str) -> str:
            out, err = bytearray(), bytearray()
            launch = Launch(["scontrol", "show", *what], root, _QUERY_SECONDS)
            if await runner.run(launch, out.extend, err.extend):
                raise QuireError(f"scontrol failed: {one_line(err.decode(errors='replace'), 300)}")
            return out.decode(errors="replace")

        async def names(hosts: str) -> list[str]:
            return (await show("hostnames", hosts)).split() if "[" in hosts else hosts.split(",")

        if not (program := shutil.which(cls.launcher, path=trusted_search_path(root))):
            return None
        nodes = await names(os.getenv("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"])
        config, others = {}, set()
        with suppress(QuireError, OSError):  # a busy controller must not cost a job its turn
            config = dict(re.findall(r"(?m)^(\w+) += (.*)$", await show("config")))
            if "SLURM_STEP_NODELIST" in os.environ:  # no variable need list all the job's nodes
                job = await show("job", os.environ["SLURM_JOB_ID"])
                for whole in re.findall(r"(?m)^ +NodeList=(\S+)$", job)[:1]:
                    others = {*await names(whole)} - {*nodes}
        return cls(Path(program), nodes, sorted(others), config)

    def hidden(self, node: str) -> list[Path]:
        sockets = re.findall(r"(?:^|,|socket=)(/[^,]+)", self._config.get("AuthInfo", ""))
        return [*map(Path, (*_SOCKETS, *sockets)), *self._spool(node)]

    def shown(self, node: str) -> list[Path]:
        return [folder / "conf-cache" for folder in self._spool(node)]

    def on_each_node(self, argv: Sequence[str]) -> Launch:
        # It has the job's tasks, since GPUs may be granted by the task, but only one stays.
        options = {"nodes": len(self.nodes), "job-name": "quire", "overlap": None, "wait": 0}
        options |= {"cpu-bind": "none", "mpi": "none", "input": "all", "kill-on-bad-exit": 1}
        options |= {"gpu-bind": "none"} if "SLURM_GPUS_PER_TASK" in os.environ else {}
        narrowing = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")
        words = [*self._srun(options), "sh", "-c", _FIRST_TASK_ONLY, "-", *argv]
        return Launch(words, Path("/"), env=dict.fromkeys((*self.withheld, *narrowing)))

    def plan_step(self, words: Sequence[str], cwd: str, env: Mapping[str, str]) -> StepPlan:
        given, argv = parse_options(words)
        changed = (name for name in _AS_OPTIONS if env.get(name) not in (None, os.getenv(name)))
        options: Options = {_AS_OPTIONS[name]: env[name] for name in changed} | given
        folder = options.pop("chdir", None) or ""
        exported = _exported(options.pop("export", None) or "ALL", env)
        options = {name: value for name, value in options.items() if name not in _DROPPED}
        for name, value in options.items():
            _check_option(name, value)
        kept = {*_FOR_SRUN, *filter(_OF_THE_JOB.fullmatch, os.environ)} - {*self.withheld}
        launch = partial(Launch, cwd=Path("/"), env=dict.fromkeys(os.environ.keys() - kept))
        if options.get("mpi") == "list" or options.keys() & _QUERIES:
            return StepPlan(launch([str(self.program), *option_words(options.items())]))
        if not argv:
            raise UsageError("No program was given to run.")
        if ":" in argv:
            raise UsageError(f"A step cannot have parts joined by `:`. {_remedy('het-group')}.")
        if "SLURM_OVERLAP" in os.environ and "exclusive" in options:  # which do not go together
            del options["exclusive"]
            options["exact"] = None
        options.setdefault("job-name", argv[0].rpartition("/")[2])
        mpi = options.get("mpi") or os.getenv("SLURM_MPI_TYPE") or self._config.get("MpiDefault")
        if "pmix" in (mpi or ""):  # its usual ways need munge, and files in the hidden spool
            exported |= {"PMIX_MCA_gds": "hash", "PMIX_MCA_psec": "native"}
            # Open MPI would make its folder in the site's TmpFS, which tasks may not write.
            session = f"/tmp/ompi.{os.getuid()}.{os.environ['SLURM_JOB_ID']}"
            exported.setdefault("OMPI_MCA_orte_top_session_dir", session)
        return StepPlan(
            launch(self._srun(options)), argv, str(Path(cwd, folder)), exported, _FOR_SRUN
        )

    def _srun(self, options: Mapping[str, object]) -> list[str]:
        own = {"jobid": os.environ["SLURM_JOB_ID"], "chdir": "/", "export": "ALL"}
        if self._others:
            own["exclude"] = ",".join(
                map(str, filter(None, (*self._others, options.get("exclude"))))
            )
        return [str(self.program), *option_words({**options, **own}.items()), "--"]

    def _spool(self, node: str) -> list[Path]:
        folder = self._config.get("SlurmdSpoolDir", "").replace("%n", node)
        return [Path(folder.replace("%h", os.uname().nodename.partition(".")[0]))] if folder else []


def _check_option(name: str, value: str | None) -> None:
    shown = "-" * min(len(name), 2) + one_line(name, 40)
    if name not in (*_PASSED.split(), *_QUERIES):
        raise UsageError(f"{shown} cannot be used in Quire's sandbox. {_remedy(name)}.")
    pattern, remedy = _VALUES.get(name, (".*", "Correct it"))
    if not re.fullmatch(pattern, value or ""):
        raise UsageError(f"{shown} cannot have that value in Quire's sandbox. {remedy}.")


def _remedy(name: str) -> str:
    found = (remedy for names, remedy in _REMEDIES.items() if name in names.split())
    return next(found, "Leave it out, or write its whole name. Options that place tasks do work")


def _exported(export: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a value of `--export` gives to tasks."""
    entries = [entry.partition("=") for entry in export.split(",")]
    is_all = any(name.upper() == "ALL" for name, _, _ in entries)
    named = {name for name, _, _ in entries}
    kept = {name: value for name, value in env.items() if is_all or name in named}
    return kept | {name: value for name, equals, value in entries if equals}
