"""The folder that a node with no shared files keeps for Quire, and the line that starts a worker.

| In it | Is |
|---|---|
| `home` | The node's `QUIRE_HOME` |
| `quire` | What `quire fleet install` put there |
| `projects` | The copies of projects |
| `jobs`, `servers` | The files of batch jobs and of served models |
"""

import re
import sys
from shlex import quote

from quire.dispatch.protocol import NODE_VARIABLE
from quire.settings.paths import Paths
from quire.settings.schema import Node

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


def in_workdir(node: Node, *parts: str) -> str:
    """Return a shell word for an absolute path in a node's `workdir`.

    The node expands `~` and variables in the setting, and its shell exits if one is not set. A
    relative folder is in the home folder.
    """
    assert node.workdir
    folder = re.sub(r"^~(?=/|$)", "$HOME", node.workdir.strip())
    folder = folder if folder.startswith(("/", "$")) else f"$HOME/{folder}"
    pieces = _VARIABLE.split(folder)
    words = [quote(pieces[0])]
    for plain, braced, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        words += f'"${{{plain or braced}:?is not set on the node}}"', quote(text)
    words += (quote(f"/{part}") for part in parts)
    return "".join(word for word in words if word != "''")


def worker_script(node: Node, paths: Paths) -> str:
    """Return one line of shell, which any login shell can quote, that becomes a worker.

    That is the one installed in the `workdir`, or this installation if the node can see it, or the
    node's own. The line holds no key and no task, since those are sent on standard input.
    """
    variables = {
        "AI_AGENT": "quire",
        "QUIRE_RESIDENCY": node.residency,
        "QUIRE_WORKER_LABELS": ",".join(node.labels),
        NODE_VARIABLE: node.id,
    }
    variables |= {} if node.workdir else paths.as_environment
    lines = ["export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items())]
    programs = [(quote(sys.executable), "-EPm quire worker")]
    if node.workdir:
        lines += (
            f"export QUIRE_HOME={in_workdir(node, 'home')}",
            f'mkdir -p -m 700 "$QUIRE_HOME" && cd {in_workdir(node)} || exit 2',
        )
        programs.insert(0, (in_workdir(node, "quire/bin/quire"), "worker"))
    found = [f"if [ -x {path} ]; then exec {path} {rest}; fi" for path, rest in programs]
    return "; ".join(
        [*lines, *([f"exec {node.entry}"] if node.entry else [*found, "exec quire worker"])]
    )
