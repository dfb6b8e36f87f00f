"""The commands of each check that has a name: declared, in the contract, or discovered."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import did_you_mean
from quire.project.checks import discover_checks
from quire.project.evidence.suites import Declaration
from quire.project.validation.contract import VALIDATION_CHECK, PinnedContract
from quire.settings.safety_file import DeclaredCommand, SafetyFile
from quire.workspace.git import git_folder

_USUAL_VARIABLES = frozenset({"PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR"})


class CheckCommands(Record, frozen=True):
    """Shell commands to run in order until one fails. `source` says where they come from."""

    source: str
    commands: tuple[str, ...]
    folder: Path
    env: Mapping[str, None] = {}
    timeout_ms: int | None = None
    as_given: tuple[bool, ...] = ()
    """For each command, whether it is the project's own, with no arguments added."""


def commands_for_check(
    name: str,
    arguments: Sequence[str],
    folder: Path,
    files: Sequence[SafetyFile],
    contract: PinnedContract,
    *,
    in_copy: bool = False,
) -> CheckCommands:
    """Return the commands of the check `name`, or raise `ToolError` with the choices."""
    declared = _declared_commands(files)
    if name == VALIDATION_CHECK:
        commands = tuple(contract.get().commands)
        return CheckCommands(
            "validation.yaml", commands, contract.root, as_given=(True,) * len(commands)
        )
    if name in declared:
        command, base = declared[name]
        kept = _USUAL_VARIABLES.union(command.env.allow)
        withheld = os.environ.keys() - kept if command.env.mode == "allowlist" else ()
        text = f"{command.command.strip()} {shlex.join(arguments)}".strip()
        env = dict.fromkeys(withheld)
        return CheckCommands(
            "safety.yaml", (text,), base / command.cwd, env, command.timeout_ms, (False,)
        )
    found = discover_checks(folder, in_copy=in_copy)
    if not (checks := [check for check in found if check.name == name]):
        validation = [VALIDATION_CHECK] if contract.is_runnable else []
        choices = [*declared, *validation, *(check.name for check in found)]
        advice = did_you_mean(name, choices) if choices else "Run what checks the work with bash."
        raise ToolError(f"There is no check `{name}` in {folder}. {advice}")
    if any("=" not in word for word in arguments):  # which make would take for its own
        checks = [check for check in checks if check.system != "Make"] or checks
    own = {argv for check in checks for argv in check.commands}
    argvs = [argv for check in checks for argv in check.with_arguments(arguments).commands]
    source = " and ".join(check.system for check in checks)
    return CheckCommands(
        source, tuple(map(shlex.join, argvs)), folder, as_given=tuple(a in own for a in argvs)
    )


def describe_checks(
    folder: Path, files: Sequence[SafetyFile], contract: PinnedContract
) -> list[str]:
    """Describe each check in a line."""
    declared = _declared_commands(files)
    lines = [f"{name} (safety.yaml): {command.command}" for name, (command, _) in declared.items()]
    if contract.is_runnable:
        steps = list(contract.get().validators)
        if contract.get().artifacts:
            steps.append("compare outputs")
        lines.append(f"{VALIDATION_CHECK} (validation.yaml): {'; '.join(steps)}")
    return lines + [
        f"{check.name} ({check.system}): {' && '.join(map(shlex.join, check.commands))}"
        for check in discover_checks(folder)
        if check.name not in declared
    ]


def is_built_in_comparison(name: str, files: Sequence[SafetyFile]) -> bool:
    """Tell whether a check is `quire compare`. A declared command of that name comes first."""
    return name == "compare" and name not in _declared_commands(files)


def describe_comparison(root: Path) -> str:
    """Return the line on `compare` that ends the list of checks, if there is a repository."""
    line = (
        "\ncompare: the speed-up over HEAD, and whether the outputs match. "
        "args: [--base REF] [--build CMD] [--output GLOB]... -- CMD"
    )
    return line if git_folder(root) else ""


def declarations(files: Sequence[SafetyFile]) -> dict[str, Declaration]:
    """Return the commands that the trusted safety files declare, by their ids."""
    every = _declared_commands(files).items()
    return {name: Declaration(each.command, base / each.cwd) for name, (each, base) in every}


def _declared_commands(files: Sequence[SafetyFile]) -> dict[str, tuple[DeclaredCommand, Path]]:
    trusted = [file for file in reversed(files) if not file.untrusted]
    return {c.id: (c, file.base) for file in trusted for c in file.rules.commands}
