"""/decisions: what the user has settled in this conversation."""

import asyncio
from collections.abc import Iterator

from quire.chat.controller import ChatController
from quire.chat.ledger_events import format_time
from quire.chat.registry import KeyBinding, command
from quire.context.working_set import decisions_in
from quire.core.screen import Table
from quire.ledger import entries
from quire.ledger.reader import LedgerReader


@command(
    "decisions", anytime=True, keys=[KeyBinding("decisions.open", "alt+d", "Show what you decided")]
)
async def decisions(chat: ChatController, _: str) -> None:
    """Show your answers, your standing approvals, and what was refused."""
    rows = await asyncio.to_thread(_decision_rows, chat.journal.ledger)
    lasting = sorted(("always", str(grant)) for grant in chat.services.tool_env.safety_rules.grants)
    in_project = Table("In this project (see `quire approvals --help`)", lasting)
    chat.show_tables(Table("Decisions", rows), in_project, empty="Nothing has been decided yet.")


def _decision_rows(ledger: LedgerReader) -> list[tuple[str, str]]:
    return [
        (format_time(entry.at), text)
        for entry in ledger.branch()
        for text in _describe_decisions(entry)
    ]


def _describe_decisions(entry: entries.Entry) -> Iterator[str]:
    match entry:
        case entries.ToolReturned(outcome="blocked", message=result):
            yield result.text.removesuffix(" The call did not run.")
        case entries.ToolReturned():
            yield from decisions_in(entry)
        case entries.Granted():
            yield from (f"Allowed for the session: {grant}" for grant in entry.grants)
        case entries.Protected():
            yield f"{'Released' if entry.released else 'Protected'} {entry.path}: {entry.reason}"
