"""The bubblewrap backend: starting a command through `bwrap`, while the host's files change."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.process import Launch, Runner, Sink
from quire.core.records import Record
from quire.core.text import KB
from quire.workspace.sandbox.host_resources import host_sockets
from quire.workspace.sandbox.mounts import mount_options
from quire.workspace.sandbox.rules import SandboxRules

_MAX_STARTS = 10
_MOUNT_POINT_MODES = (stat.S_IFREG | 0o444, stat.S_IFREG | 0o666)  # the second before version 0.5
_SET_UP_ERROR = re.compile(rb"bwrap: .*\n?")


class Bubblewrap:
    """The preferred backend on Linux, which runs commands through `bwrap`."""

    name = "bubblewrap"
    has_set_up = True

    def __init__(self, program: str) -> None:
        self._program = program

    def confine(self, runner: Runner, rules: SandboxRules) -> Runner:
        return _BubblewrapRunner(runner, self._program, rules)

    def gaps(self, rules: SandboxRules) -> list[str]:
        late = "a Unix socket made after a command starts, or by a relative name, can be reached"
        return [late, *(["so can abstract ones, as the network is on"] if rules.network else [])]


class _BubblewrapRunner(Record, frozen=True):
    """A runner that builds the sandbox again if that fails, as when a path has just gone.

    Other programs' sockets come and go, such as Slurm's with each job on a node. For one that goes
    before it is hidden, `bwrap` makes an empty file to mount over, or fails if it cannot.
    """

    runner: Runner
    program: str
    rules: SandboxRules

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        starts_left = 1 if launch.feed else _MAX_STARTS  # a feed cannot be replayed
        while True:
            starts_left -= 1
            sockets = host_sockets()
            options = self._options(sockets, launch.cwd)
            errors = _SetUpErrorFilter(err or out)
            sinks = (out, errors) if err else (errors, None)
            try:
                status, has_started = await self._try(options, launch, *sinks)
                if has_started or not starts_left:
                    return status
                errors.drop()
            finally:
                errors.release()
                _remove_mount_points(filter(self.rules.is_writable, sockets))

    def _options(self, sockets: list[Path], cwd: Path) -> list[str]:
        network = ["--share-net"] if self.rules.network else []
        mounts = mount_options(self.rules, sockets)
        return ["--unshare-all", "--cap-drop", "ALL", *network, *mounts, "--chdir", str(cwd)]

    async def _try(
        self, options: list[str], launch: Launch, out: Sink, err: Sink | None
    ) -> tuple[int, bool]:
        """Return the status of `bwrap`, and whether it may have started the program."""
        with ExitStack() as stack:
            ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            stack.callback(os.close, ours)
            stack.callback(os.close, theirs)

            def start_with(start: Any) -> Any:
                return launch.start_with(partial(start, pass_fds=[theirs]))

            argv = [self.program, "--json-status-fd", str(theirs), *options, "--", *launch.argv]
            wrapped = replace(launch, argv=argv, start_with=start_with)
            status = await self.runner.run(wrapped, out, err)
            report = b""
            with suppress(BlockingIOError):
                report = os.read(ours, 4 * KB)
            # Its own failure is status 1, and it reports an exit code only for a program that ran.
            return status, status != 1 or b'"exit-code"' in report


class _SetUpErrorFilter:
    """A sink that holds output back for as long as all of it may be an error of `bwrap`."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: bytes | None = b""

    def __call__(self, chunk: bytes) -> None:
        if self._held is None:
            self._sink(chunk)
            return
        self._held += chunk
        if not _SET_UP_ERROR.fullmatch(self._held):
            self.release()

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self._sink(held)

    def drop(self) -> None:
        self._held = None


def _remove_mount_points(sockets: Iterable[Path]) -> None:
    """Remove the empty files that `bwrap` has made in place of sockets."""
    for path in sockets:
        with suppress(OSError):
            status = path.lstat()
            if status.st_mode in _MOUNT_POINT_MODES and not status.st_size:
                path.unlink()
