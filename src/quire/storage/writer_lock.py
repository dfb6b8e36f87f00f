"""The lock that gives a file one writer, even where `flock` fails or binds only one node."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from quire.core.errors import UsageError
from quire.storage.owners import is_alive_here, is_elsewhere, this_process

LINK_NAME = "writer"


class LockedError(UsageError):
    """A lock that another process holds. If that is unproven, its link `may_be_stale`."""

    def __init__(self, link: Path, *, may_be_stale: bool) -> None:
        self.link = link
        self.may_be_stale = may_be_stale
        self.owner = _owner(link)
        super().__init__(f"{link.parent} is in use by another Quire (host:process {self.owner}).")


class WriterLock:
    """A file that is open for appending, under `flock` and a link that names its owner.

    The link, beside the file, is for other machines and for file systems without locks.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        link = path.with_name(LINK_NAME)
        with ExitStack() as stack:
            self.descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT * create, 0o600)
            stack.callback(os.close, self.descriptor)
            has_flock = _flock(self.descriptor, link)
            if link.is_symlink():
                owner = _owner(link)
                if is_elsewhere(owner) or (not has_flock and is_alive_here(owner)):
                    raise LockedError(link, may_be_stale=True)
                link.unlink(missing_ok=True)
            try:
                link.symlink_to(this_process(short=True))  # atomic on NFS too
            except FileExistsError:
                raise LockedError(link, may_be_stale=False) from None
            stack.callback(link.unlink, missing_ok=True)
            self.close = stack.pop_all().close


def may_be_writing(path: Path, owner: str) -> bool:
    """Tell whether an owner may still have a file's lock. One on another machine always may."""
    if _owner(path.with_name(LINK_NAME)) != owner:
        return False
    if is_elsewhere(owner):
        return True
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return is_alive_here(owner)
    return False


def _flock(descriptor: int, link: Path) -> bool:
    """Take the kernel's lock, and return False where the file system has none."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LockedError(link, may_be_stale=False) from None
    except OSError:
        return False
    return True


def _owner(link: Path) -> str:
    try:
        return str(link.readlink())
    except OSError:
        return "unknown"
