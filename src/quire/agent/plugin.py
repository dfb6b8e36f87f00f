"""The base class of plugins, through which a feature takes part in a session."""

from collections.abc import Iterable

from quire.agent.config import TurnConfig
from quire.core.messages import ToolCall
from quire.core.tool import ToolResult


class Plugin:
    """Hooks that the loop and the gate call, in this order. Each does nothing unless overridden.

    A plugin can add words or refuse. It can never allow what policy does not.
    """

    def configure(self, config: TurnConfig) -> str:
        """Take in a new model or new settings, and return text for the end of the system prompt."""
        return ""

    async def begin_turn(self, task: str) -> Iterable[str]:
        """Return notes to follow the user's message, or raise `QuireError` to end the turn."""
        return ()

    def stop_reason(self) -> str | None:
        """Return a reason why the turn must stop instead of taking its next step."""
        return None

    def before_step(self) -> Iterable[str]:
        """Return notes for the end of the next request."""
        return ()

    async def before_call(self, call: ToolCall) -> str | None:
        """Return a reason why a call must not run."""
        return None

    async def after_call(self, call: ToolCall, result: ToolResult) -> str | None:
        """Return words to follow a call's result."""
        return None

    def advise(self, call: ToolCall) -> str | None:
        """Return advice to follow a call of the model's on which the loop guard has none."""
        return None

    async def before_finish(self) -> str | None:
        """Return work that is left, although the model has answered. Its tools are still open."""
        return None

    def check_answer(self, answer: str) -> str | None:
        """Return what the model must correct in its answer, even if its tools are locked."""
        return None

    def pinned_notes(self) -> Iterable[str]:
        """Return what the model must still know after a summary, word for word."""
        return ()

    async def after_summary(self) -> None:
        """Act on the fact that a summary has been made."""

    async def before_undo(self) -> None:
        """Close the files that an undo or a redo may replace."""

    async def aclose(self) -> None:
        """Release what the plugin holds, as the session ends."""
