"""The parts of dispatching that a session holds, each loaded only when it is first used."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from quire.agent.plugin import Plugin
from quire.agent.remote import RemoteCall, RemoteRunner
from quire.agent.session import Session

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher


class LazyDispatcher(Plugin):
    """The plugin that makes a session's dispatcher on demand, and closes it with the session."""

    def __init__(self, make: Callable[[], "Dispatcher"]) -> None:
        self._make = make
        self.made: Dispatcher | None = None

    def __call__(self) -> "Dispatcher":
        self.made = self.made or self._make()
        return self.made

    async def aclose(self) -> None:
        if self.made:
            await self.made.aclose()


def dispatcher_of(session: Session) -> LazyDispatcher:
    """Return the dispatcher of a user's session. A worker's has none."""
    return next(
        plugin for plugin in session.services.gate.plugins if isinstance(plugin, LazyDispatcher)
    )


def runner_on_node(call: RemoteCall) -> RemoteRunner:
    from quire.dispatch.nodes.commands import NodeRunner

    return NodeRunner(call)
