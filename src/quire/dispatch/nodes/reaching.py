"""The command lines that reach a node. They hold no key and no task: those go in by stdin."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import join, quote

from quire.core.process import Launch
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.settings.schema import Node

SSH_FAILED = 255

# A master that the user has opened is shared. One of Quire's own would end with the first worker
# and take the others with it, so none is opened.
_SSH_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=10", "ControlMaster=no", "RemoteCommand=none"),
    *("ServerAliveInterval=15", "ServerAliveCountMax=8"),
)


def launch_for(
    node: Node, argv: Sequence[str], root: Path, env: Mapping[str, str | None] | None = None
) -> Launch:
    """Run a program on the node's host or, if it has none, on this machine."""
    if node.host is None:
        return Launch(argv, root, env=env or {})
    identity = node.identity_file and str(Path(node.identity_file).expanduser())
    given = {"-l": node.user, "-p": node.port, "-i": identity}
    options = [word for flag, value in given.items() if value for word in (flag, str(value))]
    options += (f"-o{option}" for option in _SSH_OPTIONS)
    line = join(argv).replace("!", r"'\!'")  # csh would expand it even within quotes
    return Launch(("ssh", "-T", *options, "--", node.host, f"exec {line}"), root)


def worker_script(node: Node, paths: Paths) -> str:
    """Return one line of shell, which any login shell can quote, that becomes the worker.

    It is this installation if the node can see it, and otherwise the node's own.
    """
    passed = paths.as_environment | {
        "AI_AGENT": "quire",
        "QUIRE_RESIDENCY": node.residency,
        "QUIRE_WORKER_LABELS": ",".join(node.labels),
        protocol.NODE_VARIABLE: node.id,
    }
    python = quote(sys.executable)
    usual = f"if [ -x {python} ]; then exec {python} -EPm quire worker; fi; exec quire worker"
    exports = " ".join(f"{name}={quote(value)}" for name, value in passed.items())
    return f"export {exports}; {f'exec {node.entry}' if node.entry else usual}"


def kill_script(group: int) -> str:
    """Return one line of shell that kills a worker's process group, or fails.

    In a container a worker's group may be 0 or 1. To `kill`, those mean its own group and every
    process of the user's.
    """
    return f"[ {group} -gt 1 ] && kill -s KILL -- -{group}"
