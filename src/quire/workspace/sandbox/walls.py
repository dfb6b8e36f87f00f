"""What one command may reach, in terms that belong to no sandbox."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from quire.core.records import Record


class SandboxRules(Record, frozen=True):
    """Paths are real and exist. All else may be read but not written."""

    writable: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    hidden: Sequence[Path] = ()
    network: bool = False

    def is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.writable))


class SandboxBackend(Protocol):
    """One way to enforce walls."""

    name: str

    def prefix(self, walls: SandboxRules, cwd: Path) -> list[str]:
        """Return the words that go before a program's own."""

    def gaps(self, walls: SandboxRules) -> list[str]:
        """Say what of these walls is not enforced."""
