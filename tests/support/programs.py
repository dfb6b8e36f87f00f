"""Skipping a test for want of a program, and saying afterwards what to install."""

import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

TABLE = Path(__file__).with_suffix(".txt")

_ROWS = (line.split() for line in TABLE.read_text().splitlines() if line[:1] not in ("", "#"))
_PACKAGES = {program: (debian, conda) for program, debian, conda in _ROWS}
_MISSING = re.compile(r"not installed: (.+)")
# Containers and hardened kernels often forbid the namespaces that these make.
_TRIALS = {
    "unshare": ("unshare", "-rnm", "true"),
    "bwrap": ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"),
}


def need(*programs):
    """Skip the test unless each program is installed and can work here."""
    __tracebackhide__ = True
    unlisted = [program for program in programs if program not in _PACKAGES]
    assert not unlisted, f"Add {unlisted} to {TABLE}, so that CI installs it."
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {' '.join(missing)}")
    for program in programs:
        if program in _TRIALS:
            need_namespaces(*_TRIALS[program])


def need_namespaces(*trial):
    """Skip the test unless this command, which makes namespaces, succeeds."""
    __tracebackhide__ = True
    if not _succeeds(trial):
        pytest.skip(f"this machine does not allow `{' '.join(trial)}`")


def advice(reasons):
    """Return the lines that say what to install, given the reasons for which tests skipped."""
    found = filter(None, map(_MISSING.search, reasons))
    missing = sorted({program for match in found for program in match[1].split()})
    commands = {}
    for program in missing:
        debian, conda = _PACKAGES[program]
        if debian != "-":
            commands.setdefault("sudo apt-get install", []).extend(debian.split(","))
        elif conda != "-":
            commands.setdefault("micromamba install -c conda-forge", []).extend(conda.split(","))
        else:
            commands.setdefault("pip install", []).append(program)
    lines = [f"  {start} {shlex.join(sorted(set(names)))}" for start, names in commands.items()]
    heading = f"Tests were skipped for want of {', '.join(missing)}. Run .ci/run, or:"
    return [heading, *lines] if missing else []


@cache
def _succeeds(command):
    return subprocess.run(command, capture_output=True).returncode == 0
