"""A short summary of a session, for lists and reports."""

import re

from quire.core.events import TurnStatus
from quire.core.messages import Text, Usage, UserMessage
from quire.core.records import Record
from quire.ledger.entries import MessageEntry, ModelSet, RootChanged, TurnClosed, usage_in
from quire.ledger.reader import LedgerReader

_ATTACHMENT = re.compile(r'(?s)<file path="(.*?)">\n(.*)\n</file>')


class SessionOverview(Record, frozen=True, omit_defaults=False):
    """The active branch in a few figures. `status` is None while its last turn is unfinished."""

    id: str
    cwd: str
    path: str
    created_at: str
    updated_at: str
    task: str
    model: str | None
    turns: int
    status: TurnStatus | None
    usage: Usage
    parent_session: str | None


def split_attachments(message: UserMessage) -> tuple[str, list[tuple[str, str]]]:
    """Return a message's own words, and the name and text of each file that comes before them."""
    texts = [block.text for block in message.content if isinstance(block, Text)]
    files = []
    while len(texts) > 1 and (file := _ATTACHMENT.fullmatch(texts[0])):
        files.append((file[1], file[2]))
        del texts[0]
    return "\n\n".join(texts), files


def build_overview(ledger: LedgerReader) -> SessionOverview:
    header = ledger.header
    updated = header.at
    root = header.cwd
    task = ""
    turns = 0
    usage = Usage()
    model: str | None = None
    status: TurnStatus | None = None
    for entry in ledger.branch():
        updated = entry.at
        usage += usage_in(entry) or Usage()
        match entry:
            case MessageEntry(message=UserMessage(origin="user") as message):
                task = task or split_attachments(message)[0]
                turns = turns + 1
                status = None
            case ModelSet():
                model = f"{entry.model.target}/{entry.model.name}"
            case RootChanged():
                root = entry.root
            case TurnClosed():
                status = entry.status
    return SessionOverview(
        id=header.id,
        cwd=root,
        path=str(ledger.path),
        created_at=header.at,
        updated_at=updated,
        task=task,
        model=model,
        turns=turns,
        status=status,
        usage=usage,
        parent_session=header.parent_session,
    )
