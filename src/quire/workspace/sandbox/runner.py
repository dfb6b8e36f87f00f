"""Starting a program behind a sandbox's prefix."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.core.process import Launch, Runner, Sink, ignore
from quire.core.records import Record

if TYPE_CHECKING:
    from quire.workspace.interception.operations import CallGuard
    from quire.workspace.interception.peers import PeerGuard

_MAX_STARTS = 10
_SET_UP_ERROR = re.compile(rb"bwrap: .*\n?")


class SandboxedRunner(Record, frozen=True):
    """A runner that adds a prefix and variables to each command, and cleans up after it."""

    runner: Runner
    prefix: Callable[[Path], list[str]]
    environment: Mapping[str, str | None] = {}
    clean_up: Callable[[], None] = ignore
    refusals: Sequence[str] = ()
    """Why the proxy has turned requests down, or the guard calls."""
    guard: "CallGuard | None" = None
    has_set_up: bool = False
    stand_ins: Sequence[Path] = ()
    """The tracked hidden files, which read as placeholders."""
    peers: "PeerGuard | None" = None

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        # Only the leader of a session can take a terminal, and a sandbox's child is none.
        leading = ["setsid"] if launch.terminal and self.has_set_up else []
        env = {**self.environment, **launch.env}
        launch = replace(launch, argv=[*leading, *launch.argv], env=env)
        if self.guard or self.peers:
            from quire.workspace.interception.supervisor import with_guard

            start_with = with_guard(
                launch.start_with, self.guard, self.peers, has_set_up=self.has_set_up
            )
            launch = replace(launch, start_with=start_with)
        try:
            return await self._run_with_prefix(launch, out, err)
        finally:
            self.clean_up()

    async def _run_with_prefix(self, launch: Launch, out: Sink, err: Sink | None) -> int:
        """Run a program, and try again if a path vanished before it could be hidden.

        Other programs' sockets come and go, such as Slurm's with each job on a node. bubblewrap
        fails on a place that has gone, before it starts the program. A `feed` cannot be replayed.
        """
        starts_left = 1 if launch.feed else _MAX_STARTS
        while True:
            starts_left -= 1
            prefix = self.prefix(launch.cwd)
            errors = _SetUpErrorFilter(err or out)
            sinks = (out, errors) if err else (errors, None)
            try:
                status = await self.runner.run(
                    replace(launch, argv=[*prefix, *launch.argv]), *sinks
                )
                if not (status and starts_left and errors.drop_if_about_missing(prefix)):
                    return status
            finally:
                errors.release()


class _SetUpErrorFilter:
    """A sink that holds output back for as long as all of it may be an error of bubblewrap's."""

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

    def drop_if_about_missing(self, words: Sequence[str]) -> bool:
        """Drop the error if it names a path among `words` that does not exist, and tell if so."""
        error = os.fsdecode(self._held or b"")
        if all(os.path.lexists(word) for word in words if word.startswith("/") and word in error):
            return False
        self._held = None
        return True
