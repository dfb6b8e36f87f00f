"""The policy's concerns about a command line.

One that stays in a whole sandbox is judged by the user's own rules, and by what it asks to reach.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from quire.core.effects import Grant, Runs
from quire.core.paths import as_path
from quire.safety.caution import cautious_concerns, grant_for, is_acting
from quire.safety.concerns import Action, Concern, SafetyPolicy, file_concerns, invalid_policy
from quire.safety.escalation import access_concerns, escalation_concerns, is_scheduler_query
from quire.safety.file_access import file_accesses
from quire.safety.grants import starts_with
from quire.safety.hazards import find_hazards, with_subcommand
from quire.safety.invocations import SHELLS, CommandLine, Invocation, parse_command_line
from quire.settings.safety_file import DeclaredCommand

_EXPANSION = re.compile(r"""["']?[$`]""")
_SHELL_ESCAPE = re.compile(r"(?m)^ *(?:shell |[!;])(.+)")  # of gdb, IPython and Julia


def command_concerns(run: Runs, policy: SafetyPolicy) -> Iterator[Concern]:
    """Yield the concerns about a command line."""
    line = parse_command_line(run.command)
    exact = (Grant("line", run.command),)
    declared = _find_declared(run, policy)
    is_query = is_scheduler_query(line, policy)
    escalation = (
        [] if is_query else [*escalation_concerns(run, line, policy, declared=bool(declared))]
    )
    is_leaving = is_query or any(concern.outside for concern in escalation)
    has_sandbox = run.needs_bubblewrap if run.node else policy.is_confined
    policy = replace(policy, is_confined=has_sandbox and not is_leaving)
    if run.request:
        on_node = (Grant("tool", f"the node {run.node}"),)
        yield Concern("confirm", "execute", subject=run.request, grants=on_node)
    yield from _line_concerns(run, line, policy, is_known=bool(declared or is_query))
    if declared and (declared.require_confirmation or declared.action_class == "system_modify"):
        code = f"project-policy:{declared.id}"
        yield Concern("confirm", "execute", code, "safety.yaml asks for it", "ask", exact)
    yield from escalation
    if not is_leaving:
        yield from access_concerns(run, policy)
    yield replace(_running_concern(run, line, policy), outside=is_query)
    if run.typed:
        yield from _typed_concerns(run, line, policy)


def _line_concerns(
    run: Runs, line: CommandLine, policy: SafetyPolicy, *, is_known: bool = False
) -> Iterator[Concern]:
    """Yield the concerns about what a line does, once it is settled where it runs."""
    exact = (Grant("line", run.command),)
    yield from _hazard_concerns(run, line, policy)
    yield from _safety_file_concerns(run, line, policy)
    for invocation in line.invocations:
        for concern in _file_access_concerns(invocation, as_path(str(run.path)), policy):
            if concern.verdict == "deny":
                yield concern
            elif concern.rule == "unsaved" or not policy.is_confined:
                # Approval to write one file must not take any other line out of the sandbox.
                yield replace(concern, grants=exact)
    if not policy.is_confined:
        yield from cautious_concerns(run, line, policy, is_known=is_known)


