"""Measure what scheduling a contract's step costs, and race processes for slots.

Name `steps`, `crowds` or `race` to measure only that.
"""

import asyncio
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from itertools import product
from multiprocessing.sharedctypes import SynchronizedArray
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from run import QUIRE, home_for

from quire.dispatch.context import ParentPermissions
from quire.dispatch.runner import PlanRunner
from quire.dispatch.slots import MAX_QUEUED, Reservation, read_slot_table
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workflows.contract import WorkflowTask, read_contract
from quire.workflows.driver import ContractDriver
from quire.workflows.log import Line, TaskEnded, WorkflowLog
from quire.workflows.progress import WorkflowProgress

STEPS = 1_000
COMMANDS = 50
RACERS = 8
CROWDS = (500, 2_000)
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


def racer(folder: Path, rounds: int, seconds: float, counts: "SynchronizedArray[int]") -> None:
    paths, settings = Paths(*[folder] * 4), Settings()

    async def take() -> None:
        for _ in range(rounds):
            slots = Reservation(paths, settings, "agent", 1)
            async with slots.held(), slots.lease("w", lambda _: "node"):
                with counts.get_lock():
                    counts[0] += 1
                    counts[1], counts[2] = max(counts[0], counts[1]), counts[2] + 1
                await asyncio.sleep(seconds)
                with counts.get_lock():
                    counts[0] -= 1

    asyncio.run(take())


def most_admitted(folder: Path, count: int, seconds: float) -> int:
    spawning = multiprocessing.get_context("spawn")
    counts = spawning.Array("i", 3)
    terms = folder, count // RACERS, seconds, counts
    racers = [spawning.Process(target=racer, args=terms) for _ in range(RACERS)]
    for each in racers:
        each.start()
    for each in racers:
        each.join()
    if counts[2] != count // RACERS * RACERS:
        raise SystemExit("A racer did not finish, so nothing was measured.")
    return int(counts[1])


async def one_plan(paths: Paths, count: int, room: int) -> None:
    """All workers of a plan ask at once for a node that has room for some."""
    slots = Reservation(paths, Settings(), "user", count, takes_no_slots=True)
    full = asyncio.Barrier(room)

    async def work(name: str) -> None:
        async with slots.lease(name, lambda load: "node" if load["node"] < room else None):
            await full.wait()

    async with slots.held():
        await asyncio.gather(*(work(f"w{n}") for n in range(count)))


async def many_plans(paths: Paths, count: int, *, is_queued: bool) -> None:
    """Each worker is a plan. Those in a scheduler's queue are all held at once."""
    asking = asyncio.Semaphore(count if is_queued else MAX_QUEUED)
    full = asyncio.Barrier(count if is_queued else 1)

    async def work() -> None:
        slots = Reservation(paths, Settings(), "agent", 1, is_queued)
        async with asking, slots.held(), slots.lease("w", lambda _: "node"):
            await full.wait()

    await asyncio.gather(*(work() for _ in range(count)))


CROWD_SHAPES: dict[str, Callable[[Paths, int], Awaitable[None]]] = {
    "one plan, 4 at a time": lambda paths, count: one_plan(paths, count, 4),
    "one plan, all at once": lambda paths, count: one_plan(paths, count, count),
    "a plan each, 4 at a time": lambda paths, count: many_plans(paths, count, is_queued=False),
    "a plan each, all at once": lambda paths, count: many_plans(paths, count, is_queued=True),
}


async def granting(folder: Path, shape: str, count: int) -> float:
    """Return the seconds to grant and release the slots of workers that do nothing."""
    paths, started = Paths(*[folder] * 4), time.perf_counter()
    await CROWD_SHAPES[shape](paths, count)
    if read_slot_table(paths).holds:
        raise SystemExit("A slot was not released, so nothing was measured.")
    return time.perf_counter() - started


def show(label: str, measure: Callable[[Path], float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"{label:<56}{measure(Path(folder)):8.2f}", flush=True)


def crowds() -> None:
    for shape, count in product(CROWD_SHAPES, CROWDS):
        show(
            f"Slots of {count:,} workers, {shape}, s",
            lambda f, shape=shape, count=count: asyncio.run(granting(f, shape, count)),
        )


def steps() -> None:
    for name, after in SHAPES.items():
        show(
            f"Scheduling {STEPS} steps, {name}, ms a step",
            lambda f, after=after: 1000 * asyncio.run(scheduling(f, after)) / STEPS,
        )
    show("A whole code step that runs `true`, ms", lambda f: 1000 * whole_command(f) / COMMANDS)


def race() -> None:
    def contending(folder: Path, count: int) -> float:
        started = time.perf_counter()
        most_admitted(folder, count, 0)
        return time.perf_counter() - started

    for count in CROWDS:
        show(
            f"Slots of {count:,} workers, in {RACERS} processes, s",
            partial(contending, count=count),
        )
    show(
        f"Most held at once of 4 slots, by {RACERS} processes",
        partial(most_admitted, count=CROWDS[-1], seconds=0.03),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, crowds, race)}
    for name in sys.argv[1:] or parts:
        parts[name]()
