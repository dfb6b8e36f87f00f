"""Undo and redo, with a note to the model whose turn it was."""

from collections import Counter
from typing import Literal

from quire.core.text import format_list, one_line
from quire.ledger import mailbox
from quire.ledger.store import SessionStore
from quire.workspace.undo.history import TurnChanges
from quire.workspace.undo.moves import OnConflict, redo, undo
from quire.workspace.undo.store import UndoStore

Direction = Literal["undo", "redo"]

_MAX_IN_FOLDER = 20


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
    news += f"As they were {state} it: {format_list(_folded(done.files), 30) or 'no files'}."
    if done.lost:
        news += f" Not restored: {format_list(list(done.lost), 10)}."
    for ledger in sessions.ledgers(store.root):
        if ledger.parent.name in (done.log.header.session, also_tell):
            mailbox.post(ledger, news)
    return done


def _folded(files: list[str]) -> list[str]:
    """Name a top folder in place of its files if they are many, as those of a build are."""
    counts = Counter(path.partition("/")[0] for path in files if path[0] != "/")
    many = {top: count for top, count in counts.items() if count > _MAX_IN_FOLDER}
    named = [path for path in files if path.partition("/")[0] not in many]
    return [*named, *(f"{top}/ ({count:,} files)" for top, count in many.items())]
