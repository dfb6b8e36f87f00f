"""Choosing the best sandbox that works on this machine, by a trial of each."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from quire.core.process import Launch, Runner
from quire.core.text import one_line
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path
from quire.workspace.sandbox.rules import SandboxBackend, SandboxRules

_TRIAL_SECONDS = 20


async def best_backend(
    wanted: str, runner: Runner, root: Path
) -> tuple[SandboxBackend | None, list[str]]:
    """Return the best backend that passes a trial run, if any, and why each before it did not."""
    failures: list[str] = []
    for backend in _candidate_backends(wanted, root, failures):
        output = OutputCapture()
        inside = backend.confine(runner, SandboxRules())
        try:
            if await inside.run(Launch(["true"], root, _TRIAL_SECONDS), output) == 0:
                return backend, failures
            failures.append(f"{backend.name} does not work ({one_line(output.text, 200)})")
        except OSError as error:
            failures.append(f"{backend.name} does not start ({error})")
    return None, failures


def _candidate_backends(wanted: str, root: Path, failures: list[str]) -> Iterator[SandboxBackend]:
    usual = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
    names = usual if wanted == "auto" else (wanted,)
    if "off" in names:
        failures.append("sandbox.backend is off")
    if "seatbelt" in names:
        from quire.workspace.sandbox.seatbelt import Seatbelt

        yield Seatbelt()
    if "bubblewrap" in names:
        from quire.workspace.sandbox.bubblewrap import Bubblewrap

        if program := shutil.which("bwrap", path=trusted_search_path(root)):
            yield Bubblewrap(program)
        else:
            failures.append("bubblewrap (bwrap) is not installed")
    if "landlock" in names:
        from quire.workspace.sandbox.landlock import Landlock
        from quire.workspace.sandbox.landlock_exec import abi_version

        if sys.platform == "linux" and (abi := abi_version()):
            yield Landlock(abi, own_network=True)
            yield Landlock(abi, own_network=False)
        else:
            failures.append("this kernel has no Landlock")
