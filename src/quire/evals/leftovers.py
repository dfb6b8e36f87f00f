"""Finding what a run has left running, wherever it has gone.

A command is marked by a variable and, on Linux, by its limit on file locks. That limit has no
effect, and outlasts a new session and an emptied environment.
"""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil
from msgspec.structs import replace

from quire.core.process import Launch
from quire.workspace.reaper import GRACE_SECONDS

_VARIABLE = "QUIRE_EVAL_MARK"
_LOCKS = getattr(psutil, "RLIMIT_LOCKS", None)


class ProcessTag:
    def __init__(self) -> None:
        self._number = 2**40 + secrets.randbits(40)

    def on(self, launch: Launch) -> Launch:
        marking = f'ulimit -S -x {self._number} 2>/dev/null; exec "$@"'
        argv = "bash", "-c", marking, "quire", *launch.argv
        return replace(launch, argv=argv, env={**launch.env, _VARIABLE: str(self._number)})

    def sweep(self, *, patient: bool = False) -> int:
        """Kill and count them. When `patient`, a killed Quire's watchdog first gets its time."""
        deadline = time.monotonic() + (2 * GRACE_SECONDS + 2 if patient else 0)
        while (left := list(self._bearers())) and time.monotonic() < deadline:
            time.sleep(0.05)
        count = len(left)
        for _ in range(20):  # one of them may be starting others
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            left = left and list(self._bearers())
        return count

    def _bearers(self) -> Iterator[psutil.Process]:
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_limited = _LOCKS is not None and process.rlimit(_LOCKS)[0] == self._number
                is_marked = is_limited or process.environ().get(_VARIABLE) == str(self._number)
                if is_marked and process.status() != psutil.STATUS_ZOMBIE:
                    yield process
