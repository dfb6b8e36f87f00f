"""`quire compare`."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_error, show_json
from quire.core.process import Runner, ignore
from quire.project.compare.request import PARSING, ComparisonRequest, request_parameters

if TYPE_CHECKING:
    from quire.project.compare.report import ComparisonReport


@click.command(params=request_parameters(), context_settings=PARSING)
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Tell whether the working tree is faster than a commit, and gives the same answer.

    Each side is built and run in a copy, in the sandbox. The exit status is 1 unless the outputs
    match.

    \b
    Examples:
      quire compare --output out/field.nc -- python3 sim.py
      quire compare --base main --build "make -j4" -- ./solver case.nml
    """
    request = ComparisonRequest(**options)
    with env.show_progress() as progress:
        try:
            report = env.run_with_processes(lambda r: _compare(request, r, progress.set_status))
        except asyncio.CancelledError:
            env.exit(128 + signal.SIGTERM)
    if as_json:
        show_json(report)
    else:
        show(report.text)
    env.exit(0 if report.outputs_match else 1)


async def _compare(
    request: ComparisonRequest, runner: Runner, show_status: Callable[[str], object]
) -> "ComparisonReport":
    from quire.agent.safety_rules import SafetyRules
    from quire.agent.sandboxing import confined_runner, open_sandbox
    from quire.project.compare.plan import plan_comparison
    from quire.project.validation.contract import PinnedContract, load_numpy

    root = env.root
    contract = PinnedContract(root, env.paths)
    contract.reload()
    plan = plan_comparison(request, root, env.start, contract)
    load_numpy()
    from quire.project.compare.comparison import ComparisonHost, compare_trees

    if task := asyncio.current_task():  # so that the copies are removed
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    settings = env.load_settings(show_warnings=True).sandbox
    async with aclosing(await open_sandbox(root, settings, runner)) as sandbox:
        if sandbox.warning:
            show_error(sandbox.warning)
        host = ComparisonHost(
            sandbox,
            lambda guarded, isolation: confined_runner(sandbox, root, guarded, [], isolation),
            SafetyRules(root, env.paths, settings, ignore).paths.is_hidden,
            show_status,
        )
        return await compare_trees(plan, host)
