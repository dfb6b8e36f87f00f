"""Running an eval from the command line, with progress and signal handling."""

import asyncio
from contextlib import aclosing, suppress

from quire.cli.environment import env
from quire.cli.headless import SignalHandler
from quire.cli.progress import ProgressReport
from quire.core.text import counted
from quire.evals.artifact import EvalArtifact, ItemResult
from quire.evals.item import EvalEnvironment, EvalItem
from quire.evals.planning import jobs_for, readied
from quire.evals.reports import outcome_of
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
                status.line(f"{done} {mark} {result.name} on {result.target}: {outcome_of(result)}")
            status.redraw(f"{done} {' · '.join(running)}")

        try:
            async with aclosing(Processes(env.root)) as runner:
                evaluation = Evaluation(
                    suite, environment, await readied(suite, environment, runner), resume=resume
                )
            left = len(evaluation.items) - len(evaluation.results)
            width = jobs or jobs_for(suite, environment.settings)
            status.line(f"{evaluation.id}: {counted(left, 'run')} to do, {width} at a time")
            return await evaluation.complete(width, report)
        except asyncio.CancelledError:
            status.line("quire: It was stopped. With --resume, `quire eval run` goes on from here.")
            env.exit(signals.status(None))

    with env.show_progress() as status:
        return asyncio.run(run(status))
