"""Hearing from Linux which folders have gained or lost a name. See `man 7 inotify`."""

import ctypes
import os
import select
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from quire.core.text import KB
from quire.workspace.mounts import MOUNT_TABLE, file_system_of

_ATTRIBUTES, _MOVED, _CREATED, _DELETED, _SELF_DELETED = 0x4, 0xC0, 0x100, 0x200, 0x400
_OVERFLOW, _ONLY_FOLDER, _NO_LINK, _IS_FOLDER = 0x4000, 0x1000000, 0x2000000, 0x40000000
_WANTED = _ATTRIBUTES | _MOVED | _CREATED | _DELETED | _SELF_DELETED | _ONLY_FOLDER | _NO_LINK
_EVENT = struct.Struct("iIII")
_USER_LIMIT = Path("/proc/sys/fs/inotify/max_user_watches")
_SHARE = 1 / 32  # of that limit, since editors and other Quires need theirs
# On any other file system, another machine or program may make changes of which there is no word.
_LOCAL = ("ext4", "xfs", "f2fs", "tmpfs", "overlay")


class FolderWatch:
    """The folders of a tree that are known not to have changed since they were added.

    Making one raises `OSError` where inotify is not to be had.
    """

    def __init__(self, top: str) -> None:
        self._top = top
        self._top_status = os.lstat(top)
        self._room = int(_USER_LIMIT.read_bytes()) * _SHARE
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        mounts = os.open(MOUNT_TABLE, os.O_RDONLY)
        weakref.finalize(self, os.close, mounts)
        self._mounts = select.poll()
        self._mounts.register(mounts, select.POLLPRI)
        self._is_local = cache(lambda device: file_system_of(device) in _LOCAL)
        self._folders: dict[int, str] = {}
        self._added: set[str] = set()
        self._unchanged: set[str] = set()

    def add(self, folder: str) -> None:
        """Watch a folder from now on, if that can be done. Its parent must be added first."""
        if folder != self._top and folder.rpartition("/")[0] not in self._unchanged:
            return
        has_room = len(self._folders) < self._room or folder in self._added
        if has_room and self._is_local(os.lstat(folder).st_dev):
            number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _WANTED)
            if number >= 0:
                self._added.add(folder)
                self._unchanged.discard(self._folders.get(number, ""))  # it has had another name
                self._folders[number] = folder
                self._unchanged.add(folder)

    def unchanged(self) -> set[str]:
        """Return the folders in which nothing has changed."""
        status, self._top_status = self._top_status, os.lstat(self._top)
        if self._mounts.poll(0) or not os.path.samestat(status, self._top_status):
            self._forget()
        for number, event, name in self._events():
            take = self._folders.pop if event & _SELF_DELETED else self._folders.get
            self._unchanged.discard(folder := take(number, ""))
            if event & _OVERFLOW or (event & _IS_FOLDER and event & (_MOVED | _ATTRIBUTES)):
                self._forget()  # any path may now lead to another folder, or be closed
            elif event & _IS_FOLDER:  # one that is in use says nothing of its own deletion
                self._unchanged.discard(f"{folder}/{os.fsdecode(name)}")
        return self._unchanged

    def _forget(self) -> None:
        self._unchanged.clear()
        self._is_local.cache_clear()

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(BlockingIOError):
            while data := os.read(self._descriptor, 64 * KB):
                at = 0
                while at < len(data):
                    number, event, _, name_size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + name_size
                    yield number, event, data[at - name_size : at].rstrip(b"\0")
