"""Linux's table of mounts."""

import os
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")


def file_system_of(device: int) -> str:
    """Return the type of the file system on a device, or nothing if the table does not tell."""
    number = b"%d:%d" % (os.major(device), os.minor(device))
    rows = (line.split() for line in MOUNT_TABLE.read_bytes().splitlines())
    return next((os.fsdecode(row[row.index(b"-") + 1]) for row in rows if row[2] == number), "")
