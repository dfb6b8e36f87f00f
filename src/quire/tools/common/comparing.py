"""The check `compare` of the `verify` tool."""

import shlex
from functools import partial
from typing import Any

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.checks import CheckFacts
from quire.core.effects import Effect, Runs
from quire.core.errors import QuireError, ToolError
from quire.core.records import map_strings
from quire.core.tool import CheckEvidence, ToolContext, ToolResult
from quire.core.work import LOCAL
from quire.project.compare.plan import ComparisonPlan, plan_comparison
from quire.project.compare.request import parse_request
from quire.project.validation.contract import load_numpy
from quire.workspace.files import resolve
from quire.workspace.tool_helpers import require_folder

_TIMEOUT_MS = 1_800_000


def comparison_effects(services: SessionServices, call: Any) -> list[Effect]:
    """Return the commands that a comparison would run, for the gate to judge."""
    if (call.node or LOCAL).strip().lower() != LOCAL:
        raise ToolError("A comparison runs on this machine only. Leave out `node`.")
    plan = _plan(services, call.args, call.cwd)
    return [Runs(step.command, str(step.folder)) for step in (*plan.builds, plan.run)]


async def run_comparison(
    services: SessionServices,
    session: ToolContext,
    args: tuple[str, ...],
    cwd: str,
    timeout_ms: int | None,
) -> ToolResult:
    """Compare the working tree with its base, and return the report with its evidence."""
    plan = replace(_plan(services, args, cwd), redact=session.redact)
    judged = [effect.command for effect in session.effects if isinstance(effect, Runs)]
    if judged != [step.command for step in (*plan.builds, plan.run)]:
        raise ToolError("The project's build has changed since this call was approved. Call again.")
    load_numpy()
    from quire.project.compare.comparison import ComparisonHost, compare_trees

    tool_env = services.tool_env
    host = ComparisonHost(
        tool_env.sandbox,
        partial(tool_env.read_only_runner, session.effects),
        session.hidden,
        session.show,
        (timeout_ms or _TIMEOUT_MS) / 1000,
        tool_env.shell.variables(),
    )
    await services.verification.begin_check()
    try:
        report = map_strings(await compare_trees(plan, host), session.redact)
    except QuireError as error:
        raise ToolError(str(error)) from None
    passed = report.outputs_match
    # Options stay out of the name, so that a run with mended options replaces one that failed.
    name = f"compare {report.command}"
    given = plan.request
    loosened = [f"--ignore {shlex.quote(pattern)}" for pattern in given.ignore]
    loosened += [f"--{k} {v:g}" for k in ("relative", "absolute") if (v := getattr(given, k))]
    summary = report.summary + (f"; with {session.redact(' '.join(loosened))}" if loosened else "")
    summary = ". ".join([summary, *(each.rstrip(".") for each in report.caveats)])
    facts = CheckFacts(kind="comparison", summary=summary, error="" if passed else report.verdict)
    return ToolResult(
        f"compare {'passed' if passed else 'failed'}\n{report.text}",
        is_error=not passed,
        evidence=(CheckEvidence(name, passed, exit_code=0 if passed else 1, facts=facts),),
    )


def _plan(services: SessionServices, args: tuple[str, ...], cwd: str) -> ComparisonPlan:
    folder = require_folder(resolve(services.root, cwd))
    try:
        is_one_line = len(args) == 1 and args[0].startswith("--")
        request = parse_request(shlex.split(args[0]) if is_one_line else args)
        return plan_comparison(request, services.root, folder, services.tool_env.contract)
    except (QuireError, ValueError) as error:
        raise ToolError(str(error)) from None
