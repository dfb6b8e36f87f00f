"""When a command runs outside the sandbox: because it must, or because the model asks."""

import re
import shlex
from collections.abc import Iterator

from quire.core.effects import Grant, Runs
from quire.safety.grants import SUBMITTERS
from quire.safety.invocations import CommandLine, Invocation
from quire.safety.signing import signing_in
from quire.safety.terms import Concern, SafetyPolicy, Verdict

_QUERY = re.compile(r"(squeue|sinfo|sacct|scontrol( -[-\w]+)* show)( |$)")
_OTHER_USER = frozenset({"sudo", "doas", "su"})


def is_scheduler_query(line: CommandLine, policy: SafetyPolicy) -> bool:
    """Tell whether a line is a lone Slurm query, which the sandbox would cut off."""
    if line.doubt or len(line.invocations) != 1 or not line.invocations[0].part.words:
        return False
    (query,) = line.invocations
    words = query.part.words
    plain = all(word.value is not None or word.text in ("$USER", "${USER}") for word in words)
    alone = line.straight and not (query.part.assigns or query.part.within or query.saves)
    return plain and alone and bool(_QUERY.match(_spelled(query, policy)))


def leaving_concerns(
    run: Runs, line: CommandLine, policy: SafetyPolicy, *, declared: bool
) -> Iterator[Concern]:
    names = {each.name for each in line.invocations}
    verdict: Verdict = "ask"
    signing = signing_in(line, policy.signed)
    if "declines" in signing:
        reason = "git is set to sign, and this turns that off"
        yield Concern(
            "confirm", "execute", "unsigned", reason, "ask", (Grant("line", run.command),)
        )
    if submitters := names & SUBMITTERS:
        rule, reason = "scheduler", f"`{min(submitters)}` acts on the cluster, outside the sandbox"
        planted = any(_is_planted(name, policy) for name in names)
        verdict = "allow" if declared and not planted else "ask"
    elif names & _OTHER_USER:
        rule, reason = "other-user", "it acts as another user, outside the sandbox"
    elif "signs" in signing:
        rule, reason = "signing", "git signs with your keys, so it would run outside the sandbox"
    elif run.unsandboxed:
        rule, reason = "unsandboxed", "it would run outside the sandbox"
    else:
        return
    own = [each for each in line.invocations if SUBMITTERS.isdisjoint(each.under)]
    needed = [e for e in own if e.part.words and e.part.words[0].text != "cd"]
    grants = [Grant("outside", _spelled(each, policy)) for each in needed]
    if (
        line.doubt
        or not grants
        or any(each.part.assigns or each.part.within or each.saves for each in own)
    ):
        grants.append(Grant("line", run.command))
    yield Concern("confirm", "system_modify", rule, reason, verdict, tuple(grants), outside=True)


def _spelled(invocation: Invocation, policy: SafetyPolicy) -> str:
    """Give a program in the project by its path, so that no rule for the real one covers it."""
    program, *arguments = (word.text for word in invocation.part.words)
    if "/" not in program and _is_planted(program, policy):
        program = str(policy.locate(program))
    return shlex.join([program, *arguments])


def _is_planted(name: str, policy: SafetyPolicy) -> bool:
    found = policy.locate(name)
    return found is not None and found.is_relative_to(policy.root)
