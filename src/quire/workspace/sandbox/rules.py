"""The rules for one confined command, and the protocol of the backends that enforce them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from quire.core.process import Runner
from quire.core.records import Record


class SandboxRules(Record, frozen=True):
    """What a command may reach. Paths are real and exist; all others are read-only.

    Of the `hidden` and `shown` paths around a file, the innermost decides.
    """

    writable: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    hidden: Sequence[Path] = ()
    network: bool = False
    shown: Sequence[Path] = ()
    """What stays open inside a hidden folder, and the links there that lead to it."""
    stand_ins: Mapping[Path, Path] = {}
    """What a backend with mounts puts at each of these places."""
    private: Sequence[Path] = ()
    """Where such a backend gives each command an empty, writable folder, but for what is shown."""
    sockets: Sequence[Path] = ()
    """The folders of the Unix sockets on which Quire serves the command."""

    def is_writable(self, path: Path | str) -> bool:
        return is_under(path, self.writable)


def is_under(path: Path | str, folders: Iterable[Path | str]) -> bool:
    """Tell whether a path is one of these folders or inside one. `Path` is slow to say."""
    inside = f"{path}/"
    for folder in map(str, folders):
        if inside.startswith(folder) and (folder == "/" or inside[len(folder) :].startswith("/")):
            return True
    return False


class SandboxBackend(Protocol):
    """A mechanism of the operating system that enforces `SandboxRules`."""

    name: str
    has_set_up: bool
    """Whether a process of its own builds the sandbox, and then starts the command."""

    def confine(self, runner: Runner, rules: SandboxRules) -> Runner:
        """Return a runner whose programs are held to these rules."""

    def gaps(self, rules: SandboxRules) -> list[str]:
        """Describe the parts of these rules that are not enforced."""
