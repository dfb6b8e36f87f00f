"""Measure what receipts and the trace add to a run, and how long many take to list.

With the argument `runs`, the listing is left out.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import QUIRE, ROUNDS, STEPS, Run, home_for, serving

RUNS = 10_000


async def one_run() -> None:
    """Print the milliseconds that the receipt writer takes at a run's start and at its end."""
    from quire import open_session
    from quire.agent.receipt_writer import ReceiptWriter

    spent, opening, sealing = [], ReceiptWriter.open, ReceiptWriter.seal

    def timed_open(*arguments):  # noqa: ANN002, ANN202
        started, run = time.perf_counter(), opening(*arguments)
        spent.append(time.perf_counter() - started)
        return run

    async def timed_seal(*arguments):  # noqa: ANN002, ANN202
        started = time.perf_counter()
        await sealing(*arguments)
        spent.append(time.perf_counter() - started)

    ReceiptWriter.open, ReceiptWriter.seal = timed_open, timed_seal
    async with open_session() as session:
        await session.run("Do the task.")
    print(*(1000 * each for each in spent))


def added_ms(project: str, steps: int, state: str | None) -> list[float]:
    """Run in a new process, so that loading the libraries is counted."""
    calls = [("read", {"path": f"m{n}.py"}) for n in range(steps)]
    with serving(calls, Run(), thinking=0.01 * bool(steps)) as url, home_for(url) as environment:
        if state:
            environment["QUIRE_STATE_DIR"] = state
        command = [sys.executable, __file__, "one"]
        output = subprocess.check_output(command, cwd=project, env=environment)
    return list(map(float, output.split()))


def fill(home: str) -> None:
    """Sign many copies of the one receipt that is there, each under its own id."""
    from msgspec.structs import replace

    from quire.core.records import new_id
    from quire.receipts import envelope, index, keys
    from quire.settings.paths import Paths

    os.environ.update(QUIRE_HOME=home, QUIRE_STATE_DIR=home)
    paths = Paths.from_environment()
    present, key = list(paths.receipts.iterdir()), keys.signing_key(paths)
    sample, _ = index.read_receipt(min(present, key=lambda path: path.stat().st_size))
    for _ in range(RUNS - len(present)):
        receipt = replace(sample, run_id=new_id(12))
        data, signed = envelope.sign(receipt, key)
        index.receipt_path(paths, receipt.run_id).write_bytes(data)
        index.append_to_index(paths, index.row_of(receipt, signed))


def command_ms(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([QUIRE, *words], check=True, capture_output=True)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    def report(label: str, values: list[float]) -> None:
        spread = f"({min(values):.1f} to {max(values):.1f})"
        print(f"{label:<52}{statistics.median(values):8.1f}  {spread}", flush=True)

    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as state:
        for n in range(STEPS):
            Path(project, f"m{n}.py").write_text(f"value_{n} = compute(scale=1.0e-3)\n" * 100)
        cases = {
            "one step": (0, state),
            "a new installation": (0, None),
            f"{STEPS} steps": (STEPS, state),
        }
        for label, case in cases.items():
            starts, ends = zip(*(added_ms(project, *case) for _ in range(ROUNDS)), strict=True)
            report(f"{label}: before the first request, ms", list(starts))
            report(f"{label}: signing and tracing, ms", list(ends))
        if sys.argv[1:] == ["runs"]:
            return
        fill(state)
        listing = ("receipt", "list", "--all")
        report(f"listing {RUNS:,} runs, ms", [command_ms(*listing) for _ in range(ROUNDS)])
        Path(state, "runs.jsonl").unlink()
        report("  rebuilding the index, ms", [command_ms(*listing)])
        report("  rebuilding the trace, ms", [command_ms("trace", "runs")])
        report("  trace runs, ms", [command_ms("trace", "runs") for _ in range(ROUNDS)])


if __name__ == "__main__":
    asyncio.run(one_run()) if sys.argv[1:] == ["one"] else main()
