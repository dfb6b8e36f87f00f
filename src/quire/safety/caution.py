"""Judging a command by its look, where the sandbox or undo is not whole or is to be left."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from quire.core.effects import Grant, Runs
from quire.core.text import one_line
from quire.safety.concerns import Concern, SafetyPolicy
from quire.safety.grants import SUBMITTERS, widen_grant
from quire.safety.invocations import CommandLine, Invocation, join_globs
from quire.safety.routine import is_build_or_test, is_only_tuning, is_read_only
from quire.safety.shell import literal_word

_ATTACHED = re.compile(r"(?:-[CSBf]|--(?:directory|file|test-dir|manifest-path)=)(.+)")


def cautious_concerns(
    run: Runs, line: CommandLine, policy: SafetyPolicy, *, is_known: bool
) -> Iterator[Concern]:
    """Yield the concerns about where a line runs and, unless it `is_known`, about what it runs."""
    exact = (Grant("line", run.command),)
    if _is_outside_project(run, line, policy):
        subject = "running a command outside the project"
        yield Concern("confirm", "system_modify", subject=subject, grants=exact)
    if not is_known:
        yield from _parse_concerns(line, exact)
        yield from _invocation_concerns(run, line, policy)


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
        if each.part.within == "$" and is_acting(each) and not is_read_only(each):
            reason = f"`{each.name}` runs inside a substitution. Run it as a command of its own"
            yield Concern("confirm", "execute", "substitution", reason, "ask", exact)


def _invocation_concerns(run: Runs, line: CommandLine, policy: SafetyPolicy) -> Iterator[Concern]:
    for each in line.invocations:
        if not (run.routine or is_only_tuning(each)):
            subject = f"setting {', '.join(name for name, _ in each.part.assigns)}"
            exact = Grant("line", run.command)
            yield Concern("matrix", "execute", subject=subject, grants=(exact,))
        builds = is_build_or_test(each) and _is_inside_project(each, Path(run.path), policy)
        is_routine = builds or is_read_only(each) or not is_acting(each)
        if not run.routine and (each.has_output_file or not is_routine):
            grant = grant_for(each) if each.part.words else Grant("line", run.command)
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


def is_acting(invocation: Invocation) -> bool:
    """Tell whether an invocation needs judging itself. A scheduler's approval covers its job."""
    is_job = not SUBMITTERS.isdisjoint(invocation.wrappers)
    return bool(invocation.part.words) and not (invocation.wraps or is_job)


def grant_for(invocation: Invocation) -> Grant:
    """Return the standing approval that an invocation needs."""
    return Grant("command", shlex.join(word.text for word in invocation.part.words))