def _running_concern(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Concern:
    grants = tuple(grant_for(each) for each in line.invocations if is_acting(each))
    if not grants or (policy.is_confined and _hides_work(line)):
        grants = (Grant("line", run.command),)
    return Concern("matrix", "recognised", subject="running a command", grants=grants)


def _typed_concerns(run: Runs, program: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    """Yield the concerns about what is typed into a program, which stays where it runs.

    What is meant for a shell is judged as a command. The rest is code in some other language, but
    the rules against commands hold for it too, since the program may have started a shell.
    """
    if not policy.is_confined:  # a test runner, say, is routine only until its debugger is used
        typing = _running_concern(run, program, policy)
        yield replace(typing, action="execute", subject="typing into a program")
    whole = replace(run, command=run.typed, typed="")
    line = replace(parse_command_line(run.typed), uncertainty="it may be in any language")
    yield from _hazard_concerns(whole, line, policy)
    yield from _safety_file_concerns(whole, line, policy)
    is_shell = any(each.name in SHELLS and not each.wraps for each in program.invocations)
    if command := (run.typed if is_shell else "\n".join(_SHELL_ESCAPE.findall(run.typed))).strip():
        inner = replace(whole, command=command)
        line = parse_command_line(command)
        yield from (replace(each, outside=False) for each in _line_concerns(inner, line, policy))
        yield _running_concern(inner, line, policy)


def _hides_work(line: CommandLine) -> bool:
    """Tell whether an approval of a line's programs would not cover all that it does."""
    return bool(line.uncertainty) or any(not each.part.words for each in line.invocations)


def _hazard_concerns(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    """Yield damage control's concerns. In a whole sandbox, only what undo cannot mend is one."""
    exact = (Grant("line", run.command),)
    has_hosts = bool(policy.hosts or run.hosts)
    only_asks = any(file.rules.damage_control == "ask" for file in policy.files)
    for rule in find_hazards(line):
        if policy.is_confined and not (
            rule.harms == "machine" or (rule.harms == "hosts" and has_hosts)
        ):
            continue
        verdict = "ask" if only_asks and rule.harms != "machine" else rule.verdict
        blocked_git = verdict == "deny" and rule.id.startswith("git-")
        action: Action = "git_destructive" if blocked_git else "execute"
        code = f"damage-control:{rule.id}"
        yield Concern("damage", action, code, rule.reason, verdict, exact)
    for each in line.invocations if policy.is_confined and has_hosts else ():
        if with_subcommand(each).name == "git:push":
            yield Concern("matrix", "outward", subject="pushing", grants=(grant_for(each),))


def _file_access_concerns(
    invocation: Invocation, folder: Path, policy: SafetyPolicy
) -> Iterator[Concern]:
    for operation, pattern in file_accesses(invocation):
        if pattern is None and operation == "delete":
            name = invocation.name
            reason = f"only the shell can tell what `{name}` would delete. Name the files"
            yield Concern("confirm", "unknown", "not-understood", reason, "ask")
        for entry, target in policy.expand(folder, pattern) if pattern else ():
            if operation != "read" or policy.exists(entry):  # else it is only a word
                yield from file_concerns(entry, "read", policy, by_command=True)
                path = entry if operation == "delete" else target
                yield from file_concerns(path, operation, policy, by_command=True)


def _safety_file_concerns(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    spellings = [each.texts for each in line.invocations]
    for each in line.invocations:  # so that `git -C x push` is `git push` too
        name, *rest = with_subcommand(each).texts
        spellings += [[*name.split(":"), *rest], [word.text for word in each.part.words]]
    exact = (Grant("line", run.command),)
    unread = _unread_text(run.command, line, policy)
    for file in policy.files:
        if file.fault:
            yield invalid_policy(file, "execute", "no command runs")
        where = policy.display_path(file.path)
        for key, prefixes in (("deny", file.rules.deny), ("ask", file.rules.ask)):
            for prefix in prefixes:
                code = f"{key}:{prefix}"
                if not any(starts_with(words, prefix) for words in spellings):
                    if _may_run(unread, spellings, shlex.split(prefix)):
                        reason = f"it may run `{prefix}`, which {where} lists under `{key}`"
                        yield Concern("confirm", "execute", code, reason, "ask", exact)
                elif key == "deny":
                    yield Concern("damage", "execute", code, f"{where} forbids it", "deny")
                else:
                    yield Concern("confirm", "execute", code, f"{where} asks for it", "ask", exact)


def _unread_text(command: str, line: CommandLine, policy: SafetyPolicy) -> str:
    """Return the text that the shell may run though the parser has not taken it for commands."""
    names = set(re.findall(r"\w+", command))
    used = [text for name, text in policy.remembered.items() if name in names]
    is_open = used or line.uncertainty or any(each.name == "alias" for each in line.invocations)
    return "\n".join([command, *used]) if is_open else ""


def _may_run(unread: str, spellings: list[list[str]], wanted: list[str]) -> bool:
    """Tell whether a line could turn out to run a command, by way of what the shell fills in."""
    if unread and all(re.search(rf"(?<![\w.]){re.escape(w)}(?![\w./-])", unread) for w in wanted):
        return True
    for words in spellings:
        is_same = [word == each for word, each in zip(words, wanted, strict=False)]
        given = [word for word, same in zip(words, is_same, strict=False) if not same]
        if given and any(is_same) and all(map(_EXPANSION.match, given)):
            return True
    return False


def _find_declared(run: Runs, policy: SafetyPolicy) -> DeclaredCommand | None:
    """Return the command that a safety file declares for this line, if there is one."""
    same = [
        command
        for file in policy.files
        for command in file.rules.commands
        if command.command.split() == run.command.split()
        and (command.require_confirmation or file.base / command.cwd == Path(run.path))
        and command.command.strip().count("\n") == run.command.strip().count("\n")
    ]
    return max(same, key=lambda command: command.require_confirmation, default=None)
