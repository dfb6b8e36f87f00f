"""Atomic saves and brief locks for shared files, even where `flock` cannot be trusted."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.records import new_id

_ABANDONED_SECONDS = 10
_TIMEOUT_SECONDS = 30


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold a file's lock for a moment. A lock that a crash left behind is taken over.

    The lock is a link, which is made atomically on NFS too. Its text tells one holder from the
    next, so that no two clocks are compared.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = path.with_name(f"{path.name}.lock")
    token = new_id()
    started = time.monotonic()
    first_seen = dict[str, float]()
    while True:
        with suppress(FileExistsError):
            lock.symlink_to(token)
            break
        now = time.monotonic()
        holder = _read_holder(lock)
        if now - started > _TIMEOUT_SECONDS:
            raise QuireError(f"{lock} stays locked. If no Quire is running, delete {lock}*.")
        if holder and now - first_seen.setdefault(holder, now) > _ABANDONED_SECONDS:
            _break_lock(lock, holder)
        time.sleep(min(0.005, 0.001 + (now - started) / 20))
    try:
        yield
    finally:
        if _read_holder(lock) == token:
            lock.unlink()


def _read_holder(lock: Path) -> str | None:
    with suppress(OSError):
        return str(lock.readlink())
    return None


def _break_lock(lock: Path, holder: str) -> None:
    """Remove an abandoned lock, one waiter at a time, so that none removes another's new lock."""
    guard = lock.with_name(f"{lock.name}.{holder}")
    with suppress(FileExistsError):
        guard.mkdir()
        if _read_holder(lock) == holder:
            lock.unlink(missing_ok=True)
        guard.rmdir()


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a loss of power, where the file system can be asked to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def save_atomically(
    path: Path, data: bytes, check: Callable[[Path], object] = Path.stat, *, sync: bool = True
) -> None:
    """Replace a private file, so that a reader finds the old content or the new.

    `check` is given the new file, and may raise to keep the old one. Without `sync`, a power
    cut may leave the file empty, which suits only what is short-lived or can be made again.
    """
    target = path.resolve() if path.is_symlink() else path
    draft = target.with_name(f".{new_id()}")
    try:
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        check(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
