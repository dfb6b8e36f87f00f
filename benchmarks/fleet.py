"""Measure what scheduling a contract's step costs, and race processes for slots."""

import asyncio
import json
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.sharedctypes import SynchronizedArray
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from run import QUIRE, home_for

from quire.dispatch.context import ParentPermissions
from quire.dispatch.runner import PlanRunner
from quire.dispatch.slots import Reservation
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workflows.contract import WorkflowTask, read_contract
from quire.workflows.driver import ContractDriver
from quire.workflows.log import Line, TaskEnded, WorkflowLog
from quire.workflows.progress import WorkflowProgress

STEPS = 1_000
COMMANDS = 50
RACERS, ROUNDS = 8, 250
SHAPES: dict[str, Callable[[int], range]] = {
    "a chain": lambda n: range(max(0, n - 1), n),
    "all at once": lambda _: range(0),
    "layers of 10": lambda n: range(max(0, n // 10 * 10 - 10), n // 10 * 10),
}


def contract(count: int, after: Callable[[int], range]) -> str:
    own = {"kind": "code", "command": "none", "scope": "readonly"}
    steps = [
        own | {"id": f"s{n}", "dependencies": [f"s{m}" for m in after(n)]} for n in range(count)
    ]
    terms = {"version": 3, "name": "job", "maxWorkers": 4, "onFailure": "stop", "steps": steps}
    return f"---\n{json.dumps(terms)}\n---\nNothing.\n"


async def scheduling(folder: Path, after: Callable[[int], range]) -> float:
    """Return the seconds to read, order, lease and record steps that do nothing."""
    (file := folder / "job.md").write_text(contract(STEPS, after))
    paths, started = Paths(folder, folder, folder, folder), time.perf_counter()
    progress = WorkflowProgress(job := read_contract(file))
    permissions = ParentPermissions(Settings(), Settings().orchestrator)
    context: Any = SimpleNamespace(paths=paths, permissions=lambda: permissions)
    runner = PlanRunner(context, job.compile(""), "user", "run")

    class Idle:
        async def perform(self, task: WorkflowTask) -> TaskEnded:
            async with runner.slots.lease(task.id, lambda _: "local"):
                return TaskEnded(task.id, "succeeded")

    def record(line: Line) -> None:
        journal.append(line)
        progress.advance(line)

    executor: Any = Idle()
    with closing(WorkflowLog(paths, "run")) as journal:
        async with runner.hold_slots():
            await ContractDriver(runner, progress, executor, record).run()
    if not progress.has_succeeded:
        raise SystemExit("A step did not finish, so nothing was measured.")
    return time.perf_counter() - started


def whole_command(folder: Path) -> float:
    """Return the seconds of a real run of commands, with their sandbox, saving and receipts."""
    (own := folder / ".quire/fleets").mkdir(parents=True)
    (own / "job.md").write_text(contract(COMMANDS, SHAPES["a chain"]))
    (own / "commands.yaml").write_text('commands: {none: {argv: ["true"]}}')
    with home_for("http://127.0.0.1:9") as environment:
        for words in (["trust"], ["fleet", "run", "job"]):
            started = time.perf_counter()
            subprocess.run(
                [QUIRE, *words], cwd=folder, env=environment, capture_output=True, check=True
            )
    return time.perf_counter() - started


def racer(folder: Path, counts: "SynchronizedArray[int]") -> None:
    async def race() -> None:
        for _ in range(ROUNDS):
            async with Reservation(Paths(*[folder] * 4), Settings(), "agent", 1).held():
                with counts.get_lock():
                    counts[0] += 1
                    counts[1], counts[2] = max(counts[0], counts[1]), counts[2] + 1
                await asyncio.sleep(0.03)
                with counts.get_lock():
                    counts[0] -= 1

    asyncio.run(race())


def most_admitted(folder: Path) -> int:
    spawning = multiprocessing.get_context("spawn")
    counts = spawning.Array("i", 3)
    racers = [spawning.Process(target=racer, args=(folder, counts)) for _ in range(RACERS)]
    for each in racers:
        each.start()
    for each in racers:
        each.join()
    if counts[2] != RACERS * ROUNDS:
        raise SystemExit("A racer did not finish, so nothing was measured.")
    return int(counts[1])


def main() -> None:
    def show(label: str, measure: Callable[[Path], float]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{label:<56}{measure(Path(folder)):8.2f}", flush=True)

    for name, after in SHAPES.items():
        show(
            f"Scheduling {STEPS} steps, {name}, ms a step",
            lambda f, after=after: 1000 * asyncio.run(scheduling(f, after)) / STEPS,
        )
    show("A whole code step that runs `true`, ms", lambda f: 1000 * whole_command(f) / COMMANDS)
    show(f"Most held at once of 4 slots, by {RACERS} processes", most_admitted)


if __name__ == "__main__":
    main()
