"""Telling whether the process that left a file is still at work."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

HEARTBEAT_SECONDS = 1.0

_SILENCE_SECONDS = 120  # above what NFS may cache a file's times


def this_process() -> str:
    return _name(psutil.Process())


def is_alive(owner: str, file: Path, silence: float = _SILENCE_SECONDS) -> bool:
    """A process on another machine counts as alive while it keeps touching its file."""
    if not is_elsewhere(owner):
        return is_alive_here(owner)
    try:
        return time.time() - file.stat().st_mtime < silence
    except OSError:
        return False


async def keep_touching(file: Path) -> None:
    """Show other machines that its owner lives, and show later when it was killed."""
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        with suppress(OSError):
            os.utime(file)


def host_of(owner: str) -> str:
    return owner.rsplit("_", 2)[0]


def is_elsewhere(owner: str) -> bool:
    return host_of(owner) != os.uname().nodename


def is_alive_here(owner: str) -> bool:
    try:
        process = psutil.Process(int(owner.rsplit("_", 2)[1]))
        return _name(process) == owner and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


def _name(process: psutil.Process) -> str:
    """The time from boot to its start tells a process from a later one with its number."""
    started = process.create_time() - psutil.boot_time()
    return f"{os.uname().nodename}_{process.pid}_{started:.1f}"
