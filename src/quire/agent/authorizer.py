"""Deciding on a call: policy first, then the user where policy asks, and a record of both."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from quire.agent.inbox import Inbox
from quire.agent.journal import Journal
from quire.agent.safety_rules import locate
from quire.agent.tool_environment import ToolEnvironment
from quire.core.commands import Scope
from quire.core.effects import Effect, Fetches, Runs, Writes
from quire.core.events import ApprovalRequested
from quire.core.messages import ToolCall
from quire.core.records import Record, new_id, now
from quire.ledger.audit import FORMAT_VERSION, AuditRecord, append_audit_record
from quire.ledger.entries import Granted
from quire.safety.concerns import SafetyPolicy
from quire.safety.grants import SUBMITTERS
from quire.safety.policy import PolicyDecision, decide
from quire.settings.site import local_site
from quire.workspace.files import expand_glob
from quire.workspace.git import signed_kinds


class Authorization(Record, frozen=True):
    """The final decision on a call. With a `denial`, it must not run."""

    denial: str | None = None
    unsandboxed: bool = False
    approved: bool = False


class Authorizer(Record, frozen=True):
    """Decides whether a call may run, and asks the user where policy says to."""

    journal: Journal
    inbox: Inbox
    tool_env: ToolEnvironment
    audit_folder: Path

    async def authorize(
        self,
        call: ToolCall,
        effects: tuple[Effect, ...],
        links: Sequence[Effect],
        preview: Callable[[], str],
        *,
        is_ours: bool = True,
    ) -> Authorization:
        """Decide on a call by policy, ask the user if need be, and audit both.

        The `links` that it names are judged too, since their own names may mark a secret. A call
        that is not ours is another agent's, which no sandbox of Quire's confines.
        """
        decision = decide(call.name, (*effects, *links), await self._policy(effects, is_ours))
        if refusal := _site_refusal(effects, decision):
            decision = replace(
                decision, verdict="deny", reasons=(refusal.rstrip("."),), rule="site"
            )
        if decision.verdict != "ask":
            self._audit(call, decision)
            denial = f"{decision.reason}." if decision.verdict == "deny" else None
            return Authorization(denial, decision.unsandboxed)
        request = ApprovalRequested(
            new_id(),
            call,
            effects,
            "; ".join(decision.reasons),
            decision.rule,
            decision.grants,
            decision.unsandboxed,
            preview() if self.inbox.attended else "",
        )
        self._audit(call, decision, request.id)
        answer = await self.inbox.approval(request)
        if not answer.allow:
            why = answer.reason or "The user refused."
            self._audit(call, replace(decision, verdict="deny", reasons=(why,)), request.id)
            return Authorization(f"{decision.reason}. {why}")
        if answer.scope == "session":
            self.journal.record(Granted(decision.grants))
        elif answer.scope == "always":
            self.tool_env.safety_rules.remember(decision.grants)
        self._audit(call, replace(decision, verdict="allow"), request.id, answer.scope)
        return Authorization(None, decision.unsandboxed, approved=True)

    async def allows(self, call: ToolCall, effects: Sequence[Effect]) -> bool:
        """Tell whether a call could run without a question. Nothing is recorded."""
        return decide(call.name, effects, await self._policy(effects)).verdict == "allow"

    async def _policy(self, effects: Sequence[Effect], is_ours: bool = True) -> SafetyPolicy:
        view, tool_env = self.journal.view, self.tool_env
        runs = [effect for effect in effects if isinstance(effect, Runs)]
        by_git = [Path(run.path) for run in runs if "git" in run.command]
        writes = [Path(effect.path) for effect in effects if isinstance(effect, Writes)]
        is_beyond = runs or not all(path.is_relative_to(tool_env.root) for path in writes)
        access = tool_env.access() if is_beyond else None
        may_run = is_ours and bool(runs) and view.autonomy != "read-only"
        return SafetyPolicy(
            root=tool_env.root,
            autonomy=view.autonomy or "read-only",
            paths=tool_env.safety_rules.paths.with_protected(tool_env.protected_from(effects)),
            expand=expand_glob,
            locate=locate,
            exists=os.path.lexists,
            files=tool_env.safety_rules.files,
            grants=frozenset(tool_env.grants),
            scratch=tool_env.sandbox.scratch if runs else (),
            folders=[*tool_env.sandbox.granted, *access.folders] if access else (),
            hosts=[*tool_env.sandbox.settings.hosts, *access.hosts] if access else (),
            is_confined=may_run and await tool_env.sandbox.is_whole(),
            is_unsaved=tool_env.is_unsaved,
            remembered={key.partition(" ")[2]: each.text for key, each in view.shell.items()},
            write_roots=tool_env.write_roots,
            reference_files=tool_env.contract.reference_files,
            signed=await signed_kinds(tool_env.runner, by_git[0]) if by_git else frozenset(),
            is_in_job=bool(tool_env.job),
        )

    def _audit(
        self,
        call: ToolCall,
        decision: PolicyDecision,
        request: str | None = None,
        scope: Scope | None = None,
    ) -> None:
        record = AuditRecord(
            version=FORMAT_VERSION,
            ts=now(),
            session_id=self.journal.ledger.header.id,
            correlation_id=call.id,
            tool=call.name,
            subject=self.tool_env.redact(call.summary),
            action_class=decision.action,
            decision=decision.verdict,
            reasons=decision.reasons,
            reason_code=decision.rule or None,
            rule_id=decision.rule.partition(":")[2] or None,
            request_id=request,
            scope=scope,
            unsandboxed=decision.unsandboxed,
        )
        append_audit_record(self.audit_folder, record)


def _site_refusal(effects: Sequence[Effect], decision: PolicyDecision) -> str | None:
    """Say why the site forbids what the user's own rules or approval could otherwise allow."""
    site = local_site()
    runs = [each for each in effects if isinstance(each, Runs)]
    refusals = [site.host_refusal(host) for run in runs for host in run.hosts]
    if any(isinstance(each, Fetches) for each in effects):
        refusals.append(site.web_refusal())
    if decision.unsandboxed and any(map(_submits_job, runs)):
        refusals.append(site.submission_refusal())
    if decision.unsandboxed:
        refusals.append(site.sandbox_refusal())
    return next(filter(None, refusals), None)


def _submits_job(run: Runs) -> bool:
    from quire.safety.invocations import parse_command_line

    names = {each.name for each in parse_command_line(run.command).invocations}
    return bool(names & SUBMITTERS - {"scancel"})
