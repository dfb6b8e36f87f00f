"""Diagnosing, from a command's output, whether the sandbox stopped it."""

import re
from collections.abc import Iterable

from quire.core.text import one_line

_WRITE = re.compile(r"Read-only file system|Device or resource busy|Unable to \(re\)create")
_DENIED = re.compile(
    r"Permission denied|Operation not permitted|unsupported file type|only add regular"
)
_NETWORK = re.compile(
    r"Network is unreachable|[Ff]ailure in name resolution|Could(n't| not) (resolve|connect)"
    r"|Connection refused|EAI_AGAIN|ENETUNREACH|Name or service not known"
)
_SIGNING = re.compile(r"failed to sign the data|unable to sign the tag|Couldn't load public key")
_SCHEDULER = re.compile(
    r"slurm_load_\w+|Unable to contact slurm|\bs(info|queue|acct|control): error"
)
_RETRY_ADVICE = 'repeat the command with options={"unsandboxed":true}, which asks the user'


def diagnose(output: str, hidden: Iterable[str], backend: str, *, network: bool) -> str | None:
    """Return the cause and the remedy if the output shows one of the sandbox's refusals."""
    denied = [line for line in output.splitlines() if _DENIED.search(line)]
    if _SCHEDULER.search(output):
        return "Slurm cannot be reached from here. Run squeue, sinfo or sacct alone, with no pipe."
    if _SIGNING.search(output):
        return f"Signing keys are hidden. Do not turn signing off: {_RETRY_ADVICE}."
    missed = denied + [line for line in output.splitlines() if "No such file" in line]
    if secret := next((n for n in hidden if any(_has_name(n, line) for line in missed)), None):
        reason = f"{one_line(secret, 80)} is hidden, as it may hold secrets. Leave it out"
        return f"{reason}, or ask the user to add it to sandbox.readable."
    # Mounts refuse a write in words of their own. The others sound like any missing permission.
    if _WRITE.search(output) or (denied and backend != "bubblewrap"):
        reason = (
            "Commands may write only to the project and to temporary and cache folders, and not "
            "to git's hooks and config, .quire or protected files. "
            "The user can add folders to sandbox.writable."
        )
    elif _NETWORK.search(output) and not network:
        reason = "The network is off, and each command has a loopback of its own."
    else:
        return None
    return f"{reason} If that is the cause and the task needs it, {_RETRY_ADVICE}."


def _has_name(name: str, line: str) -> bool:
    return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", line) is not None
