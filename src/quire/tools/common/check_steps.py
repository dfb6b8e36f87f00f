"""Running the commands of a check that `verify` was asked for, and assessing them as one."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.checks import BUILD, CheckFacts
from quire.core.effects import Runs
from quire.core.process import Launch, ShellUse
from quire.core.text import one_line
from quire.core.tool import ToolContext
from quire.project.check_commands import CheckCommands
from quire.project.diagnosis import diagnose
from quire.project.evidence.assessor import (
    Assessment,
    CheckAssessor,
    EndedCommand,
    combine,
    program_of,
)
from quire.project.evidence.suites import words_of
from quire.project.evidence.variables import inherited_variables
from quire.project.validation.contract import VALIDATION_CHECK
from quire.tools.common.running import describe_timeout, run_with_live_output
from quire.workspace.files import store_blob
from quire.workspace.jobs import describe_exit

TIMEOUT_MS = 1_800_000

_STEP = "step"
"""What the assessor is told of a command that has no name of its own."""


async def run_check(
    services: SessionServices,
    session: ToolContext,
    check: str,
    arguments: Sequence[str],
    plan: CheckCommands,
    timeout_ms: int | None,
) -> tuple[Assessment | None, list[str], dict[str, Any]]:
    """Return a check's assessment unless it ran no test, the report, and the result's details.

    It runs the commands that the gate judged, which files changed since cannot alter.
    """
    seconds = (timeout_ms or plan.timeout_ms or TIMEOUT_MS) / 1000
    assessor = services.verification.assessor()
    remote = services.tool_env.remote
    assess = partial(remote.assess, assessor) if remote else assessor.assess
    name, added = (check, arguments) if check in assessor.declared else (_STEP, ())
    variables = inherited_variables() | services.tool_env.shell.variables()
    variables = {key: value for key, value in variables.items() if key not in plan.env}
    steps: list[CheckFacts | None] = []
    for effect in (each for each in session.effects if isinstance(each, Runs)):
        argv = "bash", "-c", effect.command
        launch = Launch(argv, Path(effect.path), seconds, plan.env, shell=ShellUse(is_check=True))
        started = time.time_ns()
        status, output = await run_with_live_output(session.runner, launch, session.show)
        log = session.redact(output.text)  # before any of it is cut or stored
        words = words_of(effect.command)
        program = program_of(words[0], launch.cwd, variables.get("PATH"))
        run = EndedCommand(
            words, launch.cwd, status, log, started, time.time_ns(), variables, program
        )
        found = await assess(run, name, added)
        if status != 0 or (found and not found.passed):
            report, details = await _describe_failure(session, launch, status, log)
            facts = _as_kind(found.facts, check, assessor) if found else None
            return Assessment(False, facts) if facts else None, report, details
        steps.append(found.facts if found else None)
    ran = [each for each in steps if each]
    if None in steps and not any(each.kind == "test" for each in ran):
        return None, [], {}
    facts = _as_kind(combine(ran) if ran else CheckFacts(), check, assessor)
    doubt = [f"It does not count as a check, as {facts.caveat}."] * (facts.scope == "none")
    return Assessment(True, facts), [facts.summary, *doubt], {}


def _as_kind(facts: CheckFacts, check: str, assessor: CheckAssessor) -> CheckFacts:
    """Give the facts the kind that the check's name implies, where its commands did not tell."""
    if check == VALIDATION_CHECK:
        if assessor.suites or facts.scope == "none":
            return replace(facts, kind="validation")
        only = (VALIDATION_CHECK,)  # it is all the tests that the project has
        return CheckFacts("validation", facts.summary, facts.error, only, "whole", "", only)
    if facts.kind != "other" or check in assessor.declared:
        return facts
    if check == "lint":
        return replace(facts, kind="lint")
    return replace(facts, kind="build", suites=(BUILD,))


async def _describe_failure(
    session: ToolContext, launch: Launch, status: int | None, log: str
) -> tuple[list[str], dict[str, Any]]:
    diagnosis = await asyncio.to_thread(diagnose, log)
    how = (
        describe_timeout(launch, 'options={"timeout_ms":{}}')
        if status is None
        else describe_exit(status)
    )
    saved = store_blob(session.blobs, log.encode(), ".txt")
    report = [f"`{one_line(launch.argv[-1], 200)}`: {how}", diagnosis.text, f"Full log: {saved}"]
    return report, {"exitCode": status, "failedTests": diagnosis.failed_tests}
