"""Bubblewrap: the whole file system read-only, with holes and masks mounted over it."""

import os
from collections.abc import Iterator
from pathlib import Path

from quire.workspace.sandbox.host_resources import accelerators, host_sockets
from quire.workspace.sandbox.rules import SandboxRules, is_under


class Bubblewrap:
    """The preferred backend on Linux, which runs commands through `bwrap`."""

    name = "bubblewrap"
    has_set_up = True

    def __init__(self, program: str) -> None:
        self._program = program

    def prefix(self, rules: SandboxRules, cwd: Path) -> list[str]:
        argv = [self._program, "--unshare-all", "--cap-drop", "ALL"]
        if rules.network:
            argv.append("--share-net")
        argv += ["--ro-bind", "/", "/"]
        for path, option in sorted(_mounts(rules).items()):  # a folder before what is in it
            argv += [option, str(path), str(path)]
        argv += ["--dev", "/dev", "--proc", "/proc"]
        for device in accelerators():
            argv += ["--dev-bind-try", str(device), str(device)]
        for path in _outermost([*rules.hidden, *host_sockets()]):
            if path.is_dir():
                argv += ["--tmpfs", str(path), "--remount-ro", str(path)]
            else:  # where devices are not allowed, so that opening it fails
                argv += ["--ro-bind", os.devnull, str(path)]
        return [*argv, "--chdir", str(cwd), "--"]

    def gaps(self, rules: SandboxRules) -> list[str]:
        late = "a Unix socket made after a command starts, or by a relative name, can be reached"
        return [late, *(["so can abstract ones, as the network is on"] if rules.network else [])]


def _mounts(rules: SandboxRules) -> dict[Path, str]:
    """Return each path's bind option. A guarded path's parents are mounted, to stop renames."""
    guarded = [*rules.read_only, *filter(Path.is_dir, rules.hidden)]
    read_only = [path for path in rules.read_only if rules.is_writable(path)]
    parents = {
        parent
        for folder in {path.parent for path in guarded}
        for parent in (folder, *folder.parents)
    }
    pinned = list(filter(rules.is_writable, parents))
    # A writable folder within a read-only one is there on purpose. A pinned one is not.
    open_pins = [p for p in pinned if not is_under(p, read_only)]
    mounts = dict.fromkeys([*open_pins, *rules.writable], "--bind")
    mounts |= dict.fromkeys(read_only, "--ro-bind")
    return {path: option for path, option in mounts.items() if not _is_needless(path, mounts)}


def _is_needless(path: Path, mounts: dict[Path, str]) -> bool:
    """Tell whether a path is to be read-only, and is so already by the mount that it is in."""
    outer = (mounts[parent] for parent in path.parents if parent in mounts)
    return mounts[path] == "--ro-bind" == next(outer, "--ro-bind")


def _outermost(paths: list[Path]) -> Iterator[Path]:
    last = None
    for path in sorted(paths):
        if last is None or not path.is_relative_to(last):
            yield (last := path)
