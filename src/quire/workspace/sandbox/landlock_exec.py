"""A script that confines itself with Landlock and then becomes the given program.

Usage: landlock_exec.py on|own|off [read=PATH | write=PATH | connect=PATH]... -- PROGRAM...

This module imports nothing from Quire, so that the script starts quickly.
"""

import ctypes
import os
import stat
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_WRITE_FILE, _READ_FILE, _REFER, _TRUNCATE, _RESOLVE_UNIX = (1 << n for n in (1, 2, 13, 14, 16))
_MAKE_AND_REMOVE = sum(1 << n for n in range(4, 13))
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_RIGHTS = {
    "read": _READ_FILE,
    "write": _READ_FILE | _WRITE_FILE | _MAKE_AND_REMOVE | _REFER | _TRUNCATE,
    "connect": _RESOLVE_UNIX,
}
_SINCE_ABI = {_REFER: 2, _TRUNCATE: 3, _RESOLVE_UNIX: 9}
_BIND_AND_CONNECT_TCP = 0b11
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

_libc = ctypes.CDLL(None, use_errno=True)


def abi_version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none."""
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_long(0), ctypes.c_long(1))))


def _check(result: int, action: str) -> int:
    if result < 0:
        sys.exit(f"landlock: cannot {action}: {os.strerror(ctypes.get_errno())}")
    return result


def _enter_own_network() -> None:
    """Enter a network namespace that has only loopback, keeping the same user."""
    user = os.geteuid()
    group = os.getegid()
    new_user = 0x10000000
    new_network = 0x40000000
    _check(_libc.unshare(new_user | new_network), "make a network namespace")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, line in maps.items():
        with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123
            file.write(line)
    inet = 2
    datagram = 2
    set_flags = 0x8914
    up = 1
    handle = _libc.socket(inet, datagram, 0)
    _check(_libc.ioctl(handle, set_flags, struct.pack("16sh22x", b"lo", up)), "start loopback")
    os.close(handle)


def _confine(network: str, rules: list[str]) -> None:
    abi = abi_version()
    zero = ctypes.c_long(0)
    unknown = sum(right for right, since in _SINCE_ABI.items() if abi < since)
    handled = (_RIGHTS["write"] | _RESOLVE_UNIX) & ~unknown
    tcp = _BIND_AND_CONNECT_TCP if network == "off" and abi >= 4 else 0
    attributes = struct.pack("QQQ", handled, tcp, _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    size = ctypes.c_long(len(attributes))
    ruleset = _check(_libc.syscall(_CREATE_RULESET, attributes, size, zero), "make a rule set")
    for kind, _, path in (rule.partition("=") for rule in rules):
        try:
            handle = os.open(path, os.O_PATH)
        except OSError:
            continue
        rights = _RIGHTS[kind] & handled
        rights &= ~0 if stat.S_ISDIR(os.fstat(handle).st_mode) else _FILE_RIGHTS
        if rights:
            beneath = struct.pack("=Qi", rights, handle)
            _check(_libc.syscall(_ADD_RULE, ruleset, 1, beneath, zero), f"allow {path}")
        os.close(handle)
    no_new_privileges = 38
    capability_version = 0x20080522
    _check(_libc.prctl(no_new_privileges, ctypes.c_long(1), zero, zero, zero), "lock privileges")
    _check(_libc.capset(struct.pack("Ii", capability_version, 0), bytes(24)), "drop privileges")
    _check(_libc.syscall(_RESTRICT_SELF, ruleset, zero), "enforce the rules")


def main() -> None:
    network, *words = sys.argv[1:]
    end = words.index("--")
    if network == "own":
        _enter_own_network()
    _confine(network, words[:end])
    # Python ignores SIGPIPE and SIGXFSZ, and a program would inherit that.
    for number in (13, 25):
        _libc.signal(number, None)
    os.execvp(words[end + 1], words[end + 1 :])


if __name__ == "__main__":
    main()
