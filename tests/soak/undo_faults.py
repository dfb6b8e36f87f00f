"""Faults at the steps of saving, undoing and redoing: `python -m soak.undo_faults --runs 2000`.

Each project is first rehearsed without a fault, which lists its steps. Its runs then strike at
the steps whose place in Quire's code has met that fault least often. A failure is printed with the
options that repeat it.
"""

import argparse
import ctypes
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from itertools import count, islice, product
from pathlib import Path

import psutil  # noqa: F401 (so that no child has to import it)
from soak.fault_injection import FAULTS, can_strike
from soak.undo_projects import Project
from soak.undo_trial import PHASES, Trial

import quire.workspace.interception.supervisor  # noqa: F401

_IN_NAMESPACE = "QUIRE_TEST_IN_NAMESPACE"
_SET_CHILD_SUBREAPER = 36
_GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_SYSTEM": os.devnull,
    **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Soak"),
    **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "soak@example.org"),
}


class Soak:
    """The runs and their tally. `scratch` has the folder `disk`, and two small file systems."""

    def __init__(self, scratch, options):
        self._scratch = scratch
        self._options = options
        self._sites = set()
        self._struck = Counter()
        self._outcomes = Counter()
        self.failures = 0

    def run(self):
        options = self._options
        seeds = count(options.seed) if options.project is None else [options.project]
        runs = (run for seed in seeds for run in self._runs_of(seed))
        for _ in islice(runs, options.runs if options.project is None else None):
            pass

    def _runs_of(self, seed):
        """Make a project's runs, and yield after each one in which the fault came."""
        project = Project(seed, self._scratch / "template")
        layout = random.Random(f"disks {seed}").choice(["disk disk", "one one", "one two"])
        disks = [self._scratch / name for name in layout.split()]
        try:
            with Trial(project, *disks) as trial:
                sites = trial.rehearse()
        except Exception:
            self._fail(project, layout, f"--project {seed}", "no fault")
            yield
            return
        self._sites |= {(phase, site) for phase in PHASES for site in sites[phase]}
        for phase, fault in product(self._options.phase, self._options.fault):
            if fault == "full tmpfs" and "disk" in layout:
                continue
            for step in self._choose_steps(seed, phase, fault, sites[phase]):
                trial = Trial(project, *disks)
                try:
                    with trial:
                        outcome = trial.strike(phase, fault, step)
                except Exception:
                    outcome = "FAILED"
                    where = f"--project {seed} --phase {phase} --fault {shlex.quote(fault)}"
                    self._fail(project, layout, f"{where} --step {step}", trial.reports["struck"])
                for site in trial.reports["struck"]:
                    self._struck[phase, fault, site] += 1
                    self._outcomes[outcome] += 1
                if trial.reports["struck"] or outcome == "FAILED":
                    yield

    def _choose_steps(self, seed, phase, fault, sites):
        if self._options.step is not None:
            return [self._options.step]
        steps = [step for step, site in enumerate(sites) if can_strike(fault, site)]
        if self._options.project is not None:
            return steps
        random.Random(f"{seed} {phase} {fault}").shuffle(steps)
        if seed % 3:  # else by chance alone, which favours the steps that are taken most
            steps.sort(key=lambda step: self._struck[phase, fault, sites[step]])
        return steps[:1]

    def _fail(self, project, layout, options, site):
        self.failures += 1
        reason = traceback.format_exc().strip().splitlines()
        shown = reason if self._options.step is not None else reason[-1:]
        print(f"FAILED {options}", f"at {site}, on {layout}", project.calls, *shown, sep="\n  ")
        sys.stdout.flush()

    def print_tally(self):
        runs = Counter()
        for (phase, fault, _), number in self._struck.items():
            runs[phase, fault] += number
        print(f"{'':12}", *(f"{phase:>6}" for phase in PHASES))
        for fault in FAULTS:
            print(f"{fault:12}", *(f"{runs[phase, fault]:6}" for phase in PHASES))
        for outcome, number in self._outcomes.most_common():
            print(f"{number:6} {outcome}")
        missed = self._sites - {(phase, site) for phase, _, site in self._struck}
        print(f"Struck at {len(self._sites) - len(missed)} of {len(self._sites)} kinds of step.")
        for phase, site in sorted(missed) if len(missed) < 10 else ():
            print(f"  not in {phase}: {site}")
        print(f"{runs.total()} runs, {self.failures} failed.")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first project")
    parser.add_argument("--project", type=int, help="strike at every step of this one project")
    parser.add_argument("--phase", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--fault", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--step", type=int)
    return parser.parse_args()


def main():
    options = parse_options()
    if not os.environ.get(_IN_NAMESPACE):
        command = ["unshare", "--map-root-user", "--mount", *sys.orig_argv]
        os.execvpe(command[0], command, {**os.environ, _IN_NAMESPACE: "1"})
    # The commands of a killed Quire become children of this process, which can then wait for them.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.environ.update(_GIT_ENVIRONMENT)
    began = time.monotonic()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        (scratch / "disk").mkdir()
        for disk in (scratch / "one", scratch / "two"):
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        soak = Soak(scratch, options)
        soak.run()
    soak.print_tally()
    print(f"It took {time.monotonic() - began:.0f} s.")
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main())
