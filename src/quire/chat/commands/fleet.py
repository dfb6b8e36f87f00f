"""/fleet."""

import asyncio

from quire.chat.controller import Desk
from quire.chat.registry import command
from quire.core.screen import Table


@command("fleet", anytime=True)
async def fleet(desk: Desk, _: str) -> None:
    """Show the nodes, the slots, and the workers of all your Quires."""
    from quire.workflows.status import fleet_status, status_rows

    host, insides = desk.crew.host, desk.session.insides
    status = await asyncio.to_thread(fleet_status, host.paths, insides.settings, host.roster)
    desk.screen.show(Table("Fleet", status_rows(status)))
