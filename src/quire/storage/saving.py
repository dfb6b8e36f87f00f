"""Changing a file that several Quires share, on file systems where `flock` cannot be trusted."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.records import new_id

_ABANDONED_SECONDS = 10
_PATIENCE_SECONDS = 30


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep others out for a moment. A lock that a crash left is taken over.

    The lock is a link, which is made atomically on NFS too. Its text tells one holder from the
    next, so that no two clocks are compared.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock, own = path.with_name(f"{path.name}.lock"), new_id()
    began, first_seen = time.monotonic(), dict[str, float]()
    while True:
        with suppress(FileExistsError):
            lock.symlink_to(own)
            break
        now, holder = time.monotonic(), _holder(lock)
        if now - began > _PATIENCE_SECONDS:
            raise QuireError(f"{lock} stays locked. If no Quire is running, delete {lock}*.")
        if holder and now - first_seen.setdefault(holder, now) > _ABANDONED_SECONDS:
            _take_from(lock, holder)
        time.sleep(0.005)
    try:
        yield
    finally:
        if _holder(lock) == own:
            lock.unlink()


def _holder(lock: Path) -> str | None:
    with suppress(OSError):
        return str(lock.readlink())
    return None


def _take_from(lock: Path, holder: str) -> None:
    """Only one waiter may, or a second would remove the lock that the first has just made."""
    turn = lock.with_name(f"{lock.name}.{holder}")
    with suppress(FileExistsError):
        turn.mkdir()
        if _holder(lock) == holder:
            lock.unlink(missing_ok=True)
        turn.rmdir()


def save(
    path: Path, data: bytes, check: Callable[[Path], object] = Path.stat, *, sync: bool = True
) -> None:
    """Replace a private file, so that a reader finds the old content or the new.

    `check` is given the new file, and may raise to keep the old one. Without `sync`, a power
    cut may leave the file empty, which suits only what is short-lived or can be made again.
    """
    target = path.resolve()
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
