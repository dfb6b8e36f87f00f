"""The parts of dispatching that a session holds, each loaded only when it is first used."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from quire.agent.plugin import Plugin
from quire.agent.prompt import WHOLE_PROMPT_ABOVE, prompt_window
from quire.agent.remote_calls import RemoteCall, RemoteRunner
from quire.agent.services import SessionServices
from quire.core.messages import ToolCall
from quire.core.tool import ToolResult
from quire.settings.schema import Settings

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher


SCOUT_AT = 9
"""The number of reads and searches in a turn after which a scout is suggested."""


class LazyDispatcher(Plugin):
    """The plugin that makes a session's dispatcher on demand, and closes it with the session."""

    def __init__(self, make: Callable[[], "Dispatcher"], *, has_own_route: bool) -> None:
        """Take the function that makes the dispatcher.

        Without `has_own_route`, the session's model is an object, which no worker can reach.
        """
        self.instance: Dispatcher | None = None
        self._make = make
        self._has_own_route = has_own_route

    def has_route(self, settings: Settings) -> bool:
        """Tell whether workers would have a model."""
        return self._has_own_route or bool(settings.workers.default.target)

    def __call__(self) -> "Dispatcher":
        self.instance = self.instance or self._make()
        return self.instance

    async def aclose(self) -> None:
        if self.instance:
            await self.instance.aclose()


class ScoutAdvice(Plugin):
    """The plugin that suggests a scout, once a turn, to a model that reads many files.

    A scout that has succeeded in the turn makes that needless.
    """

    def __init__(self, services: SessionServices) -> None:
        self._services = services
        self._reads_until_advice = -1

    async def begin_turn(self, task: str) -> Iterable[str]:
        is_offered = prompt_window(self._services.config.model.info) > WHOLE_PROMPT_ABOVE
        self._reads_until_advice = (
            SCOUT_AT if is_offered and "dispatch" in self._services.tools else -1
        )
        return ()

    async def after_call(self, call: ToolCall, result: ToolResult) -> None:
        runs = result.details.get("runs", ()) if call.name in ("dispatch", "monitor") else ()
        if any((run["agent"], run["outcome"]) == ("scout", "succeeded") for run in runs):
            self._reads_until_advice = -1

    def advise(self, call: ToolCall) -> str | None:
        if call.name in ("read", "grep", "find", "ls"):
            self._reads_until_advice -= 1
            if self._reads_until_advice == 0:
                return 'For a wide survey, dispatch(agent="scout") keeps your context small.'
        return None


def dispatcher_for_tools(services: SessionServices) -> LazyDispatcher | None:
    """Return a session's dispatcher if it can start workers. A worker's session has none."""
    dispatcher = services.find_plugin(LazyDispatcher)
    return dispatcher if dispatcher and dispatcher.has_route(services.settings) else None


def runner_on_node(call: RemoteCall) -> RemoteRunner:
    """Return a runner for one call's commands on a node."""
    from quire.dispatch.node_runner import NodeRunner

    return NodeRunner(call)
