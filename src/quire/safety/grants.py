"""Standing approvals: which cover a call, and which to offer for one."""

import shlex
from posixpath import basename

from quire.core.effects import Grant
from quire.core.patterns import lazy_pattern

SUBMITTERS = frozenset({"sbatch", "srun", "salloc", "scancel"})

# What these do depends on their first operand, so an approval names that too.
_DISPATCHERS = lazy_pattern(
    r"git|g?make|cmake|ninja|meson|fpm|cargo|go|npm|npx|pip[\d.]*|uv|conda|mamba|spack|docker|gh"
    r"|apptainer|singularity|scontrol|ssh|sudo|python[\d.]*|(ba|da|z|k)?sh|perl|julia|node|Rscript"
)


def starts_with(words: list[str], prefix: str) -> bool:
    wanted = shlex.split(prefix)
    return words[: len(wanted)] == wanted


def covers(held: Grant, needed: Grant) -> bool:
    """Tell whether a grant that is held includes one that is needed."""
    if not {held.kind, needed.kind} <= {"command", "outside"}:
        return held == needed
    words = shlex.split(needed.subject)
    # A scheduler's commands work only outside, so to allow one is to allow it there.
    may_run_outside = held.kind == "outside" or words[0] in SUBMITTERS
    return starts_with(words, held.subject) and (needed.kind == "command" or may_run_outside)


def widen_grant(needed: Grant) -> Grant:
    """Cut a command down to the shortest prefix that still says what it does."""
    if needed.kind not in ("command", "outside"):
        return needed
    words = shlex.split(needed.subject)
    if not _DISPATCHERS.fullmatch(basename(words[0])):
        words = words[:1]
    elif words[1:2] in (["-m"], ["run"]):
        words = words[:3]
    elif len(words) == 1 or not words[1].startswith("-"):
        words = words[:2]
    return Grant(needed.kind, shlex.join(words))
