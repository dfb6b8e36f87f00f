"""Which paths undo covers: those that a command may write, apart from caches."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from quire.settings.paths import PROJECT_FOLDER, WORKTREES
from quire.workspace.files import RealPaths
from quire.workspace.undo.build_files import is_in_cache
from quire.workspace.undo.store import UndoStore

EXCLUDED = "excluded"
"""The code for a file that has no copy because the user said so."""

_SYSTEM = ("/dev", "/proc", "/sys", "/run")


class Zone(NamedTuple):
    """What holds for the paths under one folder.

    In a `temporary` one, which may also be a store of downloads, only what was already there is
    covered. No command may change a `reserved` one. `beside` is where links go if the store is on
    another file system.
    """

    kind: Literal["covered", "temporary", "exempt", "reserved"]
    beside: str = ""


_EXEMPT = Zone("exempt")


class Coverage:
    """The zone of each path, by the innermost folder that names one."""

    def __init__(
        self,
        store: UndoStore,
        *,
        granted: Iterable[Path] = (),
        named: Iterable[Path] = (),
        temporary: Iterable[Path] = (),
        caches: Iterable[Path] = (),
        everywhere: bool = False,
        system: Iterable[str] = _SYSTEM,
    ) -> None:
        """With `everywhere`, which suits a command that no sandbox holds, all else is covered.

        No saves are kept in what is `named`, since that may itself be moved or deleted.
        """
        self._prefix = f"{store.root}/".replace("//", "/")
        own = f".quire-saved-{os.getuid()}"
        zones = dict.fromkeys(system, _EXEMPT) | {"": Zone("covered") if everywhere else _EXEMPT}
        zones |= {str(each): Zone("temporary", f"{each}/{own}") for each in temporary}
        zones |= {str(each): Zone("covered") for each in named}
        zones |= {str(each): Zone("covered", f"{each}/{own}") for each in granted}
        zones[str(store.root).rstrip("/")] = Zone("covered", store.folder_in_project)
        real = RealPaths()
        exempt = (*caches, *store.paths.roots, store.root / PROJECT_FOLDER / WORKTREES)
        zones |= {path: _EXEMPT for each in exempt if (path := real[str(each)]) not in zones}
        self.besides = {zone.beside for zone in zones.values() if zone.beside}
        zones |= {str(store.root / each): Zone("reserved") for each in self.besides}
        self._zones = zones

    def zone(self, path: str) -> Zone:
        top = path
        while top not in self._zones:
            top = top.rpartition("/")[0]
        zone = self._zones[top]
        is_cache = zone.kind != "reserved" and is_in_cache(self.name(path))
        return _EXEMPT if is_cache else zone

    def name(self, path: str) -> str:
        """Return a path as a log has it: relative if it is in the project."""
        return path.removeprefix(self._prefix)


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether the user has said that a path need not be saved."""
    if not patterns:
        return False
    from wcmatch import glob

    trees = [os.path.expandvars(each).rstrip("/") for each in patterns]
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.MATCHBASE | glob.GLOBTILDE
    return glob.globmatch(name, [*trees, *(f"{each}/**" for each in trees)], flags=flags)
