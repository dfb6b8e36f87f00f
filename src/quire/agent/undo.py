"""Undo and redo, with a note to the model whose turn it was."""

from typing import Literal

from quire.core.text import format_list, one_line
from quire.ledger import mailbox
from quire.ledger.store import SessionStore
from quire.workspace.undo.history import TurnChanges
from quire.workspace.undo.moves import OnConflict, redo, undo
from quire.workspace.undo.store import UndoStore

Direction = Literal["undo", "redo"]


async def undo_or_redo(
    direction: Direction,
    store: UndoStore,
    sessions: SessionStore,
    turn: str | None = None,
    on_conflict: OnConflict = "stop",
    also_tell: str | None = None,
) -> TurnChanges:
    """Undo or redo a turn, and return what was done. `also_tell` is another session's id."""
    done = await (
        undo(store, turn, on_conflict) if direction == "undo" else redo(store, on_conflict)
    )
    task = one_line(done.log.header.task, 80)
    did, state = ("undid", "before") if direction == "undo" else ("restored", "after")
    news = f'The user {did} the changes of the turn "{task}". '
    news += f"As they were {state} it: {format_list(done.files, 30) or 'no files'}."
    if done.lost:
        news += f" Not restored: {format_list(list(done.lost), 10)}."
    for ledger in sessions.ledgers(store.root):
        if ledger.parent.name in (done.log.header.session, also_tell):
            mailbox.post(ledger, news)
    return done
