"""The system calls that can change a file: their numbers, and where each has its paths."""

from typing import Literal, NamedTuple

Kind = Literal[
    "open", "openat2", "write", "set_flags", "unlink", "create", "metadata", "rename", "link"
]
SocketKind = Literal["socket", "bind", "connect", "send", "socketcall"]


class Operand(NamedTuple):
    """The positions among a call's arguments of a path, and of the descriptor that it starts from.

    With no `path`, or an empty one, the file is the descriptor's own.
    """

    descriptor: int | None
    path: int | None
    follows_links: bool = False


class Syscall(NamedTuple):
    """One system call. `numbers` are those of x86-64, i386 and AArch64, where it has them."""

    numbers: tuple[int | None, int | None, int | None]
    kind: Kind | SocketKind
    operands: tuple[Operand, ...]
    flags: int | None = None
    """The position of its flags."""


class Machine(NamedTuple):
    """A processor, with its `seccomp` call and the instruction sets that its kernel runs."""

    seccomp: int
    columns: dict[int, int]
    """The place in `Syscall.numbers` of each instruction set, by its `AUDIT_ARCH_*` value."""


MACHINES = {
    "x86_64": Machine(317, {0xC000003E: 0, 0x40000003: 1}),
    "aarch64": Machine(277, {0xC00000B7: 2}),
}
IO_URING_SETUP = 425

_ENTRY = (Operand(None, 0),)
_FILE = (Operand(None, 0, follows_links=True),)
_ENTRY_AT = (Operand(0, 1),)
_FILE_AT = (Operand(0, 1, follows_links=True),)
_OPEN_FILE = (Operand(0, None),)
_TWO = (Operand(None, 0), Operand(None, 1))
_TWO_AT = (Operand(0, 1), Operand(2, 3))

SYSCALLS = {
    "open": Syscall((2, 5, None), "open", _FILE, flags=1),
    "openat": Syscall((257, 295, 56), "open", _FILE_AT, flags=2),
    "openat2": Syscall((437, 437, 437), "openat2", _FILE_AT, flags=2),
    "creat": Syscall((85, 8, None), "write", _FILE),
    "truncate": Syscall((76, 92, 45), "write", _FILE),
    "truncate64": Syscall((None, 193, None), "write", _FILE),
    # These matter for a file that was opened to append, and so was not copied.
    "ftruncate": Syscall((77, 93, 46), "write", _OPEN_FILE),
    "ftruncate64": Syscall((None, 194, None), "write", _OPEN_FILE),
    "fallocate": Syscall((285, 324, 47), "write", _OPEN_FILE),
    "fcntl": Syscall((72, 55, 25), "set_flags", _OPEN_FILE, flags=2),
    "fcntl64": Syscall((None, 221, None), "set_flags", _OPEN_FILE, flags=2),
    "unlink": Syscall((87, 10, None), "unlink", _ENTRY),
    "unlinkat": Syscall((263, 301, 35), "unlink", _ENTRY_AT),
    "rmdir": Syscall((84, 40, None), "unlink", _ENTRY),
    "mkdir": Syscall((83, 39, None), "create", _ENTRY),
    "mkdirat": Syscall((258, 296, 34), "create", _ENTRY_AT),
    "mknod": Syscall((133, 14, None), "create", _ENTRY),
    "mknodat": Syscall((259, 297, 33), "create", _ENTRY_AT),
    "symlink": Syscall((88, 83, None), "create", (Operand(None, 1),)),
    "symlinkat": Syscall((266, 304, 36), "create", (Operand(1, 2),)),
    "rename": Syscall((82, 38, None), "rename", _TWO),
    "renameat": Syscall((264, 302, 38), "rename", _TWO_AT),
    "renameat2": Syscall((316, 353, 276), "rename", _TWO_AT, flags=4),
    "link": Syscall((86, 9, None), "link", _TWO),
    "linkat": Syscall((265, 303, 37), "link", _TWO_AT, flags=4),
    "chmod": Syscall((90, 15, None), "metadata", _FILE),
    "fchmod": Syscall((91, 94, 52), "metadata", _OPEN_FILE),
    "fchmodat": Syscall((268, 306, 53), "metadata", _FILE_AT),
    "fchmodat2": Syscall((452, 452, 452), "metadata", _FILE_AT, flags=3),
    "chown": Syscall((92, 182, None), "metadata", _FILE),
    "chown32": Syscall((None, 212, None), "metadata", _FILE),
    "lchown": Syscall((94, 16, None), "metadata", _ENTRY),
    "lchown32": Syscall((None, 198, None), "metadata", _ENTRY),
    "fchown": Syscall((93, 95, 55), "metadata", _OPEN_FILE),
    "fchown32": Syscall((None, 207, None), "metadata", _OPEN_FILE),
    "fchownat": Syscall((260, 298, 54), "metadata", _FILE_AT, flags=4),
    "setxattr": Syscall((188, 226, 5), "metadata", _FILE),
    "lsetxattr": Syscall((189, 227, 6), "metadata", _ENTRY),
    "fsetxattr": Syscall((190, 228, 7), "metadata", _OPEN_FILE),
    "removexattr": Syscall((197, 235, 14), "metadata", _FILE),
    "lremovexattr": Syscall((198, 236, 15), "metadata", _ENTRY),
    "fremovexattr": Syscall((199, 237, 16), "metadata", _OPEN_FILE),
    # A large file is known by its time, so a new one must be known as the command's doing.
    "utime": Syscall((132, 30, None), "metadata", _FILE),
    "utimes": Syscall((235, 271, None), "metadata", _FILE),
    "futimesat": Syscall((261, 299, None), "metadata", _FILE_AT),
    "utimensat": Syscall((280, 320, 88), "metadata", _FILE_AT, flags=3),
    "utimensat_time64": Syscall((None, 412, None), "metadata", _FILE_AT, flags=3),
}

SOCKET_CALLS = {
    "socket": Syscall((41, 359, 198), "socket", ()),
    "bind": Syscall((49, 361, 200), "bind", ()),
    "connect": Syscall((42, 362, 203), "connect", ()),
    # With a flag, each of these connects too.
    "sendto": Syscall((44, 369, 206), "send", (), flags=3),
    "sendmsg": Syscall((46, 370, 211), "send", (), flags=2),
    "sendmmsg": Syscall((307, 345, 269), "send", (), flags=3),
    "socketcall": Syscall((None, 102, None), "socketcall", ()),
}
"""The calls that are paused as well for a command that is kept to its peers."""
