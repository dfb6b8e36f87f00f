"""What a file has besides its content and mode: its group, access list and extended attributes."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from quire.core.records import Record

_KEPT = ("user.", "system.")  # the other kinds are the system's to give, as SELinux's labels are


class FileAttributes(Record, frozen=True, gc=False):
    """A file's or a folder's group, and its extended attributes by name, access lists included."""

    group: int
    extended: tuple[tuple[str, bytes], ...] = ()


def read_attributes(path: str | Path, status: os.stat_result) -> FileAttributes:
    """Return a path's attributes, less any that cannot be read."""
    found = []
    if sys.platform == "linux":
        with suppress(OSError):
            for name in sorted(os.listxattr(path, follow_symlinks=False)):
                if name.startswith(_KEPT):
                    found.append((name, os.getxattr(path, name, follow_symlinks=False)))
    return FileAttributes(status.st_gid, tuple(found))


def write_attributes(path: Path, wanted: FileAttributes) -> None:
    """Give a path these attributes and no others, as far as its owner may. Its mode may change."""
    present = read_attributes(path, path.lstat())
    if present.group != wanted.group:
        with suppress(OSError):
            os.chown(path, -1, wanted.group)
    if sys.platform == "linux":
        for name in dict(present.extended).keys() - dict(wanted.extended).keys():
            with suppress(OSError):
                os.removexattr(path, name)
        # The access list comes last, since it may take away the right to set the others.
        for name, value in sorted(set(wanted.extended) - set(present.extended), reverse=True):
            with suppress(OSError):
                os.setxattr(path, name, value)
