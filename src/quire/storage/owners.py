"""The owner of a lock, log or slot: a process, named so that others can tell whether it lives.

A name is `HOST_PID_STARTED`, where the seconds from boot to the process's start tell it from a
later one with the same number. Beside a `flock`, which the kernel ends with its holder, the short
form `HOST:PID` is enough.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from quire.core.patterns import lazy_pattern

HEARTBEAT_SECONDS = 1.0

_SILENCE_SECONDS = 120  # above what NFS may cache a file's times
_NAME = lazy_pattern(r"(.*)(?::(\d+)|_(\d+)_([-.\d]+))")


def this_process(*, short: bool = False) -> str:
    """Return the name of this process as an owner."""
    host = os.uname().nodename
    pid = os.getpid()
    return f"{host}:{pid}" if short else f"{host}_{pid}_{_start_time(pid)}"


def host_of(owner: str) -> str:
    return _parse(owner)[0]


def is_elsewhere(owner: str) -> bool:
    return host_of(owner) != os.uname().nodename


def is_alive_here(owner: str) -> bool:
    """Tell whether an owner on this machine is still running."""
    _, pid, started = _parse(owner)
    actual = _start_time(pid) if pid else None
    return actual is not None and started in (None, actual)


def is_alive(owner: str, file: Path, silence: float = _SILENCE_SECONDS) -> bool:
    """Tell whether an owner is still running. One on another machine must keep touching `file`."""
    if not is_elsewhere(owner):
        return is_alive_here(owner)
    try:
        return time.time() - file.stat().st_mtime < silence
    except OSError:
        return False


async def keep_touching(file: Path) -> None:
    """Touch a file every second, to show other machines that its owner lives, and until when."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        with suppress(OSError):
            os.utime(file)


def _parse(owner: str) -> tuple[str, int | None, str | None]:
    """Return the host, process number and start time in a name, as far as it has them."""
    if match := _NAME.fullmatch(owner):
        return match[1], int(match[2] or match[3]), match[4]
    return owner, None, None


def _start_time(pid: int) -> str | None:
    """Return the seconds from boot to the start of a process, or None if it has ended."""
    import psutil

    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.1f}"
    return None
