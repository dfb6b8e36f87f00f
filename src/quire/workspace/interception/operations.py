"""Turning a paused system call into what it will do to which real paths."""

import errno
import os
import re
import struct
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from quire.workspace.interception.seccomp import WRITE_FLAGS, PausedCall
from quire.workspace.interception.syscalls import Operand

Action = Literal[
    "read",  # of which only a guard hears
    "write",
    "update",  # an open for both reading and writing, which often only reads
    "append",
    "stop_appending",
    "create",  # which leaves alone what is there
    "unlink",
    "metadata",
    "link",
    "rename",
    "rename_to_new",
    "exchange",
]

_INT_BITS = 2**32 - 1
_AT_FDCWD = -100 & _INT_BITS
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_RESOLVE_IN_ROOT = 0x10
_USUAL_PATH, _PATH_MAX = 256, 4096
_MAX_LINKS = 40
_OWN_PROCESS = re.compile(r"/+(?:proc/+(?:thread-)?self|dev(?=/+fd/))(/.*)", re.DOTALL)
_DESCRIPTORS = re.compile(r"/proc/+\d+/+(?:task/+\d+/+)?fd/*$")
# These say nothing of the call, which may well succeed.
_OWN_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Operation(NamedTuple):
    """A change that a thread is about to make. A link or a rename has a `destination`."""

    action: Action
    path: str
    destination: str = ""
    thread: int = 0


class CallGuard(Protocol):
    """Whoever may refuse a command's calls. It is called from the supervisor's thread."""

    pauses_reads: bool
    refusals: list[str]

    def check(self, operation: Operation) -> None:
        """Raise the `OSError` with which a call must fail, if it must."""


def decode(call: PausedCall, *, reads: bool = False) -> Operation | None:
    """Return what a call will do, or None if it changes no file and is not one of the `reads`.

    Raise `OSError` if that cannot be told, as when the caller's memory cannot be read.
    """
    syscall = call.syscall
    flags = 0 if syscall.flags is None else call.arguments[syscall.flags]
    first, *others = syscall.operands
    is_rooted = False
    if syscall.kind == "openat2":
        how = read_memory(call.thread, flags, 24).ljust(24, b"\0")
        flags, _, resolve = struct.unpack("=QQQ", how)
        is_rooted = bool(resolve & _RESOLVE_IN_ROOT)
    action = _action(syscall.kind, flags)
    if not action or (action == "read" and not reads):
        return None
    if action == "metadata" and flags & _AT_SYMLINK_NOFOLLOW:
        first = first._replace(follows_links=False)
    elif action == "link" and flags & _AT_SYMLINK_FOLLOW:
        first = first._replace(follows_links=True)
    path = _locate(call, first, is_rooted)
    if not others:
        return Operation(action, path, "", call.thread) if path else None
    if not (destination := _locate(call, others[0], is_rooted)):
        return None
    if action == "link" and not path:  # a file that had no name gets one
        return Operation("create", destination, "", call.thread)
    return Operation(action, path, destination, call.thread) if path else None


def _action(kind: str, flags: int) -> Action | None:
    match kind:
        case "open" | "openat2":
            return _open_action(flags)
        case "rename" if flags & _RENAME_EXCHANGE:
            return "exchange"
        case "rename" if flags & _RENAME_NOREPLACE:
            return "rename_to_new"
        case "set_flags":
            return "stop_appending"
        case "write" | "unlink" | "create" | "metadata" | "link" | "rename":
            return kind
    raise AssertionError(kind)


def _open_action(flags: int) -> Action | None:
    if flags & (os.O_DIRECTORY | os.O_PATH):  # as with O_TMPFILE
        return None
    if not flags & WRITE_FLAGS:
        return "read"
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    if is_exclusive or flags & WRITE_FLAGS == os.O_CREAT:
        return "create"
    if flags & os.O_TRUNC:
        return "write"
    if flags & os.O_RDWR:  # which can be mapped, even if it appends
        return "update"
    return "append" if flags & os.O_APPEND else "write"


