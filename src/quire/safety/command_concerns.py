"""What policy has to say about a command line, part by part."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from quire.core.effects import Grant, Runs
from quire.core.text import one_line
from quire.safety.damage import broken_rules, with_subcommand
from quire.safety.file_concerns import file_concerns, invalid_policy
from quire.safety.grants import SUBMITTERS, starts_with, widened
from quire.safety.invocations import CommandLine, Invocation, located, read_line
from quire.safety.leaving import is_scheduler_query, leaving_concerns
from quire.safety.routine import builds_or_tests, only_looks, only_tunes
from quire.safety.terms import Action, Concern, SafetyPolicy
from quire.safety.touches import touches
from quire.safety.words import literal
from quire.settings.safety_file import DeclaredCommand

_ATTACHED = re.compile(r"(?:-[CSBf]|--(?:directory|file|test-dir|manifest-path)=)(.+)")


def command_concerns(run: Runs, policy: SafetyPolicy) -> Iterator[Concern]:
    line, folder = read_line(run.command), Path(run.path)
    exact = (Grant("line", run.command),)
    for rule in broken_rules(line):
        blocked_git = rule.verdict == "deny" and rule.id.startswith("git-")
        action: Action = "git_destructive" if blocked_git else "execute"
        code = f"damage-control:{rule.id}"
        yield Concern("damage", action, code, rule.reason, rule.verdict, exact)
    yield from _by_safety_files(run, line, policy)
    for invocation in line.invocations:
        # Leave to write one file must not take any other line out of the sandbox.
        found = _on_files(invocation, folder, policy)
        yield from (
            replace(each, grants=exact) if each.verdict != "deny" else each for each in found
        )
    if _strays(run, line, policy):
        what = "running a command outside the project"
        yield Concern("confirm", "system_modify", subject=what, grants=exact)
    declared = _declared(run, policy)
    is_query = is_scheduler_query(line, policy)
    if not (declared or is_query):
        yield from _not_understood(line, exact)
        yield from _by_parts(run, line, policy)
    elif declared and (declared.require_confirmation or declared.action_class == "system_modify"):
        code = f"project-policy:{declared.id}"
        yield Concern("confirm", "execute", code, "safety.yaml asks for it", "ask", exact)
    if not is_query:
        yield from leaving_concerns(run, line, policy, declared=declared is not None)
    grants = tuple(_grant(each) for each in line.invocations if _acts(each))
    yield Concern(
        "matrix",
        "recognised",
        subject="running a command",
        grants=grants or exact,
        outside=is_query,
    )


def _on_files(invocation: Invocation, folder: Path, policy: SafetyPolicy) -> Iterator[Concern]:
    for operation, pattern in touches(invocation):
        if pattern is None and operation == "delete":
            reason = (
                f"only the shell can tell what `{invocation.name}` would delete. Name the files"
            )
            yield Concern("confirm", "unknown", "not-understood", reason, "ask")
        for entry, target in policy.expand(folder, pattern) if pattern else ():
            if operation != "read" or policy.exists(entry):  # else it is only a word
                yield from file_concerns(entry, "read", policy, by_command=True)
                path = entry if operation == "delete" else target
                yield from file_concerns(path, operation, policy, by_command=True)


def _by_safety_files(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    spellings = [each.texts for each in line.invocations]
    for each in line.invocations:  # so that `git -C x push` is `git push` too
        name, *rest = with_subcommand(each).texts
        spellings += [[*name.split(":"), *rest], [word.text for word in each.part.words]]
    for file in policy.files:
        if file.fault:
            yield invalid_policy(file, "execute", "no command runs")
        where = policy.named(file.path)
        for start in _starting(spellings, file.rules.deny):
            yield Concern("damage", "execute", f"deny:{start}", f"{where} forbids it", "deny")
        for start in _starting(spellings, file.rules.ask):
            exact = (Grant("line", run.command),)
            yield Concern(
                "confirm", "execute", f"ask:{start}", f"{where} asks for it", "ask", exact
            )


def _starting(spellings: list[list[str]], starts: Iterable[str]) -> Iterator[str]:
    return (start for start in starts if any(starts_with(words, start) for words in spellings))


def _declared(run: Runs, policy: SafetyPolicy) -> DeclaredCommand | None:
    same = [
        command
        for file in policy.files
        for command in file.rules.commands
        if command.command.split() == run.command.split()
        and (command.require_confirmation or file.base / command.cwd == Path(run.path))
        and command.command.strip().count("\n") == run.command.strip().count("\n")
    ]
    return max(same, key=lambda command: command.require_confirmation, default=None)


def _strays(run: Runs, line: CommandLine, policy: SafetyPolicy) -> bool:
    folder = Path(run.path)
    entered = {each.folder for each in line.invocations if each.folder}
    places = [path for pattern in entered for _, path in policy.expand(folder, pattern)]
    inside = (path.is_relative_to(policy.root) or policy.is_scratch(path) for path in places)
    return not (policy.is_project_file(folder) and all(inside))


def _not_understood(line: CommandLine, exact: tuple[Grant, ...]) -> Iterator[Concern]:
    if line.doubt:
        reason = f"the command is not understood: {line.doubt}. Write it more plainly"
        yield Concern("confirm", "unknown", "not-understood", reason, "ask", exact)
    for each in line.invocations:
        if each.part.within == "$" and _acts(each) and not only_looks(each):
            reason = f"`{each.name}` runs inside a substitution. Run it as a command of its own"
            yield Concern("confirm", "execute", "substitution", reason, "ask", exact)


def _by_parts(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    for each in line.invocations:
        if not (run.routine or only_tunes(each)):
            what = f"setting {', '.join(name for name, _ in each.part.assigns)}"
            yield Concern("matrix", "execute", subject=what, grants=(Grant("line", run.command),))
        builds = builds_or_tests(each) and _stays_inside(each, Path(run.path), policy)
        if not run.routine and (each.saves or (_acts(each) and not (builds or only_looks(each)))):
            grant = _grant(each) if each.part.words else Grant("line", run.command)
            yield Concern(
                "matrix",
                "execute",
                subject=f"running `{one_line(widened(grant).subject, 60)}`",
                grants=(grant,),
            )


def _stays_inside(invocation: Invocation, folder: Path, policy: SafetyPolicy) -> bool:
    """A build tool that is pointed at another folder is not doing this project's routine."""
    attached = (_ATTACHED.match(text) for text in invocation.texts)
    for word in (*invocation.operands, *(literal(found[1]) for found in attached if found)):
        pattern = located(invocation.folder, word.pattern)
        known = pattern is not None or word.text.startswith("$(")
        paths = policy.expand(folder, pattern) if pattern else ()
        if not (known and all(path.is_relative_to(policy.root) for _, path in paths)):
            return False
    return True


def _acts(invocation: Invocation) -> bool:
    """What a scheduler starts is its job, which the approval of the scheduler covers."""
    is_job = not SUBMITTERS.isdisjoint(invocation.under)
    return bool(invocation.part.words) and not (invocation.wraps or is_job)


def _grant(invocation: Invocation) -> Grant:
    return Grant("command", shlex.join(word.text for word in invocation.part.words))
