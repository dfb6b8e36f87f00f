"""The runner that a session's sandbox gives to a call."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quire.core.process import Launch, Runner, Sink, ignore
from quire.core.records import Record

if TYPE_CHECKING:
    from quire.workspace.interception.operations import CallGuard
    from quire.workspace.interception.peers import PeerGuard


class SandboxedRunner(Record, frozen=True):
    """A runner that adds variables and guards to each command, and cleans up after it."""

    runner: Runner
    environment: Mapping[str, str | None]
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
            return await self.runner.run(launch, out, err)
        finally:
            self.clean_up()
