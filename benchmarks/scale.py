"""Measure a session of ten times the usual size: 2,000 steps, and resuming 100 MB."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from run import QUIRE, ROUNDS, Call, Run, home_for, measure, report, serving

STEPS = 2_000


def reads_of(project: Path, count: int) -> list[Call]:
    for n in range(count):
        text = (f"value_{n:04}_{k:04} = compute({k}, scale=1.0e-3)\n" for k in range(100))
        (project / f"m{n}.py").write_text("".join(text))
    return [("read", {"path": f"m{n}.py"}) for n in range(count)]


def long_turn(name: str, calls: list[Call], project: Path) -> None:
    short, long = (measure(project, calls[:count], 32_000) for count in (STEPS // 10, STEPS))
    for end, run in ((STEPS // 10, short), (STEPS, long)):
        overhead = statistics.median(long.overheads_ms()[end - 100 : end])
        report(f"{name}: overhead at step {end:,}, ms", [long], lambda _, ms=overhead: ms, 1)
        report(f"{name}: peak memory over {end:,} steps, MB", [run], lambda each: each.peak_mb, 1)
    report(f"{name}: last answer to exit, s", [long], lambda run: run.ended - run.answered[-1], 2)


def long_reading(project: Path) -> None:
    long_turn("Reads", reads_of(project, STEPS), project)


def long_building(project: Path) -> None:
    """Each command is sandboxed, and changes a file that a snapshot must then take."""
    (project / "m.py").write_text("value = compute(scale=1.0e-3)\n" * 100)
    commands = (f"cat m.py; echo {n} | tee log" for n in range(STEPS))
    long_turn("Commands", [("bash", {"command": each}) for each in commands], project)


def resume(project: Path) -> None:
    """The ledger is that of a real turn, with its evictions and summaries."""
    reads, roomy = reads_of(project, 9 * STEPS), {"turnToolCallBudget": 10 * STEPS}
    with serving(reads, run := Run()) as url, home_for(url, 32_000, guardrails=roomy) as env:

        def ask(*words: str) -> Run:
            asked, started = len(run.arrived), time.perf_counter()
            subprocess.run(
                [QUIRE, "run", *words], cwd=project, env=env, check=True, capture_output=True
            )
            return Run(started, arrived=run.arrived[asked:])

        ask("Read them.")
        (ledger,) = Path(env["QUIRE_HOME"]).glob("state/sessions/*/*/current.jsonl")
        runs = [ask("--continue", "Go on.") for _ in range(ROUNDS)]
        label = f"Resuming a ledger of {ledger.stat().st_size / 1e6:.0f} MB, s"
    report(label, runs, lambda each: each.arrived[0] - each.started, 2)


if __name__ == "__main__":
    for part in (long_reading, long_building, resume):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
