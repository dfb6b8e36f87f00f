"""Deciding when a command goes beyond the sandbox: to a folder or a host, or out of it altogether.

It must leave for a scheduler, for another user, and for git to sign with keys that are hidden.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from quire.core.effects import Grant, Runs
from quire.core.hosts import is_host_allowed
from quire.safety.concerns import Concern, SafetyPolicy, Verdict
from quire.safety.grants import SUBMITTERS
from quire.safety.hazards import with_subcommand
from quire.safety.invocations import CommandLine, Invocation

_COMMITTING = ("commit", "merge", "rebase", "cherry-pick", "revert", "am", "pull")
_SIGNED_OBJECTS = {"git:tag": "tag"} | {f"git:{name}": "commit" for name in _COMMITTING}
_SIGNING_SETTING = re.compile(r"(?i)(?:commit|tag)\.gpgsign(?:=(.*))?")
_FALSE = ("", "0", "false", "no", "off")

Signing = Literal["signs", "declines"]

_QUERY = re.compile(r"(squeue|sinfo|sacct|scontrol( -[-\w]+)* show)( |$)")
_OTHER_USER = frozenset({"sudo", "doas", "su"})


def is_scheduler_query(line: CommandLine, policy: SafetyPolicy) -> bool:
    """Tell whether a line is a lone Slurm query, which the sandbox would cut off."""
    if line.uncertainty or len(line.invocations) != 1 or not line.invocations[0].part.words:
        return False
    (query,) = line.invocations
    words = query.part.words
    plain = all(word.value is not None or word.text in ("$USER", "${USER}") for word in words)
    alone = line.is_linear and not (
        query.part.assigns or query.part.within or query.has_output_file
    )
    return plain and alone and bool(_QUERY.match(_command_text(query, policy)))


def escalation_concerns(
    run: Runs, line: CommandLine, policy: SafetyPolicy, *, declared: bool
) -> Iterator[Concern]:
    """Yield the concerns about a line that needs, or asks, to run outside the sandbox."""
    names = {each.name for each in line.invocations}
    verdict: Verdict = "ask"
    signing = _find_signing(line, policy.signed)
    if "declines" in signing:
        reason = "git is set to sign, and this turns that off"
        exact = (Grant("line", run.command),)
        yield Concern("confirm", "execute", "unsigned", reason, "ask", exact)
    # On a node, `srun` stays in the sandbox and in the allocation.
    if submitters := (names - {"srun"} if run.node or policy.is_in_job else names) & SUBMITTERS:
        rule = "scheduler"
        reason = f"`{min(submitters)}` acts on the cluster, outside the sandbox"
        has_project_program = any(_is_project_program(name, policy) for name in names)
        verdict = "allow" if declared and not has_project_program else "ask"
    elif names & _OTHER_USER:
        rule = "other-user"
        reason = "it acts as another user, outside the sandbox"
    elif "signs" in signing:
        rule = "signing"
        reason = "git signs with your keys, so it would run outside the sandbox"
    elif run.unsandboxed:
        rule = "unsandboxed"
        reason = "it would run outside the sandbox"
    else:
        return
    own = [each for each in line.invocations if SUBMITTERS.isdisjoint(each.wrappers)]
    needed = [e for e in own if e.part.words and e.part.words[0].text != "cd"]
    grants = [Grant("outside", _command_text(each, policy)) for each in needed]
    is_complex = any(each.part.assigns or each.part.within or each.has_output_file for each in own)
    if line.uncertainty or is_complex or not grants:
        grants.append(Grant("line", run.command))
    yield Concern("confirm", "system_modify", rule, reason, verdict, tuple(grants), outside=True)


def access_concerns(run: Runs, policy: SafetyPolicy) -> Iterator[Concern]:
    """Yield a question for each folder and host that a command asks for, and does not have."""
    for folder in map(Path, run.folders):
        if folder.is_relative_to(policy.root) or policy.is_scratch(folder):
            continue
        rule = policy.paths.refusal(folder, "write")
        if policy.write_roots is not None:
            reason = "this run may write only in its own part of the project"
            yield Concern("write-root", "system_modify", "write-root", reason, "deny")
        elif folder == folder.parent or (rule and rule.mask != "closed"):
            reason = f"{folder} cannot be opened to commands. Ask for a folder of data or builds"
            yield Concern("path", "system_modify", "folder", reason, "deny")
        grants = (Grant("folder", str(folder)),)
        yield Concern(
            "confirm", "system_modify", "folder", f"it would write in {folder}", "ask", grants
        )
    for host in (each for each in run.hosts if not is_host_allowed(each, policy.hosts)):
        grants = (Grant("host", host),)
        yield Concern(
            "confirm", "system_modify", "host", f"it would connect to {host}", "ask", grants
        )


def _command_text(invocation: Invocation, policy: SafetyPolicy) -> str:
    """Return the command, naming a project's own program by its path so no rule covers it."""
    program, *arguments = (word.text for word in invocation.part.words)
    if "/" not in program and _is_project_program(program, policy):
        program = str(policy.locate(program))
    return shlex.join([program, *arguments])


def _is_project_program(name: str, policy: SafetyPolicy) -> bool:
    """Tell whether a program's name resolves to a file in the project or a granted folder."""
    found = policy.locate(name)
    return found is not None and any(map(found.is_relative_to, (policy.root, *policy.folders)))


def _find_signing(line: CommandLine, signed: frozenset[str]) -> set[Signing]:
    """Return whether a line's git commands sign, or decline to for a kind that is `signed`."""
    return {found for each in line.invocations if (found := _classify_signing(each, signed))}


def _classify_signing(invocation: Invocation, signed: frozenset[str]) -> Signing | None:
    command = with_subcommand(invocation)
    kind = _SIGNED_OBJECTS.get(command.name)
    if kind is None or _is_without_object(command):
        return None
    asked = (
        command.has_option("su", "--sign")
        if kind == "tag"
        else command.has_option("S", "--gpg-sign")
    )
    given = [found[1] for found in map(_SIGNING_SETTING.fullmatch, invocation.texts) if found]
    is_off = [value is not None and value.lower() in _FALSE for value in given]
    if {"--no-gpg-sign", "--no-sign"}.intersection(command.texts) or (any(is_off) and not asked):
        return "declines" if kind in signed else None
    return "signs" if asked or given or kind in signed else None


def _is_without_object(command: Invocation) -> bool:
    if command.name == "git:tag":
        return not command.operands or command.has_option("dlv", "--delete", "--list", "--verify")
    options = {"--abort", "--quit", "--dry-run", "--ff-only", "--no-commit"}
    return not options.isdisjoint(command.texts)
