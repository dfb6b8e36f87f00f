"""What undo must know of the files in a `.git` folder."""

import hashlib
import re
import struct

_REPOSITORY = re.compile(r"(?:^|.*?/)\.git(?=/|$)", re.DOTALL)
_INNER = r"(?:^|/)\.git/(?:(?:modules|worktrees)/.+?/)?"
_INDEX = re.compile(rf"{_INNER}index$", re.DOTALL)
_OBJECTS = re.compile(rf"{_INNER}(?:lfs/)?objects(?:/(?!info/alternates)|$)", re.DOTALL)
_HEAD_LOG = re.compile(rf"{_INNER}logs/HEAD$", re.DOTALL)
_GIT_FOLDER = re.compile(rf"(.*?{_INNER})(?:logs/HEAD$|(?:lfs/)?objects(?:/|$))", re.DOTALL)

_ENTRY_BYTES = 62
_HAS_MORE_FLAGS = 0x40


def repository_of(path: str) -> str | None:
    """Return the `.git` folder that a path is, or is in."""
    found = _REPOSITORY.match(path) if ".git" in path else None
    return found[0] if found else None


def git_folder_of(path: str) -> str | None:
    """Return the folder with the `HEAD` to which an object or a reflog belongs."""
    found = _GIT_FOLDER.match(path) if ".git/" in path else None
    return found[1].rstrip("/") if found else None


def is_index(path: str) -> bool:
    return path.endswith("index") and bool(_INDEX.search(path))


def is_object(path: str) -> bool:
    """Tell whether a path is among a repository's objects, which a later commit may need."""
    return "objects" in path and bool(_OBJECTS.search(path))


def is_head_log(path: str) -> bool:
    """Tell whether a path is the reflog of `HEAD`, which keeps an undone commit from collection."""
    return bool(_HEAD_LOG.search(path))


def index_identity(data: bytes) -> str | None:
    """Return a hash of what an index has staged, which a refresh of its times does not change.

    There is none for a split index, or one that is not understood. See `man gitformat-index`.
    """
    digest = hashlib.sha1(usedforsecurity=False)
    try:
        signature, version, count = struct.unpack_from(">4sII", data)
        at = 12
        for _ in range(count):
            name = at + _ENTRY_BYTES + (2 if data[at + 60] & _HAS_MORE_FLAGS else 0)
            while version == 4 and data[name] & 0x80:  # the length of the prefix to drop
                name += 1
            end = data.index(0, name + (version == 4))
            digest.update(data[at + 24 : at + 28] + data[at + 40 : end + 1])
            at = end + 1 if version == 4 else at + ((end - at + 8) & ~7)
    except (struct.error, IndexError, ValueError):
        return None
    # A checksum or an extension must follow, or else the ids were longer than SHA-1's.
    extension = data[at : at + 4]
    is_whole = at + 20 == len(data) or (extension.isalpha() and extension != b"link")
    return digest.hexdigest() if signature == b"DIRC" and is_whole else None
