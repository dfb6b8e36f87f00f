"""Measure turns of up to 40,000 steps, and resuming 100 MB.

Name functions of this file, such as `long_reading` or `searching`, to run only those.
`long_building` alone takes over 20 minutes.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from run import QUIRE, ROUNDS, Call, Run, empty_project, home_for, measure, peak_mb, report, serving
from terminal import terminal

SIZES = (200, 2_000, 20_000, 40_000)
SEARCHED = (200, 2_000)
LONGEST = max(SIZES)
RESUMED = 18_000
WINDOW = 32_000
ROOMY = {"turnToolCallBudget": 2 * LONGEST}


def reads_of(project: Path, count: int) -> list[Call]:
    """No file is read twice, so each leaves a hash to remember."""
    names = [f"p{n // 100}/m{n}.py" for n in range(count)]
    for n, name in enumerate(names):
        text = (f"value_{n:04}_{k:04} = compute({k}, scale=1.0e-3)\n" for k in range(100))
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("".join(text))
    return [("read", {"path": name}) for name in names]


def long_turns(name: str, calls: list[Call], project: Path) -> None:
    runs = [measure(project, calls[:size], WINDOW, guardrails=ROOMY) for size in SIZES]
    for size, run in zip(SIZES, runs, strict=True):
        overhead = statistics.median(runs[-1].overheads_ms()[size - 100 : size])
        report(f"{name}: overhead at step {size:,}, ms", [run], lambda _, ms=overhead: ms, 1)
        report(f"{name}: peak memory over {size:,} steps, MB", [run], lambda each: each.peak_mb, 1)
        report("  last answer to exit, s", [run], lambda each: each.ended - each.answered[-1], 2)


def long_reading(project: Path) -> None:
    long_turns("Reads", reads_of(project, LONGEST), project)


def searching(project: Path) -> None:
    """Search for a word that one file holds, for one that all do, and for two out of order."""
    reads = reads_of(project, max(SEARCHED))
    queries = [f"value_{n:04}_0003" for n in range(ROUNDS)]
    queries += [f"compute({n}," for n in range(ROUNDS)]
    queries += [f"scale compute({n}," for n in range(ROUNDS)]
    searches: list[Call] = [("context", {"scope": "recall", "query": each}) for each in queries]
    for size in SEARCHED:
        run = measure(project, reads[:size] + searches, WINDOW, guardrails=ROOMY)
        times = run.overheads_ms()[-len(searches) :]
        rare, common, apart = (statistics.median(times[n * ROUNDS :][:ROUNDS]) for n in range(3))
        print(f"{f'A search of what {size:,} reads left, ms':<52}{rare:8.0f}")
        print(f"{'  if every read matches, ms':<52}{common:8.0f}")
        print(f"{'  if every read matches, but not as a phrase, ms':<52}{apart:8.0f}", flush=True)


def long_building(project: Path) -> None:
    """Each command is sandboxed, and changes a file that must first be saved."""
    (project / "m.py").write_text("value = compute(scale=1.0e-3)\n" * 100)
    commands = (f"cat m.py; echo {n} | tee log" for n in range(LONGEST))
    long_turns("Commands", [("bash", {"command": each}) for each in commands], project)


def long_conversation(project: Path) -> None:
    """The same reads, printed in a terminal."""
    reads = reads_of(project, LONGEST)
    for size in SIZES:
        with (
            serving(reads[:size], run := Run()) as url,
            home_for(url, WINDOW, guardrails=ROOMY) as environment,
            terminal(project, environment) as screen,
        ):
            screen.wait("/help for")
            screen.type("Read them.\r")
            while len(run.answered) - run.summaries <= size and screen.process.poll() is None:
                screen.output.clear()
                screen.read(0.1)
            screen.wait("Done.")
            screen.type("/quit\r")
            screen.wait("--resume")
            run.peak_mb = peak_mb(os.wait4(screen.process.pid, 0)[2])
        report(f"Terminal: peak memory over {size:,} steps, MB", [run], lambda r: r.peak_mb, 1)


def resume(project: Path) -> None:
    """The ledger is that of a real turn, with its evictions and summaries."""
    reads = reads_of(project, RESUMED)
    with serving(reads, run := Run()) as url, home_for(url, WINDOW, guardrails=ROOMY) as env:

        def ask(*words: str) -> Run:
            asked, started = len(run.arrived), time.perf_counter()
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            process = subprocess.Popen([QUIRE, "run", *words], cwd=project, env=env, **quiet)
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0:
                raise SystemExit("A run did not finish, so nothing was measured.")
            return Run(started, peak_mb=peak_mb(usage), arrived=run.arrived[asked:])

        ask("Read them.")
        (ledger,) = Path(env["QUIRE_HOME"]).glob("state/sessions/*/*/current.jsonl")
        runs = [ask("--continue", "Go on.") for _ in range(ROUNDS)]
        label = f"Resuming a ledger of {ledger.stat().st_size / 1e6:.0f} MB, s"
    report(label, runs, lambda each: each.arrived[0] - each.started, 2)
    report("  peak memory, MB", runs, lambda each: each.peak_mb, 1)


if __name__ == "__main__":
    every = (long_reading, searching, long_building, long_conversation, resume)
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        with empty_project() as project:
            parts[name](project)
