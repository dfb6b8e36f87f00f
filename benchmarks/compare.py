"""Measure how often `quire compare` finds no change between a tree and itself.

Usage: python benchmarks/compare.py [COMPARISONS [BUDGET_SECONDS]]
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """#include <stdio.h>
int main(void) {
    double sum = 0;
    for (int n = 1; n < 40000000; n++) sum += 1.0 / n;
    printf("%.15f\\n", sum);
}
"""


def main(comparisons: int = 60, budget: int = 5) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        project = Path(temporary, "project")
        project.mkdir()
        (project / "sum.c").write_text(PROGRAM)
        env = {"PATH": os.environ["PATH"], "HOME": temporary, "QUIRE_HOME": f"{temporary}/home"}

        def run(*argv: str) -> bytes:
            return subprocess.check_output(argv, cwd=project, env=env)

        run("git", "init", "-q", "-b", "main")
        run("git", "add", ".")
        run("git", "-c", "user.name=B", "-c", "user.email=b@example.org", "commit", "-m", "Add")
        options = "--json", "--budget", str(budget), "--build", "cc -O1 sum.c -o sum"
        command = sys.executable, "-m", "quire", "compare", *options, "./sum"
        reports = [json.loads(run(*command)) for _ in range(comparisons)]
    intervals = [each["speedup"] for each in reports if each["speedup"]["low"]]
    covered = sum(each["low"] <= 1 <= each["high"] for each in intervals)
    margin = statistics.median(math.sqrt(each["high"] / each["low"]) - 1 for each in intervals)
    pairs = statistics.median(each["pairs"] for each in reports)
    print(f"{covered} of {len(intervals)} intervals hold 1")
    print(f"Medians: a margin of {margin:.1%}, from {pairs:g} pairs")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
