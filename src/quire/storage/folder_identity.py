"""The identity of a folder, which a rename keeps and which no copy or later folder has."""

import fcntl
import os
import struct
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from quire.core.records import Record

_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_SIZE = 256
_STATX_BTIME_OFFSET = 80
_MAX_HANDLE = 128
_FS_IOC_GETVERSION = 0x80087601
_RENUMBERING = ("fuse", "vfat", "exfat", "9p", "cifs", "smb3", "vboxsf", "virtiofs")


class FolderIdentity(Record, frozen=True):
    """A folder's inode, with what tells it from a later folder that is given the same number.

    That is its `birth` time in nanoseconds or, as on NFS, its file `handle`. The `device` counts
    only where there is neither, since its number differs between machines and between boots. The
    inode's `generation` is only a quicker way to see that a folder is still in its place.
    """

    device: int
    inode: int
    birth: int = 0
    handle: str = ""
    generation: int = 0

    def matches(self, other: "FolderIdentity | None") -> bool:
        if other is None or self.inode != other.inode:
            return False
        if not self._is_comparable(other):
            return self.device == other.device
        if self.birth and other.birth:
            return self.birth == other.birth
        return self.handle == other.handle

    def is_at(self, folder: Path) -> bool:
        """Tell whether a path leads to this folder, if possible without loading `ctypes`."""
        if self.generation and _inode_and_generation(folder) == (self.inode, self.generation):
            return True
        return self.matches(identify_folder(folder))

    def may_be_renumbered(self, earlier: "FolderIdentity") -> bool:
        """Tell whether the file system may have given this identity to the `earlier` folder."""
        kind = _file_system_type(self.device)
        # An overlay makes a folder anew, with the same number, when it is first written to.
        if self.inode == earlier.inode and (kind == "overlay" or not self._is_comparable(earlier)):
            return True
        return kind.startswith(_RENUMBERING)

    def _is_comparable(self, other: "FolderIdentity") -> bool:
        """Tell whether both have the same kind of proof. An NFS server and its client do not."""
        return bool(self.birth and other.birth) or len(self.handle) == len(other.handle) > 0


def identify_folder(folder: Path) -> FolderIdentity | None:
    """Return a folder's identity, or None if it cannot be reached."""
    try:
        status = folder.stat()
    except (OSError, ValueError):
        return None
    if sys.platform != "linux":
        birth = int(getattr(status, "st_birthtime", 0) * 1e9)
        return FolderIdentity(status.st_dev, status.st_ino, birth)
    name = os.fsencode(folder)
    _, generation = _inode_and_generation(folder)
    return FolderIdentity(
        status.st_dev, status.st_ino, _birth_time(name), _file_handle(name), generation
    )


def _inode_and_generation(folder: Path) -> tuple[int, int]:
    """Return both numbers, or zeros where the file system does not tell."""
    with suppress(OSError, ValueError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            answer = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
            return os.fstat(descriptor).st_ino, struct.unpack_from("I", answer)[0]
        finally:
            os.close(descriptor)
    return 0, 0


def _birth_time(name: bytes) -> int:
    result = _buffer(bytes(_STATX_SIZE))
    if not _call_libc("statx", _AT_FDCWD, name, 0, _STATX_BTIME, result):
        return 0
    (known,) = struct.unpack_from("I", result)
    seconds, nanoseconds = struct.unpack_from("qI", result, _STATX_BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else 0


def _file_handle(name: bytes) -> str:
    result = _buffer(struct.pack("Ii", _MAX_HANDLE, 0) + bytes(_MAX_HANDLE))
    if not _call_libc("name_to_handle_at", _AT_FDCWD, name, result, _buffer(bytes(8)), 0):
        return ""
    (size,) = struct.unpack_from("I", result)
    return bytes(result)[8 : 8 + size].hex()


def _buffer(content: bytes) -> Any:
    import ctypes

    return ctypes.create_string_buffer(content, len(content))


def _call_libc(name: str, *arguments: object) -> bool:
    """Call a function that an old C library may lack, and tell whether it succeeded."""
    function = getattr(_load_libc(), name, None)
    return function is not None and function(*arguments) == 0


@cache
def _load_libc() -> object:
    import ctypes

    return ctypes.CDLL(None)


def _file_system_type(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n"):
            if line.split(" ")[2:3] == [number]:
                return line.partition(" - ")[2].split(" ")[0]
    return ""
