"""Stopping every process that a command started. As a script, it does so when Quire dies.

Each command leads a session of its own and has a mark in its environment. Either one finds a
descendant: `timeout` and job control leave the process group but not the session, and a daemon
leaves the session but keeps the mark.

This module imports nothing from Quire, so that the script starts quickly and stays small.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress

MARK = "QUIRE_PROCESS"
STARTED, EXITED, END = b"started", b"exited", b"end\n"
GRACE_SECONDS = 2.0

_CHECK_SECONDS = 1


def sweep(mark: str, sessions: Collection[int]) -> None:
    """Send TERM, then KILL, to processes whose mark has this prefix or that are in the sessions."""
    deadline = time.monotonic() + GRACE_SECONDS
    signalled: set[int] = set()
    while (pids := _find_processes(mark, sessions)) and time.monotonic() < deadline + GRACE_SECONDS:
        late = time.monotonic() > deadline
        for pid in pids if late else pids - signalled:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        signalled |= pids
        time.sleep(0.01)


def _find_processes(mark: str, sessions: Collection[int]) -> set[int]:
    import psutil

    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            belongs = os.getsid(pid) in sessions or process.environ().get(MARK, "").startswith(mark)
            if belongs and process.status() != psutil.STATUS_ZOMBIE:
                found.add(pid)
    return found - {os.getpid()}


def _with_leftovers(ended: set[int]) -> set[int]:
    """Return those of the sessions of ended commands in which processes are left.

    The number of an empty session is free. A process that has it now is somebody else's.
    """
    import psutil

    pids, in_use = psutil.pids(), set()
    for pid in pids:
        with suppress(OSError):
            in_use.add(os.getsid(pid))
    return (ended & in_use).difference(pids)


def main() -> None:
    """Follow Quire's commands until it says `END`, or has gone, and then stop what is left.

    Each other line of standard input has `STARTED` or `EXITED`, and a command's session id.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    mark = sys.argv[1]
    parent = int(sys.argv[2])
    running, ended = set[int](), set[int]()
    checked = time.monotonic()
    # A fork of Quire's process would keep the pipe open, so the parent is watched as well.
    with open(0, "rb", buffering=0) as pipe:
        while os.getppid() == parent:
            if select.select([pipe], [], [], _CHECK_SECONDS)[0]:
                if (line := pipe.readline()) in (b"", END):
                    break
                word, session = line.split()
                running.discard(int(session))
                (running if word == STARTED else ended).add(int(session))
            if ended and time.monotonic() - checked >= _CHECK_SECONDS:
                ended, checked = _with_leftovers(ended), time.monotonic()
    sweep(mark, running | _with_leftovers(ended))


if __name__ == "__main__":
    main()
