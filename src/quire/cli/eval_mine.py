"""Mining a suite from the command line, with progress and signal handling."""

import asyncio
import shlex
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import Any

from quire.cli.environment import env
from quire.cli.headless import SignalHandler
from quire.cli.output import show
from quire.core.process import Runner
from quire.core.text import format_count
from quire.evals.mining import MAX_FAILURES, HistoryMiner, discovered_check
from quire.evals.planning import eval_environment
from quire.evals.suite import Suite


def mine_suite(out: Path, check: str | None, *, limit: int, resume: bool, **options: Any) -> None:
    """Mine the project's history into `out`, and print the yield. A signal ends the command."""
    top = next(
        (each for each in (env.root, *env.root.parents) if (each / ".git").exists()), env.root
    )
    command = check or discovered_check(top)
    environment = eval_environment(Suite("mining", out.parent, []))

    async def mine(runner: Runner) -> HistoryMiner:
        signals = SignalHandler()
        miner = HistoryMiner(top, out, environment, runner, check=command, **options)
        where = "" if Path.cwd() == top else f", in a checkout of all of {top},"
        status.print_line(f"The check{where} is: {command}")
        try:
            async with aclosing(miner.run(limit, status.set_status, resume=resume)) as verdicts:
                async for commit, verdict in verdicts:
                    why = ": ".join(filter(None, (verdict.reason, verdict.detail)))
                    outcome = f"✗ {commit}: {why}" if why else f"✓ {commit}"
                    status.print_line(f"[{len(miner.tasks)}/{limit}] {outcome}")
        except asyncio.CancelledError:
            status.print_line("quire: It was stopped. With --resume, it goes on from here.")
            env.exit(signals.exit_status(None))
        return miner

    with env.show_progress() as status:
        miner = env.run_with_processes(mine)
    verdicts = miner.record.verdicts.values()
    show(f"{format_count(len(miner.tasks), 'task')} from {format_count(len(verdicts), 'commit')}.")
    for reason, count in Counter(each.reason for each in verdicts if each.reason).most_common():
        show(f"{count:>6} dropped: {reason}")
    if any(each.detail for each in verdicts):
        show(f"The logs of dropped commits are in {miner.folder}.")
    if miner.gave_up:
        show(f"It stopped after {MAX_FAILURES} failures in a row. Mend --check, or --resume.")
    if not miner.tasks:
        show("No suite was written. If tests were not recognised, name them with --tests.")
        env.exit(1)
    show(f"Run it with: quire eval run --suite {shlex.quote(str(out))} --target ID")
