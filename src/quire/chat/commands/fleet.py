"""/fleet."""

import asyncio

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.screen import Table


@command("fleet", anytime=True)
async def fleet(chat: ChatController, _: str) -> None:
    """Show the nodes, the slots, and the workers of all your Quires."""
    from quire.workflows.status import fleet_status, status_rows

    context = chat.dispatcher.context
    services = chat.session.services
    status = await asyncio.to_thread(fleet_status, context.paths, services.settings, context.pool)
    chat.screen.show(Table("Fleet", status_rows(status)))
