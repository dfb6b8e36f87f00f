"""Landlock: a list of what may be read and written, which the kernel enforces without mounts."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from quire.core.process import Runner, WithPrefix
from quire.workspace.sandbox import landlock_exec
from quire.workspace.sandbox.host_resources import NEEDED_SOCKETS, accelerators
from quire.workspace.sandbox.rules import SandboxRules, is_under

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm")
_GAPS_BEFORE_ABI = {
    2: "files cannot be renamed between folders, which breaks some builds",
    3: "files outside the project can be truncated",
    6: "other processes can be signalled",
    9: "Unix sockets can be reached",
}


class Landlock:
    """The fallback backend on Linux. With `own_network`, commands get a network namespace too."""

    name = "landlock"
    has_set_up = False

    def __init__(self, abi: int, *, own_network: bool) -> None:
        self._abi = abi
        self._own_network = own_network

    def confine(self, runner: Runner, rules: SandboxRules) -> Runner:
        return WithPrefix(runner, partial(self.prefix, rules))

    def prefix(self, rules: SandboxRules, cwd: Path) -> list[str]:
        devices = [*(Path("/dev", name) for name in _DEVICES), *accelerators()]
        secrets = [path for path in rules.hidden if not rules.is_writable(path)]
        tops = [Path("/"), *(path for path in rules.shown if not path.is_symlink())]
        network = "on" if rules.network else "own" if self._own_network else "off"
        return [
            *(sys.executable, "-I", "-S", landlock_exec.__file__, network),
            *(f"read={path}" for top in tops for path in _paths_except(top, secrets)),
            *(f"write={path}" for path in (*rules.writable, *devices)),
            *(f"connect={path}" for path in (*NEEDED_SOCKETS, *rules.sockets)),
            "--",
        ]

    def gaps(self, rules: SandboxRules) -> list[str]:
        gaps = [
            "files in the project and in temporary and granted folders cannot be hidden or made "
            "read-only, so commands can read .env and change git's hooks and config, and .quire",
            "the names of hidden files can be listed",
            "a tool that ignores XDG_CACHE_HOME cannot keep a cache in ~/.cache",
            "modes and times of files outside the project can be changed",
        ]
        gaps += [gap for abi, gap in _GAPS_BEFORE_ABI.items() if self._abi < abi]
        if not (rules.network or self._own_network):
            blocked = "only TCP is blocked, on loopback too, where MPI may need it"
            gaps.append(blocked if self._abi >= 4 else "the network is not blocked")
        return gaps


def _paths_except(folder: Path, secrets: list[Path]) -> Iterator[Path]:
    """Yield paths that cover a folder except its secrets, since Landlock can only allow."""
    inside = [path for path in secrets if is_under(path, [folder])]
    if not inside:
        yield folder
    elif folder not in inside:
        # A folder that cannot be listed may still be passed through, as /home often is.
        names = {path.relative_to(folder).parts[0] for path in inside}
        with suppress(OSError):
            names.update(os.listdir(folder))  # noqa: PTH208
        for name in names:
            if not os.path.islink(folder / name):  # noqa: PTH114
                yield from _paths_except(folder / name, inside)
