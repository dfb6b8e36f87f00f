"""Opening SQLite files, also on a file system that has no locks, as some Lustre mounts do."""

import fcntl
import sqlite3
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from quire.core.records import new_id

_STALE_SECONDS = 600


def open_database(
    path: Path, timeout: float = 5, *, read_only: bool = False, shared: bool = False
) -> sqlite3.Connection:
    """Connect to a file. A `shared` connection may be used by several threads, in turn.

    Where the kernel has no locks, SQLite locks by making a folder, which a killed process leaves.
    """
    options = ["mode=ro"] * read_only
    if not has_locks(path.parent):
        options.append("vfs=unix-dotfile")
        with suppress(OSError):
            if time.time() - (lock := Path(f"{path}.lock")).stat().st_mtime > _STALE_SECONDS:
                lock.rmdir()
    address = f"{path.absolute().as_uri()}?{'&'.join(options)}"
    return sqlite3.connect(address, timeout, check_same_thread=not shared, uri=True)


@cache
def has_locks(folder: Path) -> bool:
    """Tell whether files in a folder can be locked. One that cannot be written is taken to."""
    # The test needs a file of its own: closing any descriptor of a database would unlock it.
    trial = folder / f".{new_id()}"
    with suppress(OSError), trial.open("xb") as file:
        trial.unlink()
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