def _locate(call: PausedCall, operand: Operand, is_rooted: bool) -> str:
    """Return the real path that an operand names, or nothing if the call is bound to fail."""
    process = f"/proc/{call.thread}"
    address = 0 if operand.path is None else call.arguments[operand.path]
    name = _read_name(call.thread, address)
    if name == os.devnull:
        return ""
    start = f"{process}/cwd"
    if operand.descriptor is not None:
        number = call.arguments[operand.descriptor] & _INT_BITS
        start = start if number == _AT_FDCWD else f"{process}/fd/{number}"
    try:
        if not name:
            return _follow(process, start, follows_links=True) if "/fd/" in start else ""
        path = f"{start}/{name}" if is_rooted else _join(process, start, name)
        if _is_futile(call.syscall.kind, path):
            return ""
        return _follow(process, path, operand.follows_links)
    except OSError as error:
        if error.errno in _OWN_FAULTS:
            raise
        return ""


def _read_name(thread: int, address: int) -> str:
    start = read_memory(thread, address, _USUAL_PATH)
    data = start if b"\0" in start else read_memory(thread, address, _PATH_MAX)
    return os.fsdecode(data.partition(b"\0")[0])


def _is_futile(kind: str, path: str) -> bool:
    """Tell whether a call removes what is absent or makes what exists, as many in a build do."""
    if kind not in ("unlink", "create"):
        return False
    try:
        os.lstat(path)
    except FileNotFoundError:
        return kind == "unlink"
    return kind == "create"


def _join(process: str, start: str, name: str) -> str:
    """Return a path that leads Quire to where `name` leads the process."""
    if not name.startswith("/"):
        return f"{start}/{name}"
    own = ("proc/" in name or "/fd/" in name) and _OWN_PROCESS.fullmatch(name)
    return process + own[1] if own else f"{process}/root{name}"


def _follow(process: str, path: str, follows_links: bool) -> str:
    for _ in range(_MAX_LINKS):
        folder, _, name = path.rstrip("/").rpartition("/")
        if name in (".", ".."):
            return _real_folder(process, path)
        try:
            target = os.readlink(path.rstrip("/")) if follows_links else ""  # noqa: PTH115
        except OSError:
            target = ""
        if not target:
            real = _real_folder(process, folder)
            return real and f"{real.rstrip('/')}/{name}"
        if _DESCRIPTORS.search(folder) and (target.endswith(" (deleted)") or target[0] != "/"):
            return ""
        path = _join(process, folder, target)
    return ""


def _real_folder(process: str, folder: str) -> str:
    """Return Quire's own path of a folder, which a container may have mounted elsewhere."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        path = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
        status = os.fstat(descriptor)
        if _is_same(path, status):
            return path
        if path.startswith(("/dev", "/proc")):  # a sandbox has its own
            return ""
        return next((each for each in _remounted(process, path) if _is_same(each, status)), "")
    finally:
        os.close(descriptor)


def _is_same(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)  # noqa: PTH116
    except OSError:
        return False


def _remounted(process: str, path: str) -> list[str]:
    """Return the paths here of whatever may be mounted at a path in another mount namespace."""
    inside = [
        (device, root / Path(path).relative_to(point))
        for device, root, point in _mounts(process)
        if Path(path).is_relative_to(point)
    ]
    return [
        str(point / place.relative_to(root))
        for device, root, point in (_mounts("/proc/self") if inside else ())
        for their_device, place in inside
        if device == their_device and place.is_relative_to(root)
    ]


def _mounts(process: str) -> list[tuple[bytes, Path, Path]]:
    """Return the device of each mount, the folder of it that is mounted, and the mount point."""

    def unescape(field: bytes) -> Path:
        return Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), field)))

    rows = (line.split(b" ") for line in Path(process, "mountinfo").read_bytes().splitlines())
    return [(row[2], unescape(row[3]), unescape(row[4])) for row in rows]


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Read from a process. A bad address gives nothing, and the call fails by itself."""
    if not address:
        return b""
    try:
        memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno in _OWN_FAULTS:
            raise
        return b""
    except OverflowError:
        return b""
