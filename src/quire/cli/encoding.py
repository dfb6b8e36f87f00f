"""Making Quire use UTF-8 under any locale, while its commands keep the user's own."""

import os
import sys
from contextlib import suppress

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def use_utf8() -> None:
    """Start again in Python's UTF-8 mode, if names and text would have another encoding.

    PYTHONUTF8 would do the same, but every command would inherit it.
    """
    _undo_locale_coercion()
    if sys.getfilesystemencoding() != "utf-8":
        argv = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execv(sys.executable, list(map(_as_utf8, argv)))


def _undo_locale_coercion() -> None:
    """Take back the LC_CTYPE that Python exports when it finds the C locale, or a missing one."""
    if os.environ.get("LC_CTYPE") not in _COERCED_LOCALES:
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:  # noqa: PTH123
        given = [each for each in file.read().split(b"\0") if each.startswith(b"LC_CTYPE=")]
        del os.environ["LC_CTYPE"]
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]


def _as_utf8(argument: str) -> bytes:
    """Convert an argument that was typed in the locale's encoding, unless it names a file."""
    given = os.fsencode(argument)
    try:
        given.decode()
    except UnicodeDecodeError:
        if not os.path.lexists(given):
            return argument.encode(errors="surrogateescape")
    return given
