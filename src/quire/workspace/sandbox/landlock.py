"""Landlock: a list of what may be read and written, which the kernel enforces without mounts."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quire.workspace.sandbox import landlock_exec
from quire.workspace.sandbox.sockets import NEEDED
from quire.workspace.sandbox.surroundings import accelerators
from quire.workspace.sandbox.walls import SandboxRules

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm")
_GAPS_BEFORE_ABI = {
    2: "files cannot be renamed between folders, which breaks some builds",
    3: "files outside the project can be truncated",
    6: "other processes can be signalled",
    9: "Unix sockets can be reached",
}


class Landlock:
    """`own_network` says that a command can be given a network namespace as well."""

    name = "landlock"

    def __init__(self, abi: int, *, own_network: bool) -> None:
        self._abi, self._own_network = abi, own_network

    def prefix(self, walls: SandboxRules, cwd: Path) -> list[str]:
        devices = [*(Path("/dev", name) for name in _DEVICES), *accelerators()]
        secrets = [path for path in walls.hidden if not walls.is_writable(path)]
        network = "on" if walls.network else "own" if self._own_network else "off"
        return [
            *(sys.executable, "-I", "-S", landlock_exec.__file__, network),
            *(f"read={path}" for path in _all_but(Path("/"), secrets)),
            *(f"write={path}" for path in (*walls.writable, *devices)),
            *(f"connect={path}" for path in NEEDED),
            "--",
        ]

    def gaps(self, walls: SandboxRules) -> list[str]:
        gaps = [
            "files in the project and in temporary folders cannot be hidden or made read-only, "
            "so commands can read .env and change git's hooks and config, and .quire",
            "modes and times of files outside the project can be changed",
        ]
        gaps += [gap for abi, gap in _GAPS_BEFORE_ABI.items() if self._abi < abi]
        if not (walls.network or self._own_network):
            blocked = "only TCP is blocked, on loopback too, where MPI may need it"
            gaps.append(blocked if self._abi >= 4 else "the network is not blocked")
        return gaps


def _all_but(folder: Path, secrets: list[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a secret is hidden by allowing all that is beside it."""
    inside = [path for path in secrets if path.is_relative_to(folder)]
    if not inside:
        yield folder
    elif folder not in inside:
        # A folder that cannot be listed may still be passed through, as /home often is.
        names = {path.relative_to(folder).parts[0] for path in inside}
        with suppress(OSError):
            names.update(os.listdir(folder))  # noqa: PTH208
        for name in names:
            if not os.path.islink(folder / name):  # noqa: PTH114
                yield from _all_but(folder / name, inside)
