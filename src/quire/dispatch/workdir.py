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

from msgspec.structs import replace

from quire.dispatch import protocol
from quire.dispatch.build import BUILD_VARIABLE, PACKAGE, build_id
from quire.settings.paths import Paths
from quire.settings.schema import Node
from quire.workspace.undo.log import LINKS_VARIABLE

SHARE_WORKDIR = "Set `workdir` to a folder that the login host and the compute nodes all mount"

TURN_LINKS = "turns+"
"""The folder beside a copy that links to its jobs' undo logs. No copy has a plus in its name."""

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


def install_folder(node: Node, paths: Paths) -> str:
    """Return a shell word for the folder that `quire fleet install` fills."""
    return in_workdir(node, "quire") if node.workdir else quote(str(paths.node_install))


def install_advice(node_id: str) -> str:
    return f"Run `quire fleet install {node_id}`"


def stale_reason(node_id: str) -> str:
    return f"its Quire is stale, being another build than this one. {install_advice(node_id)}"


def refuse(reason: str) -> str:
    """Return a shell command that ends a worker's script, and tells the orchestrator why."""
    return f"{{ {protocol.echo_command(protocol.CannotStart(reason))}; exit 2; }}"


def with_script(node: Node, script: str) -> Node:
    """Return a node whose worker is started by one line of shell."""
    return replace(node, entry=f"sh -c {quote(script)}")


def worker_script(node: Node, paths: Paths) -> str:
    """Return one line of shell, which any login shell can quote, that becomes a worker.

    The line holds no key and no task, since those are sent on standard input.
    """
    variables = {
        "AI_AGENT": "quire",
        "QUIRE_RESIDENCY": node.residency,
        "QUIRE_WORKER_LABELS": ",".join(node.labels),
        protocol.NODE_VARIABLE: node.id,
    }
    variables |= {LINKS_VARIABLE: TURN_LINKS} if node.workdir else paths.as_environment
    lines = ["export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items())]
    if node.workdir:
        no_workdir = refuse(f"its workdir cannot be made where its work runs. {SHARE_WORKDIR}")
        lines += (
            f"export QUIRE_HOME={in_workdir(node, 'home')}",
            f'mkdir -p -m 700 "$QUIRE_HOME" && cd {in_workdir(node)} || {no_workdir}',
        )
    return "; ".join([*lines, start_script(node, paths)])


def start_script(node: Node, paths: Paths) -> str:
    """Return the end of `worker_script`, which finds a Quire and runs it.

    Without an `entry`, that is the install of this build, or this installation if the node can see
    it, or any other. One that may be of another build is told which is expected, and checks.
    """
    expect = f"export {BUILD_VARIABLE}={build_id()}"
    if node.entry:
        return f"{expect}; exec {node.entry}"
    latest = f"{install_folder(node, paths)}/bin/quire"
    exact = f'{latest}-{build_id()}-"$(uname -m)"'
    python = quote(sys.executable)
    is_visible = f"[ -x {python} ] && [ -f {quote(str(PACKAGE / '__main__.py'))} ]"
    own = f"if {is_visible}; then exec {python} -EPm quire worker; fi"
    return "; ".join(
        [
            f"if [ -x {exact} ]; then exec {exact} worker; fi",
            *((expect, own) if node.workdir else (own, expect)),
            f"if [ -x {latest} ]; then exec {latest} worker; fi",
            "if command -v quire >/dev/null; then exec quire worker; fi",
            refuse(f"Quire is not installed there. {install_advice(node.id)}"),
        ]
    )
