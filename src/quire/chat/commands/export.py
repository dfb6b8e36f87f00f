"""/export."""

import asyncio
import os

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.ledger.reader import LedgerReader
from quire.workspace.files import shown


@command("export [path]", anytime=True)
async def export(chat: ChatController, path: str) -> None:
    """Save the conversation as one HTML page, or as Markdown for a path that ends in .md."""
    from quire.reports.export import export_session

    name = os.path.expanduser(path.strip("'\""))  # noqa: PTH111
    ledger = chat.session.ledger_path
    blobs = chat.services.paths.blobs
    destination = chat.root / name if name else None
    saved = await asyncio.to_thread(
        lambda: export_session(LedgerReader(ledger), blobs, destination)
    )
    chat.notify(f"Saved {shown(chat.root, saved)}")
