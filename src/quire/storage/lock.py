"""One writer for a ledger, on file systems where `flock` fails or binds one node only."""

import fcntl
import os
from pathlib import Path

from quire.core.errors import UsageError

_LINK = "writer"


class WriterLock:
    """Holds `flock` where it works, and a link that names the owner to other machines."""

    def __init__(self, descriptor: int, folder: Path) -> None:
        self._link = folder / _LINK
        host = os.uname().nodename
        alone_here = self._flock(descriptor)
        if self._link.is_symlink():
            their_host, _, pid = self._owner().rpartition(":")
            if their_host != host or not (alone_here or _is_gone(pid)):
                raise self._busy(f" If it has ended, delete {self._link}.")
            self._link.unlink(missing_ok=True)
        try:
            self._link.symlink_to(this_writer())  # atomic on NFS too
        except FileExistsError:
            raise self._busy() from None

    def release(self) -> None:
        """Give up the link. Closing the descriptor gives up the `flock`."""
        self._link.unlink(missing_ok=True)

    def _flock(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._busy() from None
        except OSError:
            return False
        return True

    def _owner(self) -> str:
        try:
            return str(self._link.readlink())
        except OSError:
            return "unknown"

    def _busy(self, advice: str = "") -> UsageError:
        session = self._link.parent.name
        return UsageError(
            f"Session {session} is in use by another Quire (host:process {self._owner()}). "
            f"Wait for it, or work on a copy with `quire session fork {session}`.{advice}"
        )


def this_writer() -> str:
    return f"{os.uname().nodename}:{os.getpid()}"


def may_be_writing(ledger: Path, writer: str) -> bool:
    """Tell whether a writer may still hold a ledger. One on another machine always may."""
    host, _, pid = writer.rpartition(":")
    try:
        if str(ledger.with_name(_LINK).readlink()) != writer:
            return False
        if host != os.uname().nodename:
            return True
        with ledger.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return not _is_gone(pid)
    return False


def _is_gone(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except PermissionError:
        return False
    except (ProcessLookupError, ValueError):
        return True
    return False
