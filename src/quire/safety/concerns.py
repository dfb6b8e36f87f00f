"""The terms of policy (actions, concerns, the rules in force), and its concerns about files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Literal

from quire.core.effects import Autonomy, Grant
from quire.core.records import Record
from quire.safety.paths import BUILT_IN, PROTECTED, SECRET, Operation, PathPolicy, PathRule
from quire.settings.paths import OUTPUT_FOLDERS, PROJECT_FOLDER
from quire.settings.safety_file import SafetyFile

Verdict = Literal["allow", "ask", "deny"]
Action = Literal[
    "read", "outward", "write", "recognised", "execute",
    "system_modify", "unknown", "git_destructive",
]  # fmt: skip
Stage = Literal["write-root", "damage", "invalid", "path", "confirm", "matrix"]
"""The order of evaluation."""

_PATH_RULE_REASONS = {
    SECRET: "may hold secrets",
    PROTECTED: "is a protected artifact",
    "readOnlyPaths": "is read-only",
    "noWritePaths": "must not be written",
    "noDeletePaths": "must not be deleted",
}


class Concern(Record, frozen=True):
    """One finding of the policy about a call. Without a `verdict`, the matrix gives it.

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
    """The rules and facts that a decision depends on."""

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
    folders: Sequence[Path] = ()
    """The folders that the user has granted, where tools may write too."""
    hosts: Sequence[str] = ()
    """The hosts to which commands may connect."""
    is_confined: bool = False
    """Commands on this machine have the whole sandbox, and all that they change is saved."""
    is_unsaved: Callable[[Path], bool] = lambda _: False
    """Tells whether undo would have no copy of a path that a command may write."""
    remembered: Mapping[str, str] = {}
    """The text of each variable, function and alias that the shell remembers, by its name."""
    write_roots: Sequence[Path] | None = None
    reference_files: frozenset[Path] = frozenset()
    """The validation contract and its references, by which the work is judged."""
    signed: frozenset[str] = frozenset()
    """Which of `commit` and `tag` git is set to sign."""
    is_in_job: bool = False
    """Commands run in a scheduler's job, whose launcher works inside the sandbox."""

    def is_project_file(self, path: PurePath) -> bool:
        """Tell whether a path is in the project, but not `.git` or `.quire`, which run code."""
        if not path.is_relative_to(self.root):
            return False
        parts = [part.lower() for part in path.relative_to(self.root).parts]
        if parts[:1] == [PROJECT_FOLDER] and OUTPUT_FOLDERS.intersection(parts[1:2]):
            parts = parts[2:]
        return {".git", PROJECT_FOLDER}.isdisjoint(parts)

    def working_folder_of(self, path: PurePath) -> Path | None:
        """Return the project or the granted folder in which a path is an ordinary file."""
        if path.is_relative_to(self.root):
            return self.root if self.is_project_file(path) else None
        is_plain = {".git", PROJECT_FOLDER}.isdisjoint(part.lower() for part in path.parts)
        return next(filter(path.is_relative_to, self.folders), None) if is_plain else None

    def is_scratch(self, path: PurePath) -> bool:
        """Tell whether a path is outside the project, in a folder where commands may write."""
        folders = (*self.scratch, *self.folders, Path("/dev/shm"))
        return not path.is_relative_to(self.root) and any(map(path.is_relative_to, folders))

    def display_path(self, path: PurePath | str) -> str:
        """Return a path for a message: relative to the project if it is inside."""
        return str(path).removeprefix(f"{self.root}/")


def invalid_policy(file: SafetyFile, action: Action, stopped: str) -> Concern:
    """Return the denial that a faulty safety file causes."""
    reason = f"{stopped} until this is mended: {str(file.fault).removesuffix('.')}"
    return Concern("invalid", action, "project-policy-invalid", reason, "deny")


def file_concerns(
    path: Path, operation: Operation, policy: SafetyPolicy, *, by_command: bool = False
) -> Iterator[Concern]:
    """Yield the policy's concerns about reading, writing or deleting one file."""
    name = policy.display_path(path)
    action: Action = "read" if operation == "read" else "write"
    for file in policy.files:
        if file.unreadable and not by_command:
            yield invalid_policy(file, action, "no file is read or written")
    rule = policy.paths.refusal(path, operation)
    if rule and not (by_command and policy.is_confined and _is_left_to_sandbox(rule, path, policy)):
        source = (
            f"{policy.display_path(rule.pattern).removeprefix('/**/')}, "
            f"{policy.display_path(rule.origin)}"
        )
        is_secret = by_command and rule.key == SECRET
        code = "secret_path_bash" if is_secret else f"path-policy:{rule.key}"
        reason = f"{name} {_PATH_RULE_REASONS[rule.key]} ({source})"
        yield Concern("path", action, code, reason, "deny")
    if operation == "delete" and by_command and policy.is_unsaved(path):
        yield Concern("confirm", "execute", "unsaved", f"undo keeps no copy of {name}", "ask")
    if operation == "read" or (by_command and policy.is_scratch(path)):
        return
    roots = policy.write_roots
    if roots is not None and not any(map(path.is_relative_to, roots)):
        reason = (
            "this run may write only in "
            f"{', '.join(map(policy.display_path, roots)) or 'no folder'}"
        )
        yield Concern("write-root", action, "write-root", reason, "deny")
    if path in policy.reference_files:
        subject = f"changing {name}, by which the work is validated,"
    elif folder := policy.working_folder_of(path):
        grants = (Grant("write", str(folder)),)
        if not by_command:
            yield Concern("matrix", action, subject="changing a file", grants=grants)
        return
    else:
        subject = f"changing {name}, which is outside the project or in .git or {PROJECT_FOLDER},"
    grants = (Grant("write", str(path)),)
    yield Concern("confirm", "system_modify", subject=subject, grants=grants, outside=by_command)


def _is_left_to_sandbox(rule: PathRule, path: Path, policy: SafetyPolicy) -> bool:
    """Tell whether a rule is Quire's own caution, which the sandbox and undo make needless.

    The sandbox does not look everywhere for secret files, so one that it may miss is still refused.
    """
    is_masked = rule.mask != "never" and ("**" not in rule.pattern or policy.root in path.parents)
    is_exposed = rule.key == SECRET and not is_masked and policy.exists(path)
    return rule.origin == BUILT_IN and not is_exposed
