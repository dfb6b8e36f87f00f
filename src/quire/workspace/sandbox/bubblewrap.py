"""Bubblewrap: the whole file system read-only, with holes and masks mounted over it."""

import os
from collections.abc import Iterator
from pathlib import Path

from quire.workspace.sandbox.sockets import host_sockets
from quire.workspace.sandbox.surroundings import accelerators
from quire.workspace.sandbox.walls import SandboxRules


class Bubblewrap:
    name = "bubblewrap"

    def __init__(self, program: str) -> None:
        self._program = program

    def prefix(self, walls: SandboxRules, cwd: Path) -> list[str]:
        words = [self._program, "--unshare-all", "--cap-drop", "ALL"]
        if walls.network:
            words.append("--share-net")
        words += ["--ro-bind", "/", "/"]
        for path, option in sorted(_mounts(walls).items()):  # a folder before what is in it
            words += [option, str(path), str(path)]
        words += ["--dev", "/dev", "--proc", "/proc"]
        for device in accelerators():
            words += ["--dev-bind-try", str(device), str(device)]
        for path in _outermost([*walls.hidden, *host_sockets()]):
            if path.is_dir():
                words += ["--tmpfs", str(path), "--remount-ro", str(path)]
            else:  # where devices are not allowed, so that opening it fails
                words += ["--ro-bind", os.devnull, str(path)]
        return [*words, "--chdir", str(cwd), "--"]

    def gaps(self, walls: SandboxRules) -> list[str]:
        late = "a Unix socket made after a command starts, or by a relative name, can be reached"
        return [late, *(["so can abstract ones, as the network is on"] if walls.network else [])]


def _mounts(walls: SandboxRules) -> dict[Path, str]:
    """A mount point cannot be renamed, so the folders above a guarded path are made into such."""
    guarded = [*walls.read_only, *filter(Path.is_dir, walls.hidden)]
    read_only = [path for path in walls.read_only if walls.is_writable(path)]
    pinned = {above for path in guarded for above in path.parents if walls.is_writable(above)}
    # A writable folder within a read-only one is there on purpose. A pinned one is not.
    open_pins = [p for p in pinned if not any(map(p.is_relative_to, read_only))]
    holes = dict.fromkeys([*open_pins, *walls.writable], "--bind")
    return holes | dict.fromkeys(read_only, "--ro-bind")


def _outermost(paths: list[Path]) -> Iterator[Path]:
    last = None
    for path in sorted(paths):
        if last is None or not path.is_relative_to(last):
            yield (last := path)
