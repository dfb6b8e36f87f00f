"""Making a session of Quire's from another agent's log."""

from contextlib import closing
from pathlib import Path

from quire.core.messages import note
from quire.ledger.entries import Said, TurnClosed
from quire.ledger.store import SessionStore
from quire.ledger.trace import Trajectory
from quire.ledger.writer import Ledger


def import_session(store: SessionStore, trace: Trajectory, project: Path, name: str = "") -> str:
    """Return the new session's id. It gets no receipt, since Quire saw none of the work."""
    news = f"The above is from another program's session in {trace.root}. Its tools were others, "
    news += "and files may have changed since, so read a file again before you rely on it."
    with closing(Ledger(store.create(project, name=name))) as ledger:
        for entry in (*trace.entries, Said(note(news)), TurnClosed("completed")):
            ledger.append(entry)
        ledger.sync()
        return ledger.header.id
