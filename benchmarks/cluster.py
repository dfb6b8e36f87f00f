"""Measure what a check on a node with a `workdir` adds to the queue's own time. It needs root.

The cluster is that of the tests: real sshd and Slurm, in namespaces on this machine.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from run import QUIRE, Call, Run, home_for, serving

FILES = 20_000
CHECKS = 5
EMPTY_JOB = ("ssh", "node-b", "srun", "--nodes=1", "--ntasks=1", "bash", "-lc", "true")


def make_project(project: Path) -> None:
    for number in range(FILES):
        (folder := project / f"src/{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"f{number}.c").write_text(f"int f{number}(void) {{ return {number}; }}\n")
    (project / "Makefile").write_text("test:\n\t@grep -q edited src/0/f0.c && echo 1 passed\n")
    git = "git -c user.name=B -c user.email=b@example.org -c gc.auto=0 -c core.bigFileThreshold=1"
    script = f"git init -q && {git} add . && {git} commit -qm Start"
    subprocess.run(["sh", "-c", script], cwd=project, check=True)


def check_times(lab: Any, project: Path) -> dict[str, list[float]]:
    """Edit one file and check it, there and here by turns. Return the seconds of each check."""
    places = ["hpc", "local"] * (1 + CHECKS)
    edit: Call = "bash", {"command": "echo '// edited' >> src/0/f0.c"}
    calls = [call for at in places for call in (edit, ("verify", {"check": "test", "node": at}))]
    node = {"id": "hpc", "host": "node-b", "workdir": str(lab.folder / "work"), "slurm": {}}
    run = Run()
    with ExitStack() as stack:
        url = lab.within(lambda: stack.enter_context(serving(calls, run, keep_prompts=True)))
        environment = stack.enter_context(home_for(url, fleet={"nodes": [node]}))
        for words in (["doctor"], ["run", "--autonomy", "full-auto", "Check."]):
            (lab.folder / "logins").write_text("")
            command = [*lab.on(cwd=project), str(QUIRE), *words]
            subprocess.run(command, env=environment, capture_output=True, check=False)
    if not run.prompts or run.prompts[-1].count("test passed on hpc") != 1 + CHECKS:
        sys.exit("A check did not pass, so nothing was measured.")
    seconds = [each / 1000 for each in run.overheads_ms()[1 : len(calls) : 2]]
    return {"hpc": seconds[::2], "local": seconds[1::2]}


def median_seconds(lab: Any, *command: str) -> float:
    times = []
    for _ in range(CHECKS):
        started = time.perf_counter()
        subprocess.run([*lab.on(), *command], capture_output=True, check=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    if os.geteuid():
        print("The benchmark of a cluster needs root, and was left out.")
        return
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    opening = import_module("support.lab").open_lab(ssh=True, slurm=True)
    with opening as lab, tempfile.TemporaryDirectory() as folder:
        make_project(project := Path(folder))
        counting = f'[ "$COUNTED" ] || echo >> {lab.folder}/logins; export COUNTED=1'
        (lab.folder / "home/.bashrc").write_text(f'[ -z "$SSH_CLIENT" ] || {{ {counting}; }}\n')
        times = check_times(lab, project)
        logins = len((lab.folder / "logins").read_text()) / (1 + CHECKS)
        queue = median_seconds(lab, *EMPTY_JOB)
        handshake = median_seconds(lab, "ssh", "node-b", "true")
    there, here = (statistics.median(times[place][1:]) for place in ("hpc", "local"))
    print(f"{FILES:,} files, medians of {CHECKS}, load {os.getloadavg()[0]:.1f}")
    print(f"an empty job through ssh      {queue:5.2f} s, of which ssh {handshake:.2f} s")
    print(f"a check on the node           {there:5.2f} s, with {logins:g} connections")
    print(f"added to the queue's own time {there - queue:5.2f} s")
    print(f"the same check here           {here:5.2f} s")
    print(f"the first check on the node   {times['hpc'][0]:5.2f} s")


if __name__ == "__main__":
    main()
