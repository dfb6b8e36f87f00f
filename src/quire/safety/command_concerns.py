"""The policy's concerns about a command line, part by part."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from quire.core.effects import Grant, Runs
from quire.core.text import one_line
from quire.safety.concerns import Action, Concern, SafetyPolicy, file_concerns, invalid_policy
from quire.safety.escalation import escalation_concerns, is_scheduler_query
from quire.safety.file_access import file_accesses
from quire.safety.grants import SUBMITTERS, starts_with, widen_grant
from quire.safety.hazards import find_hazards, with_subcommand
from quire.safety.invocations import CommandLine, Invocation, join_globs, parse_command_line
from quire.safety.routine import is_build_or_test, is_only_tuning, is_read_only
from quire.safety.shell import literal_word
from quire.settings.safety_file import DeclaredCommand

_ATTACHED = re.compile(r"(?:-[CSBf]|--(?:directory|file|test-dir|manifest-path)=)(.+)")


def command_concerns(run: Runs, policy: SafetyPolicy) -> Iterator[Concern]:
    line = parse_command_line(run.command)
    folder = Path(run.path)
    exact = (Grant("line", run.command),)
    for rule in find_hazards(line):
        blocked_git = rule.verdict == "deny" and rule.id.startswith("git-")
        action: Action = "git_destructive" if blocked_git else "execute"
        code = f"damage-control:{rule.id}"
        yield Concern("damage", action, code, rule.reason, rule.verdict, exact)
    yield from _safety_file_concerns(run, line, policy)
    for invocation in line.invocations:
        # Approval to write one file must not take any other line out of the sandbox.
        found = _file_access_concerns(invocation, folder, policy)
        for concern in found:
            yield concern if concern.verdict == "deny" else replace(concern, grants=exact)
    if _is_outside_project(run, line, policy):
        subject = "running a command outside the project"
        yield Concern("confirm", "system_modify", subject=subject, grants=exact)
    declared = _find_declared(run, policy)
    is_query = is_scheduler_query(line, policy)
    if not (declared or is_query):
        yield from _parse_concerns(line, exact)
        yield from _invocation_concerns(run, line, policy)
    elif declared and (declared.require_confirmation or declared.action_class == "system_modify"):
        code = f"project-policy:{declared.id}"
        yield Concern("confirm", "execute", code, "safety.yaml asks for it", "ask", exact)
    if not is_query:
        yield from escalation_concerns(run, line, policy, declared=declared is not None)
    grants = tuple(_grant_for(each) for each in line.invocations if _is_acting(each))
    subject = "running a command"
    yield Concern("matrix", "recognised", subject=subject, grants=grants or exact, outside=is_query)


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
    for file in policy.files:
        if file.fault:
            yield invalid_policy(file, "execute", "no command runs")
        where = policy.display_path(file.path)
        for prefix in _matching_prefixes(spellings, file.rules.deny):
            yield Concern("damage", "execute", f"deny:{prefix}", f"{where} forbids it", "deny")
        for prefix in _matching_prefixes(spellings, file.rules.ask):
            exact = (Grant("line", run.command),)
            reason = f"{where} asks for it"
            yield Concern("confirm", "execute", f"ask:{prefix}", reason, "ask", exact)


def _matching_prefixes(spellings: list[list[str]], prefixes: Iterable[str]) -> Iterator[str]:
    return (prefix for prefix in prefixes if any(starts_with(words, prefix) for words in spellings))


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


def _is_outside_project(run: Runs, line: CommandLine, policy: SafetyPolicy) -> bool:
    """Tell whether a line starts in, or enters, a folder outside the project."""
    folder = Path(run.path)
    entered = {each.folder for each in line.invocations if each.folder}
    places = [path for pattern in entered for _, path in policy.expand(folder, pattern)]
    inside = (path.is_relative_to(policy.root) or policy.is_scratch(path) for path in places)
    return not (policy.is_project_file(folder) and all(inside))


def _parse_concerns(line: CommandLine, exact: tuple[Grant, ...]) -> Iterator[Concern]:
    if line.uncertainty:
        reason = f"the command is not understood: {line.uncertainty}. Write it more plainly"
        yield Concern("confirm", "unknown", "not-understood", reason, "ask", exact)
    for each in line.invocations:
        if each.part.within == "$" and _is_acting(each) and not is_read_only(each):
            reason = f"`{each.name}` runs inside a substitution. Run it as a command of its own"
            yield Concern("confirm", "execute", "substitution", reason, "ask", exact)


def _invocation_concerns(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    for each in line.invocations:
        if not (run.routine or is_only_tuning(each)):
            subject = f"setting {', '.join(name for name, _ in each.part.assigns)}"
            exact = Grant("line", run.command)
            yield Concern("matrix", "execute", subject=subject, grants=(exact,))
        builds = is_build_or_test(each) and _is_inside_project(each, Path(run.path), policy)
        is_routine = builds or is_read_only(each) or not _is_acting(each)
        if not run.routine and (each.has_output_file or not is_routine):
            grant = _grant_for(each) if each.part.words else Grant("line", run.command)
            subject = f"running `{one_line(widen_grant(grant).subject, 60)}`"
            yield Concern("matrix", "execute", subject=subject, grants=(grant,))


def _is_inside_project(invocation: Invocation, folder: Path, policy: SafetyPolicy) -> bool:
    """Tell whether a build tool is pointed only at this project, as a routine build is."""
    attached = (_ATTACHED.match(text) for text in invocation.texts)
    for word in (*invocation.operands, *(literal_word(found[1]) for found in attached if found)):
        pattern = join_globs(invocation.folder, word.pattern)
        known = pattern is not None or word.text.startswith("$(")
        paths = policy.expand(folder, pattern) if pattern else ()
        if not (known and all(path.is_relative_to(policy.root) for _, path in paths)):
            return False
    return True


def _is_acting(invocation: Invocation) -> bool:
    """Tell whether an invocation needs judging itself. A scheduler's approval covers its job."""
    is_job = not SUBMITTERS.isdisjoint(invocation.wrappers)
    return bool(invocation.part.words) and not (invocation.wraps or is_job)


def _grant_for(invocation: Invocation) -> Grant:
    return Grant("command", shlex.join(word.text for word in invocation.part.words))
