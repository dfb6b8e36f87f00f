"""The state of one path at one moment, and how to tell whether two states are the same."""

import errno
import hashlib
import os
import stat
from pathlib import Path
from typing import BinaryIO, Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.core.text import MB
from quire.workspace.undo.attributes import FileAttributes, read_attributes
from quire.workspace.undo.git_files import index_identity, is_index

SMALL = 1 * MB
"""Up to this size a file that the agent wrote is known by its content, and shown in a patch."""

Inode = tuple[int, int]
"""The device and the number of a file."""

Product = Literal["", "compiled", "rebuildable"]
"""Whether a compiler made a file, and whether a build is sure to make it again."""


class FileVersion(Record, frozen=True, gc=False):
    """The state of a path.

    A file is known by its `content`, which is a git object's id, or else by its size and time.
    For one that is `uncopied`, `content` is the code for why.
    """

    kind: Literal["absent", "file", "link", "folder", "pipe", "uncopied"] = "absent"
    content: str = ""
    mode: int = 0
    size: int = 0
    mtime: int = 0
    inode: int = 0
    names: int = 1
    """How many hard links the file has."""
    target: str = ""
    """Where a symbolic link leads."""
    saved: str = ""
    """The name under which the content is saved once anything threatens it."""
    product: Product = ""
    attributes: FileAttributes | None = None
    """None if they are not known, as in a snapshot."""

    @property
    def git_mode(self) -> str:
        return "120000" if self.kind == "link" else "100755" if self.mode & 0o100 else "100644"

    def matches(self, other: "FileVersion") -> bool:
        """Tell whether nothing shows the two to differ."""
        if (self.kind, self.mode) != (other.kind, other.mode):
            return False
        if self.content and other.content:
            return self.content == other.content
        return (self.size, self.mtime) == (other.size, other.mtime)

    def is_same(self, other: "FileVersion") -> bool:
        """Tell whether the two are known to be equal, by content or as one and the same file.

        Content is not enough for a file with several names, since it changes along with the others.
        """
        if self.attributes and other.attributes and self.attributes != other.attributes:
            return False
        is_known_by_content = bool(self.content and other.content) and (
            self.names == other.names == 1
        )
        return self.matches(other) and (is_known_by_content or self.inode == other.inode)


ABSENT = FileVersion()


def status_of(path: str | Path) -> os.stat_result | None:
    """Return the status of a path itself, or None if nothing is there."""
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def version_of(path: str | Path, status: os.stat_result | None) -> FileVersion:
    """Describe a path by its status, without reading it. Sockets and devices count as absent."""
    if status is None:
        return ABSENT
    mode = stat.S_IMODE(status.st_mode)
    match stat.S_IFMT(status.st_mode):
        case stat.S_IFREG:
            identity = status.st_size, status.st_mtime_ns, status.st_ino, status.st_nlink
            attributes = read_attributes(path, status)
            return FileVersion("file", "", mode, *identity, attributes=attributes)
        case stat.S_IFLNK:
            target = os.readlink(path)  # noqa: PTH115
            return FileVersion("link", object_id(os.fsencode(target)), target=target)
        case stat.S_IFDIR:
            return FileVersion("folder", mode=mode, attributes=read_attributes(path, status))
        case stat.S_IFIFO:
            return FileVersion("pipe", mode=mode)
    return ABSENT


def present_version(path: Path, expected: FileVersion = ABSENT) -> FileVersion:
    """Describe a path as it is, reading it only if that is needed to compare it with `expected`."""
    if os.path.realpath(path.parent) != str(path.parent):  # it is some other path
        return ABSENT
    version = version_of(path, status_of(path))
    could_match = version.size == expected.size or not expected.mtime or is_index(str(path))
    if version.kind == "file" and expected.kind == "file" and expected.content and could_match:
        return with_content(path, version)
    return version


def with_content(path: str | Path, version: FileVersion) -> FileVersion:
    """Add a file's content to its version, if it can be read."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            identity = is_index(str(path)) and index_identity(file.read())
            return replace(version, content=identity or file_id(file))
    except OSError:
        return version


def object_hash(size: int) -> "hashlib._Hash":
    """Start the hash by which git names content of this size."""
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def object_id(data: bytes) -> str:
    digest = object_hash(len(data))
    digest.update(data)
    return digest.hexdigest()


def file_id(file: BinaryIO) -> str:
    digest = object_hash(file.seek(0, os.SEEK_END))
    file.seek(0)
    while chunk := file.read(SMALL):
        digest.update(chunk)
    return digest.hexdigest()
