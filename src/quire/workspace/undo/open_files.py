"""Telling whether a file is still being written."""

import errno
import fcntl
import os
import signal
import stat
import sys
from functools import cache

from quire.workspace.mounts import file_system_of


def is_being_written(path: str) -> bool | None:
    """Tell whether any process has a file open for writing, or None if that cannot be told.

    The kernel grants a read lease only if none has.
    """
    if sys.platform != "linux":
        return None
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return False
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        return False if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) else None
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which, unlike SIGIO, is harmless
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        is_refused = error.errno == errno.EAGAIN
        return True if is_refused and not _leases_need_server(os.fstat(descriptor).st_dev) else None
    finally:
        os.close(descriptor)
    return False


@cache
def _leases_need_server(device: int) -> bool:
    """Tell whether a file system refuses a lease on any file that its server has not delegated."""
    return file_system_of(device) in ("nfs4", "nfs", "cifs", "smb3")
