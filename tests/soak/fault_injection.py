"""Faults at a chosen one of this process's own calls that change a file. Quire has no hook for it.

Each such call is a *step*. An audit hook confirms that none goes uncounted.
"""

import builtins
import errno
import io
import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

FAULTS = ("kill", "ENOSPC", "full tmpfs", "torn write", "torn save", "power cut")
SURVIVABLE = ("ENOSPC", "full tmpfs")
BALLAST = "ballast"

_NEED_ROOM = ("open", "write", "fsync", "link", "symlink", "mkdir", "mkfifo", "rename", "replace")
_CALLS = (*_NEED_ROOM, "unlink", "remove", "rmdir", "chmod", "utime", "truncate", "ftruncate")
_AUDITED = {f"os.{name}" for name in (*_CALLS, "chown", "setxattr", "removexattr")}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def can_strike(fault, site):
    """Tell whether a fault can come at a step. A deletion, for one, needs no room."""
    call = site.split()[0]
    return {"ENOSPC": call in _NEED_ROOM, "torn write": call == "write"}.get(fault, True)


class FaultInjector:
    """A counter of the steps under some `folders`, which strikes with `fault` at number `step`.

    It is installed for good, so it belongs in a forked child. `report` is told of every step's
    site, and of what a fault did.
    """

    def __init__(self, folders, home, fault, step, chance, report):
        self._folders = tuple(map(str, folders))
        self._home = str(home)
        self._fault = fault
        self._step = step
        self._chance = chance
        self._report = report
        self._count = 0
        self._is_active = True
        self._failures_left = 0
        self._synced_content = {}
        """What the disk holds of each file that has been written since it was last synced."""
        self._unsynced_names = set()
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._real = {name: getattr(os, name) for name in _CALLS}
        self._real_open = io.open

    def install(self):
        for name in _CALLS:
            setattr(os, name, partial(self._call, name))
        io.open = builtins.open = self._open
        sys.addaudithook(self._audit)

    def clear(self):
        """End the fault, and count no more."""
        self._is_active = False

    def _open(self, file, mode="r", buffering=-1, encoding=None, errors=None, newline=None):
        if set(mode).isdisjoint("wax+") or not self._is_watched(file):
            return self._real_open(file, mode, buffering, encoding, errors, newline)
        self._thread.is_opening = True
        try:
            raw = _SteppingFile(file, mode.replace("t", ""), opener=partial(os.open, mode=0o666))
        finally:
            self._thread.is_opening = False
        buffered = io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)
        return buffered if "b" in mode else io.TextIOWrapper(buffered, encoding, errors, newline)

    def _is_watched(self, target):
        if not self._is_active or getattr(self._thread, "is_in_step", False):
            return False
        path = _path_of(target)
        return path.startswith(self._folders) or not (isinstance(target, int) or path[:1] == "/")

    def _audit(self, event, arguments):
        is_opening = getattr(self._thread, "is_opening", False)
        is_write = event == "open" and arguments[2] & _WRITE_FLAGS and not is_opening
        if (is_write or event in _AUDITED) and self._is_watched(arguments[0]):
            self._report("uncounted", f"{event} {arguments[0]}")

    def _call(self, name, *arguments, **options):
        real = partial(self._real[name], *arguments, **options)
        target = arguments[name == "symlink"]
        if not self._is_watched(target) or (name == "open" and not arguments[1] & _WRITE_FLAGS):
            return real()
        with self._lock:
            self._thread.is_in_step = True
            try:
                return self._take_step(name, real, arguments)
            finally:
                self._thread.is_in_step = False

    def _take_step(self, name, real, arguments):
        site = f"{name} in {_callers()}"
        self._report("step", site)
        self._count += 1
        is_due = self._fault and self._count > self._step and can_strike(self._fault, site)
        if is_due:
            self._step = float("inf")
            self._report("struck", site)
            return self._strike(name, real, arguments)
        if self._failures_left and _needs_room(name, arguments):
            self._failures_left -= 1
            raise _no_space()
        return self._perform(name, real, arguments)

    def _strike(self, name, real, arguments):
        if self._fault == "full tmpfs":
            for folder in self._chance.choice([self._folders, self._folders[-1:]]):
                _fill(Path(folder).parent)
            return real()
        if self._fault == "ENOSPC":
            self._failures_left = self._chance.choice([1, 2, 5, 10**9, 10**9])
            if name == "write" and len(arguments[1]) > 1 and self._chance.random() < 0.5:
                return self._write_part(*arguments)
            self._failures_left -= 1
            raise _no_space()
        if self._fault == "torn write":
            self._write_part(*arguments)
        elif self._chance.random() < 0.5:  # just after the step, and not just before it
            with suppress(OSError):
                self._perform(name, real, arguments)
        if self._fault == "power cut":
            self._lose_unsynced()
        return os.kill(os.getpid(), signal.SIGKILL)

    def _write_part(self, descriptor, data):
        """Write up to some byte. The end of a line, with or without its newline, is likelier."""
        data = bytes(data)
        ends = [at for at in (data.find(b"\n"), data.find(b"\n") + 1) if 0 < at < len(data)]
        anywhere = self._chance.randrange(1, max(2, len(data)))
        return os.write(descriptor, data[: self._chance.choice([anywhere, anywhere, *ends])])

    def _perform(self, name, real, arguments):
        """Make a call, and keep track of what a loss of power would take back."""
        if self._fault != "power cut":
            return real()
        path = _path_of(arguments[0])
        if name in ("write", "ftruncate") and _inode(path) not in self._synced_content:
            self._synced_content[_inode(path)] = Path(path).read_bytes()
        elif name == "fsync":
            self._synced_content.pop(_inode(path), None)
            self._unsynced_names = {n for n in self._unsynced_names if os.path.dirname(n) != path}
        elif name == "open" and not os.path.lexists(path):
            descriptor = real()
            self._synced_content.pop(_inode(path), None)  # its number may have been another's
            self._unsynced_names |= {path} if path.startswith(self._home) else set()
            return descriptor
        return real()

    def _lose_unsynced(self):
        """Take back the data that was not synced, and the store's new files in unsynced folders.

        Links, renames and deletions stay, as a journal keeps them in order. So does all that
        commands wrote, which is the worst case for undo.
        """
        for path in sorted(self._unsynced_names):
            if self._chance.random() < 0.5:
                Path(path).unlink(missing_ok=True)
        for path in sorted(each for top in self._folders for each in Path(top).rglob("*")):
            with suppress(FileNotFoundError):  # the command is still running
                if stat.S_ISREG(path.lstat().st_mode) and _inode(path) in self._synced_content:
                    synced = self._synced_content[_inode(path)]
                    present = path.read_bytes()
                    if present.startswith(synced) and self._chance.random() < 0.3:
                        synced = present[: self._chance.randint(len(synced), len(present))]
                    path.write_bytes(synced)
                    self._report("unsynced", str(path))


class _SteppingFile(io.FileIO):
    """A file whose writes go through `os`, where they are counted."""

    def write(self, data):
        return os.write(self.fileno(), data)

    def truncate(self, size=None):
        os.ftruncate(self.fileno(), size := self.tell() if size is None else size)
        return size


def _needs_room(name, arguments):
    if name in ("open", "mkdir"):
        return not os.path.lexists(arguments[0])
    return name in _NEED_ROOM


def _no_space():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _fill(disk):
    room = os.statvfs(disk)
    with suppress(OSError), open(disk / BALLAST, "xb") as file:
        os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize)


def _path_of(target):
    if isinstance(target, int):
        return os.readlink(f"/proc/self/fd/{target}")
    return os.fsdecode(target)


def _inode(path):
    status = os.lstat(path)
    return status.st_dev, status.st_ino


def _callers():
    """Name the three innermost of Quire's functions that are running, with the line of the last."""
    frames = []
    frame = sys._getframe()
    while frame:
        frames += [frame] if frame.f_globals["__name__"].startswith("quire.") else []
        frame = frame.f_back
    names = " < ".join(each.f_code.co_name for each in frames[:3])
    return f"{names}, line {frames[0].f_lineno}" if frames else "a library"
