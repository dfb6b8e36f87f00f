"""Resolving, opening and replacing a project's files, without hanging on a pipe or losing data."""

import errno
import hashlib
import os
import re
import stat
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from quire.core.errors import ToolError, UsageError
from quire.core.paths import as_path
from quire.core.records import map_strings, new_id
from quire.core.text import MB
from quire.settings.paths import PROJECT_FOLDER

MAX_WHOLE_FILE = 20 * MB
"""Up to this size a file is hashed, counted or edited as a whole."""

MAX_EXPANSION = 2_000
_MAX_RECURSION = 100

_SPECIAL_FILE_ADVICE = {
    stat.S_IFDIR: "a folder. Use ls",
    stat.S_IFIFO: "a named pipe, which would block. Use bash with a timeout",
    stat.S_IFSOCK: "a socket, not a file",
}


def real_path(path: Path) -> Path:
    """Follow links. Unlike `Path.resolve`, this does not raise on a loop."""
    return as_path(os.path.realpath(path))


class RealPaths(dict[str, str]):
    """The real location of each absolute path that is looked up. A folder is examined only once."""

    def __missing__(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        is_plain = folder and name not in ("", ".", "..") and folder.count("/") < _MAX_RECURSION
        real = f"{self[folder].rstrip('/')}/{name}" if is_plain else path
        if not is_plain or os.path.islink(real):  # noqa: PTH114
            real = os.path.realpath(real)
        return self.setdefault(path, real)

    def is_real(self, path: str) -> bool:
        return self[path] == path


def resolve(root: Path, path: str) -> Path:
    """Return the real location of a path as a model wrote it, with links followed."""
    try:
        return as_path(os.path.realpath(os.path.join(root, os.path.expanduser(path))))  # noqa: PTH111, PTH118
    except ValueError:
        raise ToolError(f"{path!r} is not a possible path.") from None


def resolve_entry(root: Path, path: str) -> Path:
    """Return the real location of a path, but of a link itself where it ends in one."""
    folder, name = os.path.split(path.rstrip("/") or path)
    return resolve(root, path) if name in ("", "~", "..") else resolve(root, folder) / name


def paths_in_arguments(root: Path, arguments: object) -> list[Path]:
    """Return the real location of each string in a call's arguments, read as a path or file URL."""
    paths: list[Path] = []

    def note(text: str) -> str:
        spellings = [text]
        if text.startswith("file://"):
            from urllib.parse import unquote

            path = text.removeprefix("file://localhost").removeprefix("file://")
            spellings = [path, unquote(path)]
        with suppress(ToolError, OSError):  # then it is no path
            paths.extend(resolve(root, each) for each in spellings)
        return text

    map_strings(arguments, note)
    return list(dict.fromkeys(paths))


def expand_glob(root: Path, pattern: str) -> list[tuple[Path, Path]]:
    """Return what a shell's glob names, or would create: each entry, and where it leads."""
    from glob import iglob

    unescaped = re.sub(r"\[([*?[])\]", r"\1", pattern)
    found = iglob(os.path.expanduser(pattern), root_dir=root)  # noqa: PTH111, PTH207
    names = list(islice(found, MAX_EXPANSION)) or [unescaped]
    return [(resolve_entry(root, name), resolve(root, name)) for name in names]


def display_path(root: Path, path: Path) -> str:
    """Return a short name for a file: relative to the project if it is inside."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file for reading, and refuse anything else at once."""
    kind = stat.S_IFMT(path.stat().st_mode)
    if kind != stat.S_IFREG:
        raise ToolError(f"{path} is {_SPECIAL_FILE_ADVICE.get(kind, 'a device, not a file')}.")
    return path.open("rb")


def digest(data: bytes) -> str:
    """Return a short hash of some content."""
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(file: BinaryIO) -> str:
    """Identify a file's content: by its hash, or by size and time if it is too large to hash."""
    status = os.fstat(file.fileno())
    if status.st_size > MAX_WHOLE_FILE:
        return f"{status.st_size}@{status.st_mtime_ns}"
    file.seek(0)
    return digest(file.read(status.st_size or MAX_WHOLE_FILE))  # files in /proc have no size


def replace_content(path: Path, data: bytes) -> None:
    """Create or overwrite the file at a resolved path. A full disk leaves the old content."""
    import shutil

    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    # A new inode would break hard links and change the owner.
    is_shared = old and (old.st_nlink > 1 or old.st_uid != os.geteuid())
    if old and (is_shared or not os.access(path.parent, os.W_OK)):
        return _overwrite(path, data, old.st_size)
    draft = path.with_name(_draft_prefix(path) + new_id())
    try:
        with draft.open("xb") as file:
            if old:
                shutil.copystat(path, draft)  # before the content, which may be private
            file.write(data)
        if old and old.st_gid != draft.stat().st_gid:
            return _overwrite(path, data, old.st_size)
        os.utime(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return None


def remove_drafts(path: Path) -> None:
    """Delete what `replace_content` left beside a file when its process was killed."""
    with suppress(OSError):
        for draft in path.parent.glob(f"{_draft_prefix(path)}*"):
            draft.unlink()


def _draft_prefix(path: Path) -> str:
    return f".quire-{digest(os.fsencode(path.name))}-"


def _overwrite(path: Path, data: bytes, old_size: int) -> None:
    """Write the part that needs new space first, so that running out of it harms nothing."""
    try:
        with path.open("ab") as file:
            file.write(data[old_size:])
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        file.write(data[:old_size])
        file.truncate(len(data))


def store_blob(folder: Path, data: bytes, suffix: str) -> Path:
    """Save data under a name made from its content."""
    path = folder / (digest(data) + suffix)
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_content(path, data)
    return path


def create_quire_folder(root: Path, name: str, *, is_ignored: bool = False) -> Path:
    """Create a folder in `.quire`, refusing a link that would send its writes elsewhere."""
    folder = root / PROJECT_FOLDER / name
    if real_path(folder) != folder or any(map(Path.is_symlink, folder.glob("*"))):
        raise UsageError(f"{folder} is a link, or has one. Remove that.")
    folder.mkdir(parents=True, exist_ok=True)
    if is_ignored:
        (folder / ".gitignore").write_text("*\n")
    return folder
