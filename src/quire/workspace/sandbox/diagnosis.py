"""Diagnosing, from a command's output, whether the sandbox stopped it."""

import os
import re
from pathlib import Path

from quire.core.records import to_json
from quire.core.text import one_line
from quire.workspace.files import real_path
from quire.workspace.sandbox.confinement import Masks

_SET_UP_ERRORS = re.compile(r"\A(bwrap: .*\n?)+")
_WRITE = re.compile(r"Read-only file system|Unable to \(re\)create")
_BUSY = "Device or resource busy"
_DENIED = re.compile(
    r"Permission denied|Operation not permitted|unsupported file type|only add regular"
)
_NETWORK = re.compile(
    r"Network is unreachable|[Ff]ailure in name resolution|Could(n't| not) (resolve|connect)"
    r"|Connection refused|EAI_AGAIN|ENETUNREACH|Name or service not known"
)
_OWN_SERVER = re.compile(r"(?i)connect.*(localhost|127\.0\.0\.1)|host='(localhost|127\.)")
_SIGNING = re.compile(r"failed to sign the data|unable to sign the tag|Couldn't load public key")
_SCHEDULER = re.compile(
    r"slurm_load_\w+|Unable to contact slurm|\bs(info|queue|acct|control): error"
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])/[^\s'\"`‘’:,()]+")
_MAX_LINES = 50
_RETRY_ADVICE = 'repeat the command with options={"unsandboxed":true}, which asks the user'


def diagnose(output: str, masks: Masks, backend: str, *, network: bool) -> str | None:
    """Return the cause and the remedy if the output shows one of the sandbox's refusals."""
    output = _SET_UP_ERRORS.sub("", output)  # they are not the command's
    denied = [line for line in output.splitlines() if _DENIED.search(line)]
    if _SCHEDULER.search(output):
        return "Slurm cannot be reached from here. Run squeue, sinfo or sacct alone, with no pipe."
    if _SIGNING.search(output):
        return f"Signing keys are hidden. Do not turn signing off: {_RETRY_ADVICE}."
    missed = denied + [line for line in output.splitlines() if "No such file" in line]
    if secret := _hidden_path_in("\n".join(missed[:_MAX_LINES]), masks):
        reason = f"{one_line(secret, 200)} is hidden, as it may hold secrets. Leave it out"
        return f"{reason}, or ask the user to add it to sandbox.readable."
    if busy := [line for line in output.splitlines() if _BUSY in line]:
        return _explain_busy(busy[0])
    # Mounts refuse a write in words of their own. The others sound like any missing permission.
    refused = [line for line in output.splitlines() if _WRITE.search(line)]
    if refused := refused or (denied if backend != "bubblewrap" else []):
        asked = to_json({"folders": [_folder_named(refused[0]) or "PATH"]}).decode()
        return (
            "Commands may write only to the project and to temporary folders. If the task "
            f"needs another folder, repeat the command with options={asked}, which asks the user. "
            'For git\'s hooks and config, .quire or protected files, ask with {"unsandboxed":true}.'
        )
    if network or not _NETWORK.search(output):
        return None
    if _OWN_SERVER.search(output):
        return (
            "`localhost` is this session's own. Start the server as a job, again if need be. For "
            'a server of the user\'s, repeat the command with options={"hosts":["127.0.0.1:PORT"]}.'
        )
    if backend != "bubblewrap":
        return f"The network is off. If that is the cause and the task needs it, {_RETRY_ADVICE}."
    return (
        "Commands reach only their own loopback, and approved hosts through an HTTP proxy. If the "
        'task needs a host, repeat the command with options={"hosts":["NAME"]}, which asks the '
        'user. A server on this machine is "127.0.0.1:PORT". For ssh, ask with '
        '{"unsandboxed":true}.'
    )


def _explain_busy(line: str) -> str:
    """Explain an error about a file that has a mount over it."""
    if "config file" in line:
        return (
            "Git's config is read-only. A branch command has still done its work, but settings "
            f"such as tracking were not saved. If the task needs them, {_RETRY_ADVICE}."
        )
    refresh = "Before `git reset --hard`, try `git update-index -q --refresh`. "
    return (
        "A hidden or protected file cannot be removed or replaced in the sandbox "
        f"({one_line(line, 200)}). {refresh if 'unlink old' in line else ''}"
        "The user may have changed that file, so ask them before you touch it from outside."
    )


def _folder_named(line: str) -> str | None:
    """Return the existing folder nearest to the last path in an error, unless that is too wide."""
    for name in _ABSOLUTE_PATH.findall(line)[-1:]:
        path = real_path(Path(name))
        folder = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112
        return None if real_path(Path.home()).is_relative_to(folder) else str(folder)
    return None


def _hidden_path_in(errors: str, masks: Masks) -> str | None:
    """Return a hidden file that some error lines name, by its whole path or its name."""
    paths = (each for each in _ABSOLUTE_PATH.findall(errors) if os.path.lexists(each))
    whole = next((each for each in paths if masks.hides(real_path(Path(each)))), None)
    names = (
        each.name for each in masks.hidden if errors and (each.name[:1] == "." or each.is_file())
    )
    return whole or next(
        (name for name in names if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", errors)),
        None,
    )
