"""A terminal of a command's own, and telling when its program waits for input."""

import asyncio
import fcntl
import os
import re
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.process import Launch, Sink
from quire.core.text import KB

_SIZE = 30_000, 200  # so many rows that no program stops at the end of a page
_ENVIRONMENT = {"TERM": "dumb", "PYTHON_BASIC_REPL": "1", "COLUMNS": None, "LINES": None}
_MAX_LINE = 4_095  # the kernel drops the rest, unless the program edits lines itself
_POLL_SECONDS = 0.015
_PROMPT_ENDS = (b">", b")", b":", b"?", b"$", b"#")
_PROMPT_SECONDS = 2
_MAX_LAST_READS = 64
_READ_CALLS = {"x86_64": "0", "aarch64": "63", "ppc64le": "3"}


class PseudoTerminal:
    """A terminal whose output goes to a sink. It has nothing to do with the user's."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._ours, self._theirs = os.openpty()
        self._is_open = True
        self._active_at = time.monotonic()
        self._ends_like_prompt = False
        termios.tcsetwinsize(self._theirs, _SIZE)
        os.set_blocking(self._ours, False)
        asyncio.get_running_loop().add_reader(self._ours, self._read)

    def attach(self, launch: Launch) -> Launch:
        """Return the launch of a `bash -c` that has this for its controlling terminal."""
        *shell, command = launch.argv
        # The leader of a session is controlled by the first terminal that it opens.
        argv = (*shell, f"exec <>/dev/fd/2; {command}")
        return replace(launch, argv=argv, env={**launch.env, **_ENVIRONMENT}, terminal=self._theirs)

    async def type(self, keys: str) -> None:
        """Type a line, or a control key."""
        data = keys.encode(errors="replace")
        if self._is_open and len(data) > _MAX_LINE and not self._edits_lines:
            raise ToolError(f"This program takes lines of up to {_MAX_LINE:,} bytes. Use a file.")
        while data and self._is_open:
            try:
                data = data[os.write(self._ours, data) :]
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)
            self._active_at = time.monotonic()

    async def wait_for_prompt(self) -> None:
        """Wait until the program wants input. If it has ended, that is never."""
        sightings = 0
        while sightings < 2:  # one may catch it between two steps
            since = time.monotonic()
            await asyncio.sleep(min(0.2, max(_POLL_SECONDS, (since - self._active_at) / 10)))
            is_quiet = self._is_open and self._active_at < since
            sightings = sightings + 1 if is_quiet and self._wants_input() else 0

    def close(self) -> None:
        """Pass on the last of the output, and hang up."""
        for _ in range(_MAX_LAST_READS):
            self._read()
        self._is_open = False
        asyncio.get_running_loop().remove_reader(self._ours)
        os.close(self._ours)
        os.close(self._theirs)

    def _read(self) -> None:
        with suppress(OSError):
            if chunk := os.read(self._ours, 64 * KB):
                self._active_at = time.monotonic()
                self._ends_like_prompt = chunk.rstrip(b" ").endswith(_PROMPT_ENDS)
                self._sink(chunk)

    @property
    def _edits_lines(self) -> bool:
        """Whether the program takes single keys, as a line editor does while it has a prompt."""
        return not termios.tcgetattr(self._ours)[3] & termios.ICANON

    def _wants_input(self) -> bool:
        """Tell from the programs in the foreground, or failing that from the look of a prompt."""
        try:
            unread = fcntl.ioctl(self._theirs, termios.FIONREAD, bytes(4))
            programs = list(_members_of(os.tcgetpgrp(self._ours)))
            states = {psutil.Process(pid).status() for pid in programs}
        except (OSError, psutil.Error):
            return False
        is_busy = states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}
        if is_busy or not programs or int.from_bytes(unread, sys.byteorder):
            return False
        device = os.fstat(self._theirs).st_rdev
        if self._edits_lines or any(device in _awaited_devices(pid) for pid in programs):
            return True
        return self._ends_like_prompt and time.monotonic() - self._active_at > _PROMPT_SECONDS


def _members_of(group: int) -> Iterator[int]:
    for pid in psutil.pids() if group > 0 else ():
        with suppress(OSError):
            if os.getpgid(pid) == group:
                yield pid


def _awaited_devices(pid: int) -> Iterator[int]:
    """Yield the devices on which a process is blocked in `read` or `epoll`, where Linux tells.

    An event loop such as Julia's watches the terminal all the time. So `epoll` counts only where
    there is nothing else to wait for: no timer, no running thread and no child.
    """
    folder = Path(f"/proc/{pid}")
    with suppress(OSError, psutil.Error):
        calls = [each.read_text().split() for each in folder.glob("task/*/syscall")]
        for number, first, _, _, timeout, *_ in (call for call in calls if call[4:]):
            descriptors = [str(int(first, 16))]
            about = folder / "fdinfo" / descriptors[0]
            if number != _READ_CALLS.get(os.uname().machine):
                is_idle = timeout.endswith("ffffffff") and ["running"] not in calls
                if not (is_idle and about.exists()) or psutil.Process(pid).children():
                    continue
                descriptors = re.findall(r"(?m)^tfd: *(\d+)", about.read_text())
            yield from ((folder / "fd" / each).stat().st_rdev for each in descriptors)
