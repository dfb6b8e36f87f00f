"""The receipt of checks that a background job ends while no turn is running."""

from collections.abc import Sequence
from contextlib import closing

from quire.agent.receipt_writer import opening_entry
from quire.agent.services import SessionServices
from quire.core.errors import QuireError, error_sentence
from quire.core.events import Notice
from quire.core.messages import note
from quire.core.text import one_line
from quire.ledger.entries import Checked, MessageEntry, TurnClosed
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger


async def seal_late_checks(services: SessionServices, checks: Sequence[Checked]) -> None:
    """Record the checks as a run that follows the session's last, in a ledger of its own."""
    if not (writer := services.receipt_writer):
        return
    previous = services.journal.view.last_run
    entry = opening_entry(services.root, services.config.model.info, services.settings, previous)
    last = checks[-1]
    task = note(f"Job ended after its turn: {one_line(last.check, 200)}")
    try:
        path = SessionStore(services.paths.sessions).create(services.root, for_worker=True)
        with closing(Ledger(path)) as ledger:
            writer.open(ledger, ledger.append(entry))
            ledger.append(MessageEntry(task))
            for check in checks:
                ledger.append(check)
            ledger.append(TurnClosed("completed", tree=last.tree.after if last.tree else None))
            await writer.seal(entry.run)
    except (QuireError, OSError) as error:
        services.events(Notice("warning", f"A job's check has no receipt: {error_sentence(error)}"))
