"""A program that makes the file operations listed in its argument, and passes over failures."""

import ctypes
import mmap
import os
import stat
import sys
import time

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def write(path, flags, data):
    descriptor = os.open(path, flags | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def remove(path):
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        return os.unlink(path)
    for name in os.listdir(path):
        remove(f"{path}/{name}")
    return os.rmdir(path)


def operate(verb, path, other, number, large):  # noqa: C901
    data = b"%d\n" % number
    match verb:
        case "write":
            write(path, os.O_WRONLY | os.O_TRUNC, data)
        case "write-large":
            write(path, os.O_WRONLY | os.O_TRUNC, data * (large // len(data) + 1))
        case "append":
            write(path, os.O_WRONLY | os.O_APPEND, data)
        case "open":
            write(path, os.O_RDWR, b"")
        case "truncate":
            os.truncate(path, (0, 1, large + 9)[number % 3])
        case "map":
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                memory[0] = number % 256
        case "rename":
            os.rename(path, other)
        case "exchange":
            names = _AT_FDCWD, path.encode(), _AT_FDCWD, other.encode()
            ctypes.CDLL(None).renameat2(*names, _RENAME_EXCHANGE)
        case "link":
            os.link(path, other, follow_symlinks=False)
        case "symlink":
            os.symlink(os.path.abspath(other) if number % 2 else os.path.basename(other), path)
        case "chmod":
            os.chmod(path, (0o700, 0o755, 0o744)[number % 3])
        case "touch":
            os.utime(path)
        case "remove":
            remove(path)
        case "pause":  # so that what is done so far may be settled in mid-command
            time.sleep(0.06)
        case "mkdir":
            os.makedirs(path)


if __name__ == "__main__":
    for step in sys.argv[2:]:
        verb, path, other, number = step.split()
        try:  # noqa: SIM105  (contextlib would double the time to start)
            operate(verb, path, other, int(number), int(sys.argv[1]))
        except (OSError, ValueError):
            pass
