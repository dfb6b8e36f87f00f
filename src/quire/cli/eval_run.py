"""Running an eval from the command line, with progress and signal handling."""

import asyncio
from contextlib import aclosing, suppress

from quire.cli.environment import env
from quire.cli.headless import SignalHandler
from quire.cli.progress import ProgressReport
from quire.core.text import format_count
from quire.evals.artifact import EvalArtifact, ItemResult
from quire.evals.item import EvalEnvironment, EvalItem
from quire.evals.planning import default_jobs, preflight
from quire.evals.reports import outcome_label
from quire.evals.running import Evaluation
from quire.evals.suite import Suite
from quire.workspace.processes import Processes


def run_suite(
    suite: Suite, environment: EvalEnvironment, jobs: int | None = None, *, resume: bool = False
) -> EvalArtifact:
    """Run a suite and return its result. A signal ends the command."""
    running: list[str] = []

    async def run(status: ProgressReport) -> EvalArtifact:
        signals = SignalHandler()

        def report(item: EvalItem, result: ItemResult | None) -> None:
            done = f"[{len(evaluation.results)}/{len(evaluation.items)}]"
            if result is None:
                running.append(item.task.id)
            else:
                with suppress(ValueError):  # one that the budget kept from starting
                    running.remove(item.task.id)
                # Half of a trial's runs are meant to fail, so they get a neutral mark.
                mark = "·" if suite.is_trial else "✓" if result.passed else "✗"
                status.print_line(
                    f"{done} {mark} {result.name} on {result.target}: {outcome_label(result)}"
                )
            status.set_status(f"{done} {' · '.join(running)}")

        try:
            async with aclosing(Processes(env.root)) as runner:
                evaluation = Evaluation(
                    suite, environment, await preflight(suite, environment, runner), resume=resume
                )
            left = len(evaluation.items) - len(evaluation.results)
            width = jobs or default_jobs(suite, environment.settings)
            status.print_line(
                f"{evaluation.id}: {format_count(left, 'run')} to do, {width} at a time"
            )
            return await evaluation.run(width, report)
        except asyncio.CancelledError:
            status.print_line(
                "quire: It was stopped. With --resume, `quire eval run` goes on from here."
            )
            env.exit(signals.exit_status(None))

    with env.show_progress() as status:
        return asyncio.run(run(status))
