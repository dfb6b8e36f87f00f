"""Count the `squeue` calls that watch many batch jobs. It needs root, for the tests' Slurm."""

import json
import os
import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.lab import join_lab, open_lab
from support.rig import Rig, clean_environment, wait_for
from support.server import calls

JOBS = 200
POLLS = 8


def main() -> None:
    with tempfile.TemporaryDirectory() as name, open_lab(slurm=True) as lab:
        folder = Path(name)
        environment = clean_environment(folder)
        os.environ.clear()
        os.environ.update(environment)
        rig = Rig(folder)
        script = [
            calls("bash", command=f"./sim {n}", node="hpc", background=True) for n in range(JOBS)
        ]
        script.append(calls("jobs", action="wait"))
        nodes = [{"id": "hpc", "slurm": {}}]
        server = join_lab(rig, lab, nodes, script, guardrails={"turnToolCallBudget": 2 * JOBS})
        settings = json.loads(rig.settings_file.read_text())
        settings["fleet"]["nodes"][0]["slurm"]["args"] = ["--hold"]
        settings["targets"][0]["capabilities"] = {"contextWindow": 1_000_000}
        rig.configure(**settings)
        (log := folder / "calls").touch()
        (counter := folder / "bin/squeue").parent.mkdir()
        counter.write_text(f'#!/bin/sh\ndate +%s.%N >> {log}\nexec {shutil.which("squeue")} "$@"\n')
        counter.chmod(0o755)
        counting = os.environ | {"PATH": f"{counter.parent}:{os.environ['PATH']}"}
        with rig.start("run", "Run the sweep.", env=counting) as quire:
            try:
                wait_for(lambda: len(server.requests) > JOBS)
                before = len(log.read_text().split())
                cpu = sum(psutil.Process(quire.pid).cpu_times()[:2])
                while len(times := log.read_text().split()[before:]) <= POLLS:
                    time.sleep(1)
                cpu = sum(psutil.Process(quire.pid).cpu_times()[:2]) - cpu
            finally:
                quire.kill()
        gaps = ", ".join(f"{b - a:.0f}" for a, b in pairwise(map(float, times)))
        print(f"{len(lab.jobs)} jobs queued; seconds between squeue calls: {gaps}")
        print(f"Quire's CPU a poll: {1000 * cpu / len(times):.0f} ms")
        print(f"model requests while waiting: {len(server.requests) - JOBS - 1}")
        server.close()


if __name__ == "__main__":
    main()
