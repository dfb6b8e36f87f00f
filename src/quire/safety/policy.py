"""Deciding on a call: its concerns in their order, then the autonomy matrix."""

from collections.abc import Iterator, Sequence
from typing import assert_never, get_args

from msgspec.structs import replace

from quire.core import effects as effect_types
from quire.core.effects import Autonomy, Effect, Grant
from quire.core.paths import as_path
from quire.core.records import Record
from quire.core.text import format_list
from quire.safety.concerns import Action, Concern, SafetyPolicy, Stage, Verdict, file_concerns
from quire.safety.grants import covers, widen_grant

# Columns: read-only, suggest, auto-edit, full-auto.
_MATRIX: dict[Action, tuple[Verdict, Verdict, Verdict, Verdict]] = {
    "read": ("allow", "allow", "allow", "allow"),
    "outward": ("allow", "ask", "ask", "allow"),
    "write": ("deny", "ask", "allow", "allow"),
    "recognised": ("deny", "ask", "allow", "allow"),
    "execute": ("deny", "ask", "ask", "allow"),
    "system_modify": ("deny", "ask", "ask", "ask"),
    "unknown": ("deny", "ask", "ask", "ask"),
    "git_destructive": ("deny", "deny", "deny", "deny"),
}


class PolicyDecision(Record, frozen=True):
    """The verdict on a call. `reasons` are for people and models, and `rule` is the first's.

    Holding all of `grants` would turn this question into an allowance.
    """

    verdict: Verdict
    action: Action
    rule: str = ""
    reasons: tuple[str, ...] = ()
    grants: tuple[Grant, ...] = ()
    unsandboxed: bool = False

    @property
    def reason(self) -> str:
        return f"{'; '.join(self.reasons)} [rule {self.rule}]"


def decide(tool: str, effects: Sequence[Effect], policy: SafetyPolicy) -> PolicyDecision:
    """Judge a call whose paths are resolved. The first denial is final."""
    found = [concern for effect in effects for concern in _effect_concerns(tool, effect, policy)]
    found.sort(key=lambda concern: get_args(Stage).index(concern.stage))
    concerns = [_with_verdict(concern, policy.autonomy) for concern in found]
    actions = {concern.action for concern in concerns}
    action: Action = next((each for each in reversed(_MATRIX) if each in actions), "read")
    if denial := next((c for c in concerns if c.verdict == "deny"), None):
        return PolicyDecision("deny", action, denial.rule, _describe([denial], policy.autonomy))
    questions = [c for c in concerns if c.verdict == "ask"]
    unanswered = [c for c in questions if not _is_granted(c, policy)]
    outside = any(c.outside for c in concerns)
    if not unanswered:
        return PolicyDecision("allow", action, "granted" if questions else "", unsandboxed=outside)
    notable = [c for c in unanswered if c.action != "recognised"] or unanswered
    reasons = _describe(notable, policy.autonomy)
    grants = tuple(dict.fromkeys(widen_grant(grant) for c in unanswered for grant in c.grants))
    return PolicyDecision("ask", action, notable[0].rule, reasons, grants, outside)


def _effect_concerns(tool: str, effect: Effect, policy: SafetyPolicy) -> Iterator[Concern]:
    by_name = (Grant("tool", tool),)
    match effect:
        case effect_types.Reads():
            yield from file_concerns(as_path(str(effect.path)), "read", policy)
        case effect_types.Writes():
            path = as_path(str(effect.path))
            yield from file_concerns(path, "delete" if effect.deletes else "write", policy)
        case effect_types.Runs():
            from quire.safety.command_concerns import command_concerns

            yield from command_concerns(effect, policy)
        case effect_types.Fetches():
            action: Action = "execute" if effect.sends else "read"
            yield Concern("matrix", action, subject="sending data to the web", grants=by_name)
            if effect.hosts:
                reason = f"it would connect to {effect.hosts[0]}, which the user has not named"
                hosts = tuple(Grant("host", host) for host in effect.hosts)
                yield Concern("confirm", "outward", "host", reason, "ask", hosts)
        case effect_types.UsesSession():
            action = "outward" if effect.outward else "read"
            yield Concern("matrix", action, subject="an outward-facing question", grants=by_name)
        case effect_types.Delegates():
            action = "recognised" if effect.lone else "execute"
            yield Concern("matrix", action, subject=f"dispatching {effect.plan}", grants=by_name)
        case effect_types.Calls():
            grants = (Grant("tool", effect.tool),)
            yield Concern("matrix", "execute", subject=f"calling {effect.tool}", grants=grants)
        case effect_types.Unknown():
            subject = "a tool that does not declare its effects"
            yield Concern("matrix", "unknown", subject=subject, grants=by_name)
        case _:
            assert_never(effect)


def _with_verdict(concern: Concern, autonomy: Autonomy) -> Concern:
    verdict = _MATRIX[concern.action][get_args(Autonomy).index(autonomy)]
    if concern.verdict == "deny" or (concern.verdict and verdict != "deny"):
        return concern
    subject = concern.subject or "running a command"
    return replace(concern, verdict=verdict, rule=f"autonomy:{concern.action}", subject=subject)


def _describe(concerns: list[Concern], autonomy: Autonomy) -> tuple[str, ...]:
    """Describe concerns that have one verdict. Those that the matrix judged share a sentence."""
    reasons = list(dict.fromkeys(c.reason for c in concerns if not c.subject))
    if subjects := list(dict.fromkeys(c.subject for c in concerns if c.subject)):
        outcome = "is not allowed" if concerns[0].verdict == "deny" else "needs approval"
        reasons.append(f"{format_list(subjects, 5)} {outcome} at autonomy {autonomy}")
    return tuple(reasons)


def _is_granted(concern: Concern, policy: SafetyPolicy) -> bool:
    held = set(policy.grants)
    for file in policy.files:
        held |= {Grant("command", start) for start in file.rules.allow}
        held |= {Grant("outside", start) for start in file.rules.allow_outside}
    covered = (any(covers(each, needed) for each in held) for needed in concern.grants)
    return bool(concern.grants) and all(covered)
