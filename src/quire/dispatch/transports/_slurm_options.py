"""Reading the options of `srun` and `sbatch`, and what a job with them can cost."""

import math
import re
from collections.abc import Iterable, Sequence

from quire.core.text import format_count
from quire.dispatch.transports import JobRequest
from quire.settings.schema import Slurm

Options = dict[str, str | None]
"""The last value of each option, by its long name."""

_SHORT = dict(
    pair.split(":")
    for pair in """A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task
    D:chdir d:dependency E:preserve-env e:error F:nodefile G:gpus H:hold h:help I:immediate i:input
    J:job-name K:kill-on-bad-exit k:no-kill L:licenses l:label M:clusters m:distribution N:nodes
    n:ntasks O:overcommit o:output p:partition Q:quiet q:qos r:relative S:core-spec
    s:oversubscribe t:time u:unbuffered V:version v:verbose W:wait w:nodelist X:disable-status
    x:exclude Z:no-allocate""".split()  # noqa: SIM905
)
_BARE = """contiguous disable-status exact external-launcher help hold label multi-prog no-allocate
    no-requeue overcommit overlap oversubscribe preserve-env pty quiet quit-on-interrupt unbuffered
    usage verbose version"""
_VALUE_IS_OPTIONAL = "exclusive immediate kill-on-bad-exit nice no-kill resv-ports"
_COUNTED = "nodes ntasks ntasks-per-node cpus-per-task time"
_ADDS_NO_CORES = """account begin clusters comment constraint contiguous cpu-freq deadline
    dependency distribution exclude gpus-per-node gpus-per-task gres hold licenses mail-type
    mail-user mem nice no-requeue partition prefer qos reservation signal switches time-min tmp
    wckey"""


def parse_options(words: Sequence[str]) -> tuple[Options, list[str]]:
    """Return the options at the start of a command line, and the words after them."""
    options: Options = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            name = name.replace("_", "-")
            value = text if equals else None
        else:
            name = _SHORT.get(word[1], word[1])
            value = word[2:] or None
            if value and name in _BARE.split():
                rest.insert(0, f"-{value}")
                value = None
        takes_next = name not in f"{_BARE} {_VALUE_IS_OPTIONAL}".split()
        if value is None and takes_next and rest and not rest[0].startswith("-"):
            value = rest.pop(0)
        options.pop(name, None)
        options[name] = value
    return options, rest


def option_words(options: Iterable[tuple[str, object]]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]


def requested(request: Slurm) -> Options:
    """Return what a node's settings ask for. Its `args` override its other keys."""
    given = parse_options(request.args)[0]
    keys = {
        "partition": request.partition,
        "account": request.account,
        "time": request.time,
        "nodes": request.nodes,
        "ntasks": request.ntasks,
        "cpus-per-task": request.cpus,
        "mem": request.memory,
        "gres": request.gres,
    }
    options = {name: str(value) for name, value in keys.items() if value} | given
    if "ntasks" not in options:
        nodes = options.setdefault("nodes", "1") or ""
        # Left to itself, `srun` would fill the nodes with tasks, and `sbatch` would not.
        if nodes.isdigit() and not any(name.startswith("ntasks-per-") for name in options):
            options["ntasks"] = nodes
    return options


def describe_request(request: Slurm) -> JobRequest:
    """Describe a job. Its cost is unknown if any option may give it more cores than its tasks'."""
    options = requested(request)
    nodes, tasks, per_node, cpus = (_most(options.get(name)) for name in _COUNTED.split()[:4])
    # With both, `--ntasks-per-node` is a limit, and Slurm may raise `--ntasks` to the nodes.
    tasks = max(tasks, nodes) if tasks else nodes * (per_node or 1)
    others = options.keys() - {*_COUNTED.split(), *_ADDS_NO_CORES.split()}
    if re.fullmatch(r"[\w.-]+", options.get("nodelist") or ""):
        others.remove("nodelist")
    is_read = all(_most(options[name]) for name in _COUNTED.split()[:4] if name in options)
    cores = tasks * (cpus or 1) if is_read and not others else None
    hours = _hours(options.get("time") or "")
    parts = (
        nodes and format_count(nodes, "node"),
        cores and format_count(cores, "core"),
        options.get("gres"),
        options.get("mem") and f"memory {options['mem']}",
        f"up to {hours:.3g} h" if hours else "the partition's time limit",
        options.get("partition") and f"partition {options['partition']}",
        " ".join(request.args),
    )
    # Slurm takes any unambiguous start of an option's name.
    named = (value or "" for name, value in options.items() if "partition".startswith(name))
    partitions = tuple(each for value in named for each in value.split(","))
    return JobRequest(
        ", ".join(str(part) for part in parts if part),
        cores and hours and cores * hours,
        partitions,
    )


def _most(count: str | None) -> int:
    """Read a count or the top of a range. Anything else is 0."""
    found = re.fullmatch(r"(?:\d+-)?(\d+)", count or "")
    return int(found[1]) if found else 0


def _hours(time: str) -> float | None:
    """Read `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`, rounded up to minutes as by Slurm."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time.strip())):
        return None
    parts = list(map(int, found[2].split(":")))
    hours, minutes, seconds, *_ = (*([] if found[1] or len(parts) == 3 else [0]), *parts, 0, 0)
    return 24 * int(found[1] or 0) + hours + (minutes + math.ceil(seconds / 60)) / 60 or None
