"""A session's network: one private loopback for its commands, and a proxy to the allowed hosts."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from quire.core.process import Runner
from quire.core.records import Record


class CommandNetwork(Record, frozen=True):
    """How one command joins its session's network. With no `prefix`, it gets a loopback of its own.

    The proxy adds to `refusals` why it turned each request down, while the command runs.
    """

    prefix: Sequence[str] = ()
    environment: Mapping[str, str | None] = {}
    refusals: list[str] = []


class SessionNetwork:
    """The network namespace and the proxy of one session. Both are made when first needed."""

    def __init__(self, root: Path, runner: Runner) -> None:
        self._root = root
        self._runner = runner

    async def for_command(self, hosts: Collection[str]) -> CommandNetwork:
        """Return the way into the network for a command that may reach these hosts."""
        return CommandNetwork()

    async def aclose(self) -> None:
        """Stop the proxy, and let the namespace go."""
