"""What takes part in a session beside the model. It can add words or refuse, but never allow."""

from collections.abc import Iterable

from quire.agent.turn_config import Setup
from quire.core.messages import ToolCall
from quire.core.tool import Result


class Aide:
    """Each method adds nothing unless it is overridden."""

    def adopt(self, setup: Setup) -> str:
        """Take note of a new setup, and return text for the end of the system prompt."""
        return ""

    def news(self) -> Iterable[str]:
        """Return notes for the tail, before each step."""
        return ()

    async def begin_turn(self, task: str) -> Iterable[str]:
        """Return notes to follow the user's message, or raise `QuireError` to end the turn."""
        return ()

    async def veto(self, call: ToolCall) -> str | None:
        """Return a reason why a call must not run."""
        return None

    async def remark(self, call: ToolCall, result: Result) -> str | None:
        """Return words to follow a call's result."""
        return None

    async def summarised(self) -> None:
        """A summary has been made."""

    async def objection(self) -> str | None:
        """Return a reason why the turn should go on, although the model has answered."""
        return None

    def standing(self) -> Iterable[str]:
        """Return what the model must still know after a summary, word for word."""
        return ()

    async def aclose(self) -> None:
        """The session is ending."""
