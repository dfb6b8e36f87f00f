"""The terms in which policy is stated: action classes, concerns, and the rules in force."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Literal

from quire.core.effects import Autonomy, Grant
from quire.core.records import Record
from quire.safety.paths import PathPolicy
from quire.settings.paths import OUTPUT_FOLDERS, PROJECT_FOLDER
from quire.settings.safety_file import SafetyFile

Verdict = Literal["allow", "ask", "deny"]
Action = Literal[
    "read",
    "outward",
    "write",
    "recognised",
    "execute",
    "system_modify",
    "unknown",
    "git_destructive",
]
Stage = Literal["write-root", "damage", "invalid", "path", "confirm", "matrix"]
"""The order of evaluation."""


class Concern(Record, frozen=True):
    """One thing that policy has to say about a call. Without a `verdict`, the matrix gives it.

    Holding all of `grants` answers a question in advance. No grant lifts a denial.
    """

    stage: Stage
    action: Action
    rule: str = ""
    reason: str = ""
    verdict: Verdict | None = None
    grants: tuple[Grant, ...] = ()
    outside: bool = False
    """What it is about can only work outside the sandbox."""
    subject: str = ""
    """What the matrix judges, as in "changing a file". It stands in for a `reason`."""


class SafetyPolicy(Record, frozen=True):
    """All that a decision depends on."""

    root: Path
    autonomy: Autonomy
    paths: PathPolicy
    expand: Callable[[Path, str], Sequence[tuple[Path, Path]]]
    """Gives what a glob names from a folder: each entry itself, and where it leads."""
    locate: Callable[[str], Path | None]
    """Gives the file that a program's name stands for."""
    exists: Callable[[Path], bool]
    files: Sequence[SafetyFile] = ()
    grants: frozenset[Grant] = frozenset()
    scratch: Sequence[Path] = ()
    """Where commands may write besides the project."""
    write_roots: Sequence[Path] | None = None
    reference_files: frozenset[Path] = frozenset()
    """The validation contract and its references, by which the work is judged."""
    signed: frozenset[str] = frozenset()
    """Which of `commit` and `tag` git is set to sign."""

    def is_project_file(self, path: PurePath) -> bool:
        """Those in `.git` and `.quire` are not: they decide what later runs unasked."""
        if not path.is_relative_to(self.root):
            return False
        parts = [part.lower() for part in path.relative_to(self.root).parts]
        if parts[:1] == [PROJECT_FOLDER] and OUTPUT_FOLDERS.intersection(parts[1:2]):
            parts = parts[2:]
        return {".git", PROJECT_FOLDER}.isdisjoint(parts)

    def is_scratch(self, path: PurePath) -> bool:
        folders = (*self.scratch, Path("/dev/shm"))
        return not path.is_relative_to(self.root) and any(map(path.is_relative_to, folders))

    def named(self, path: PurePath | str) -> str:
        return str(path).removeprefix(f"{self.root}/")
