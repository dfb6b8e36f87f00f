"""What policy has to say about touching one file."""

from collections.abc import Iterator
from pathlib import Path

from quire.core.effects import Grant
from quire.safety.paths import PROTECTED, SECRET, Operation
from quire.safety.terms import Action, Concern, SafetyPolicy
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.safety_file import SafetyFile

_STATES = {
    SECRET: "may hold secrets",
    PROTECTED: "is a protected artifact",
    "readOnlyPaths": "is read-only",
    "noWritePaths": "must not be written",
    "noDeletePaths": "must not be deleted",
}


def invalid_policy(file: SafetyFile, action: Action, stopped: str) -> Concern:
    reason = f"{stopped} until this is mended: {str(file.fault).removesuffix('.')}"
    return Concern("invalid", action, "project-policy-invalid", reason, "deny")


def file_concerns(
    path: Path, operation: Operation, policy: SafetyPolicy, *, by_command: bool = False
) -> Iterator[Concern]:
    name = policy.named(path)
    action: Action = "read" if operation == "read" else "write"
    for file in policy.files:
        if file.unreadable and not by_command:
            yield invalid_policy(file, action, "no file is read or written")
    if rule := policy.paths.refusal(path, operation):
        source = f"{policy.named(rule.pattern).removeprefix('/**/')}, {policy.named(rule.origin)}"
        code = (
            "secret_path_bash" if by_command and rule.key == SECRET else f"path-policy:{rule.key}"
        )
        yield Concern("path", action, code, f"{name} {_STATES[rule.key]} ({source})", "deny")
    if operation == "read" or (by_command and policy.is_scratch(path)):
        return
    roots = policy.write_roots
    if roots is not None and not any(map(path.is_relative_to, roots)):
        reason = f"this run may write only in {', '.join(map(policy.named, roots)) or 'no folder'}"
        yield Concern("write-root", action, "write-root", reason, "deny")
    if path in policy.reference_files:
        what = f"changing {name}, by which the work is validated,"
        grants = (Grant("write", str(path)),)
        yield Concern("confirm", "system_modify", subject=what, grants=grants, outside=by_command)
    elif policy.is_project_file(path):
        grants = (Grant("write", str(policy.root)),)
        if not by_command:
            yield Concern("matrix", action, subject="changing a file", grants=grants)
    else:
        what = f"changing {name}, which is outside the project or in .git or {PROJECT_FOLDER},"
        grants = (Grant("write", str(path)),)
        yield Concern("confirm", "system_modify", subject=what, grants=grants, outside=by_command)
