"""The seccomp filter, and the listener on which the kernel reports the calls that it pauses.

See `man 2 seccomp_unotify`.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from quire.workspace.interception.syscalls import (
    IO_URING_SETUP,
    MACHINES,
    SOCKET_CALLS,
    SYSCALLS,
    Syscall,
)

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_X32_CALLS = 0x40000000

_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_ADD_DESCRIPTOR = 0x40182103
_FAST_OPEN = 0x20000000
_CONTINUE = _SYNC_WAKE_UP = 1

_NOTIFICATION = struct.Struct("=QI4x iI8x6Q")
_EMPTY = bytes(_NOTIFICATION.size)
_RESPONSE = struct.Struct("=QqiI")

_Instruction = tuple[int, int, int, int]


class PausedCall(NamedTuple):
    """A system call that waits for an answer."""

    id: int
    thread: int
    syscall: Syscall
    arguments: tuple[int, ...]


class NotificationListener:
    """The listener of one filter. It hears every process that inherits the filter."""

    def __init__(self, *, reads: bool = False, sockets: bool = False) -> None:
        """Put the filter on the calling thread, for good, or raise `OSError`."""
        self.descriptor = _install_filter(reads, sockets)
        with suppress(OSError):  # from Linux 6.6, it spares a switch of processors for each call
            fcntl.ioctl(self.descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self, trusted: int | None = None) -> PausedCall | None:
        """Return a call that is waiting, unless a signal has ended it meanwhile.

        A call of the `trusted` thread goes on at once, and is not returned.
        """
        try:
            fields = _NOTIFICATION.unpack(fcntl.ioctl(self.descriptor, _RECEIVE, _EMPTY))
        except (FileNotFoundError, InterruptedError):
            return None
        call_id, thread, number, arch = fields[:4]
        if thread == trusted:
            self._send(_RESPONSE.pack(call_id, 0, 0, _CONTINUE))
            return None
        return PausedCall(call_id, thread, _calls_by_arch()[arch][number], fields[4:])

    def answer(self, call: PausedCall, error: int = 0) -> None:
        """Let a call go on, or have it fail with an error number."""
        self._send(_RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE))

    def _send(self, response: bytes) -> None:
        try:
            fcntl.ioctl(self.descriptor, _SEND, response)
        except InterruptedError:
            self._send(response)
        except FileNotFoundError:  # the caller has been killed
            pass

    def answer_with(self, call: PausedCall, descriptor: int, flags: int) -> None:
        """Have a call return a copy of a descriptor, or raise `OSError`, as before Linux 5.9."""
        request = struct.pack("=QIIII", call.id, 0, descriptor, 0, flags)
        number = fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, bytearray(request))
        fcntl.ioctl(self.descriptor, _SEND, bytearray(_RESPONSE.pack(call.id, number, 0, 0)))

    def close(self) -> None:
        """Stop listening. Any call that would be paused fails from now on."""
        os.close(self.descriptor)


def unsupported_reason() -> str | None:
    """Say why this system cannot have the filter, as far as that shows without trying."""
    system = os.uname()
    if sys.platform != "linux":
        return "it needs Linux"
    if system.machine not in MACHINES or sys.maxsize < 2**32:
        return f"Quire does not know the system calls of {system.machine}"
    return None


def _install_filter(reads: bool, sockets: bool) -> int:
    libc = _libc()
    program = _filter_program(reads, sockets)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(program))
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    number = MACHINES[os.uname().machine].seccomp
    # Without the first flag, older kernels would slow the command down with a mitigation.
    flags = _SPEC_ALLOW | _NEW_LISTENER
    for each in (flags | _WAIT_KILLABLE, flags):  # which came with Linux 5.19
        arguments = map(ctypes.c_long, (number, _SET_MODE_FILTER, each))
        descriptor: int = libc.syscall(*arguments, description)
        if descriptor >= 0:
            return descriptor
    raise OSError(code := ctypes.get_errno(), os.strerror(code))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@cache
def _calls_by_arch(sockets: bool = True) -> dict[int, dict[int, Syscall]]:
    calls = [*SYSCALLS.values(), *(SOCKET_CALLS.values() if sockets else ())]
    return {
        arch: {n: each for each in calls if (n := each.numbers[column]) is not None}
        for arch, column in MACHINES[os.uname().machine].columns.items()
    }


@cache
def _filter_program(reads: bool, sockets: bool) -> ctypes.Array[ctypes.c_char]:
    """Return the filter in classic BPF. A call of an unknown instruction set fails."""
    program: list[_Instruction] = [(_LOAD, 0, 0, _ARCH)]
    for arch, calls in _calls_by_arch(sockets).items():
        block = list(_filter_block(calls, reads))
        program += [(_IF_EQUAL, 0, len(block), arch), *block]
    program.append((_RETURN, 0, 0, _NO_SUCH_CALL))
    code = b"".join(struct.pack("=HBBI", *each) for each in program)
    return ctypes.create_string_buffer(code, len(code))


def _filter_block(calls: dict[int, Syscall], reads: bool) -> Iterator[_Instruction]:
    yield _LOAD, 0, 0, _NUMBER
    # An io_uring would change files with no system call. Programs do without one.
    yield _IF_EQUAL, 1, 0, IO_URING_SETUP
    yield _IF_AT_LEAST, 0, 1, _X32_CALLS
    yield _RETURN, 0, 0, _NO_SUCH_CALL
    verdicts = defaultdict(list)
    for number, syscall in calls.items():
        verdicts[tuple(_verdict(syscall, reads))].append(number)
    # Calls share their verdicts, as the kernel takes longer to install a longer program.
    for verdict, (*numbers, last) in verdicts.items():
        yield from ((_IF_EQUAL, len(numbers) - at, 0, each) for at, each in enumerate(numbers))
        yield _IF_EQUAL, 0, len(verdict), last
        yield from verdict
    yield _RETURN, 0, 0, _ALLOW


def _verdict(syscall: Syscall, reads: bool) -> list[_Instruction]:
    """Return the instructions that pause a call, unless its flags show that it changes nothing."""
    notify, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    load_flags = _LOAD, 0, 0, _ARGUMENTS + 8 * (syscall.flags or 0)
    if syscall.kind == "open" and reads:
        return [load_flags, (_IF_ANY_BIT, 1, 0, os.O_DIRECTORY | os.O_PATH), notify, allow]
    if syscall.kind == "open":
        return [load_flags, (_IF_ANY_BIT, 0, 1, WRITE_FLAGS), notify, allow]
    if syscall.kind == "send":
        return [load_flags, (_IF_ANY_BIT, 0, 1, _FAST_OPEN), notify, allow]
    if syscall.kind == "set_flags":
        is_setting = [(_LOAD, 0, 0, _ARGUMENTS + 8), (_IF_EQUAL, 0, 3, fcntl.F_SETFL)]
        return [*is_setting, load_flags, (_IF_ANY_BIT, 1, 0, os.O_APPEND), notify, allow]
    return [notify]
