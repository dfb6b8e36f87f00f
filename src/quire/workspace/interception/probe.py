"""Finding out, by a trial, whether a command's writes can be intercepted here."""

import errno
from functools import partial
from pathlib import Path

from quire.core.errors import describe_error
from quire.core.process import Launch, Runner
from quire.core.text import one_line
from quire.workspace.capture import OutputCapture
from quire.workspace.interception.operations import Operation
from quire.workspace.interception.seccomp import unsupported_reason
from quire.workspace.interception.supervisor import Unobserved, start_supervised

_TRIAL_SECONDS = 20
_FULL_FOLDER = str(Path(__file__).resolve().parent)
"""The trial asks to remove it, which cannot succeed."""


class _Trial(Unobserved):
    """A `WriteObserver` that only takes notes."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.failure = ""

    def before(self, operation: Operation) -> None:
        self.paths.append(operation.path)

    def report_failure(self, error: Exception) -> None:
        self.failure = describe_error(error)


async def interception_fault(runner: Runner, cwd: Path, *, has_set_up: bool) -> str | None:
    """Say why the writes of a runner's commands cannot be intercepted, if so."""
    if reason := unsupported_reason():
        return reason
    trial = _Trial()
    output = OutputCapture()
    start_with = partial(start_supervised, observer=trial, has_set_up=has_set_up)
    launch = Launch(["rmdir", _FULL_FOLDER], cwd, _TRIAL_SECONDS, start_with=start_with)
    try:
        await runner.run(launch, output)
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "another program already intercepts Quire's own system calls"
        return (
            f"seccomp user notification, of Linux 5.5, is not to be had ({describe_error(error)})"
        )
    if _FULL_FOLDER in trial.paths and not trial.failure:
        return None
    return f"a trial failed ({trial.failure or one_line(output.text, 200)})"
