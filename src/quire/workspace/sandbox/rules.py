"""The rules for one confined command, and the protocol of the backends that enforce them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from quire.core.records import Record


class SandboxRules(Record, frozen=True):
    """What a command may reach. Paths are real and exist; all others are read-only."""

    writable: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    hidden: Sequence[Path] = ()
    network: bool = False

    def is_writable(self, path: Path) -> bool:
        return is_under(path, self.writable)


def is_under(path: Path, folders: Iterable[Path]) -> bool:
    """Tell whether a path is one of these folders or inside one. `Path` is slow to say."""
    inside = f"{path}/"
    return any(inside.startswith(f"{folder}/".replace("//", "/")) for folder in folders)


class SandboxBackend(Protocol):
    """A mechanism of the operating system that enforces `SandboxRules`."""

    name: str
    has_set_up: bool
    """Whether a process of its own builds the sandbox, and then starts the command."""

    def prefix(self, rules: SandboxRules, cwd: Path) -> list[str]:
        """Return the arguments that go before a program's own."""

    def gaps(self, rules: SandboxRules) -> list[str]:
        """Describe the parts of these rules that are not enforced."""
