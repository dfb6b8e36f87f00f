"""The base of plugins, which take part in a session. One can add words or refuse, never allow."""

from collections.abc import Iterable

from quire.agent.turn_config import TurnConfig
from quire.core.messages import ToolCall
from quire.core.tool import ToolResult


class Plugin:
    """A set of hooks that the loop calls at fixed points. Each does nothing unless overridden."""

    def configure(self, setup: TurnConfig) -> str:
        """Take note of a new setup, and return text for the end of the system prompt."""
        return ""

    def before_step(self) -> Iterable[str]:
        """Return notes for the tail, before each step."""
        return ()

    async def begin_turn(self, task: str) -> Iterable[str]:
        """Return notes to follow the user's message, or raise `QuireError` to end the turn."""
        return ()

    async def before_call(self, call: ToolCall) -> str | None:
        """Return a reason why a call must not run."""
        return None

    async def after_call(self, call: ToolCall, result: ToolResult) -> str | None:
        """Return words to follow a call's result."""
        return None

    async def summarised(self) -> None:
        """A summary has been made."""

    async def before_finish(self) -> str | None:
        """Return a reason why the turn should go on, although the model has answered."""
        return None

    def pinned_notes(self) -> Iterable[str]:
        """Return what the model must still know after a summary, word for word."""
        return ()

    async def aclose(self) -> None:
        """The session is ending."""
