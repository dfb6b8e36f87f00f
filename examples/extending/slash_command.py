"""A slash command that shows where the session is stored."""

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.screen import StyledText


@command("where", anytime=True)
async def where(chat: ChatController, _argument: str) -> None:
    """Show the path of this session's ledger."""
    chat.screen.show(StyledText(f"Stored in {chat.session.ledger_path}"))
