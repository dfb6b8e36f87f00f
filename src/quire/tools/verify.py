"""The `verify` tool."""

import asyncio
import glob
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from quire.agent.remote_calls import NodeReport, has_own_copy
from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import Delegates, Effect, Reads, Runs
from quire.core.tool import CheckEvidence, Tool, ToolContext, ToolResult, tool
from quire.core.work import LOCAL
from quire.project.validation.contract import VALIDATION_CHECK, ValidationContract, load_numpy
from quire.workspace.files import resolve
from quire.workspace.tool_helpers import Positive, require_folder

if TYPE_CHECKING:
    from quire.project.check_commands import CheckCommands


@tool_factory(capability="verification", kind="execute")
def verify_tool(services: SessionServices) -> Tool:
    @tool(effects=partial(_effects, services))
    async def verify(
        session: ToolContext,
        check: str = "",
        *,
        args: tuple[str, ...] = (),
        cwd: str = ".",
        timeout_ms: Positive | None = None,
        node: str | None = None,
    ) -> ToolResult:
        """Run the project's `build`, `test` or `lint` and get the first errors, or `compare` speed
        with HEAD. No check: list all.

        `args` go to the test runner or the build, as a filter or a target does. `cwd` is a
        subproject. `timeout_ms` is for each command, and 30 minutes by default. `node` is a node
        of the user's fleet to run it on. For `compare`, which also tells whether the outputs
        match, `args` are [--base REF] [--build CMD] [--output GLOB]... -- CMD.
        """
        if not check:
            from quire.project.check_commands import describe_checks, describe_comparison

            found = describe_checks(
                require_folder(resolve(services.root, cwd)),
                services.tool_env.safety_rules.files,
                services.tool_env.contract,
            )
            listed = "\n".join(found) or "No checks were found. Use bash."
            return ToolResult(listed + describe_comparison(services.root))
        if _is_comparison(services, check):
            from quire.tools.common.comparing import run_comparison

            return await run_comparison(services, session, args, cwd, timeout_ms)
        return await _run_named_check(services, session, check, args, cwd, timeout_ms, node)

    return verify


def _node_for(services: SessionServices, asked: str | None) -> str | None:
    node = (asked or services.settings.fleet.checks_node or LOCAL).strip().lower()
    return None if node == LOCAL else node


def _plan_check(
    services: SessionServices, check: str, arguments: Sequence[str], cwd: str, node: str | None
) -> "CheckCommands":
    from quire.project.check_commands import commands_for_check

    return commands_for_check(
        check,
        arguments,
        require_folder(resolve(services.root, cwd)),
        services.tool_env.safety_rules.files,
        services.tool_env.contract,
        in_copy=has_own_copy(services.settings, _node_for(services, node)),
    )


def _is_comparison(services: SessionServices, check: str) -> bool:
    from quire.project.check_commands import is_built_in_comparison

    return is_built_in_comparison(check, services.tool_env.safety_rules.files)


def _effects(services: SessionServices, call: Any) -> list[Effect]:
    if not call.check:
        return [Reads(call.cwd)]
    if _is_comparison(services, call.check):
        from quire.tools.common.comparing import comparison_effects

        return comparison_effects(services, call)
    plan = _plan_check(services, call.check, call.args, call.cwd, call.node)
    pairs = zip(plan.commands, plan.as_given, strict=True)
    node, usual = _node_for(services, call.node), _node_for(services, None)
    runs = [Runs(command, str(plan.folder), routine=own, node=node) for command, own in pairs]
    sends = [Delegates(f"a check to the node {node}", "")] if node not in (None, usual) else []
    return [*runs, *sends]


async def _run_named_check(
    services: SessionServices,
    session: ToolContext,
    check: str,
    args: tuple[str, ...],
    cwd: str,
    timeout_ms: int | None,
    node: str | None,
) -> ToolResult:
    from quire.tools.common.check_steps import run_check

    root, contract = services.root, services.tool_env.contract
    plan = _plan_check(services, check, args, cwd, node)
    remote = services.tool_env.remote
    wanted = contract.get().artifacts if check == VALIDATION_CHECK else ()
    artifacts = [os.path.normpath(each.path) for each in wanted]
    async with remote.one_job(list(map(glob.escape, artifacts))) if remote else nullcontext():
        if plan.commands:
            await services.verification.begin_check()
        started = time.monotonic()
        result, report, details = await run_check(services, session, check, args, plan, timeout_ms)
    passed = bool(result and result.passed)
    back = remote.report if remote else NodeReport()
    report.append(back.text)
    if result and passed and not back.is_complete:
        caveat = "what it changed on the node has not all come back"
        result = replace(result, facts=replace(result.facts, scope="none", caveat=caveat))
        report.append(f"It does not count as a check, as {caveat}.")
    if remote and remote.has_copy and passed:
        lacking = [
            a for a in artifacts if not any(f"{n}/".startswith(f"{a}/") for n in back.outputs)
        ]
        report += (f"{name} FAILED: it did not come from the node." for name in lacking)
        passed = not lacking
    preserved: tuple[str, ...] = ()
    if check == VALIDATION_CHECK and passed:
        stale = _stale_outputs(root, contract.get(), await services.verification.changed_sources())
        passed, findings = await _compare_outputs(session, contract.get())
        passed &= not stale or bool(plan.commands)  # a build tool may know better
        report += [*findings, *stale]
        kept = (each for each in contract.get().artifacts if each.preserve and passed)
        preserved = tuple(str(resolve(root, each.path)) for each in kept)
    name = " ".join((check, *args)) + (f" in {cwd}" if resolve(root, cwd) != root else "")
    verdict = "ran no test" if not result else "passed" if passed else "failed"
    if _node_for(services, node):
        verdict += f" on {_node_for(services, node)}"
    heading = f"{name} {verdict} ({plan.source}, {time.monotonic() - started:.1f} s)"
    status = details.get("exitCode", 0 if plan.commands else None)
    evidence = [CheckEvidence(name, passed, preserved, status, result.facts)] if result else []
    return ToolResult(
        "\n".join([heading, *filter(None, report)]),
        is_error=not passed or back.has_failed,
        details=details,
        evidence=tuple(evidence),
    )


def _stale_outputs(root: Path, contract: ValidationContract, changed: list[str]) -> list[str]:
    """Name the outputs that are too old to reflect the last change."""
    outputs = {resolve(root, each.path): each.path for each in contract.artifacts}
    sources = (root / name for name in changed if root / name not in outputs)
    newest = max(filter(Path.exists, sources), key=os.path.getmtime, default=None)
    older = (
        name
        for path, name in outputs.items()
        if newest and path.exists() and path.stat().st_mtime < newest.stat().st_mtime
    )
    return [f"{name} is older than the last change. Produce it again." for name in older]


async def _compare_outputs(
    session: ToolContext, contract: ValidationContract
) -> tuple[bool, list[str]]:
    load_numpy()
    from quire.project.validation.outputs import compare_outputs

    findings = await asyncio.to_thread(compare_outputs, contract, session.root, session.hidden)
    findings.sort(key=lambda finding: finding.passed)
    lines = [f"{f.path} {'passed' if f.passed else 'FAILED'}: {f.text}" for f in findings]
    return all(finding.passed for finding in findings), lines
