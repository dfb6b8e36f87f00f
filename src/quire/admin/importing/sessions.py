"""Import of another agent's log as a Quire session."""

from contextlib import closing
from pathlib import Path

from quire.core.messages import note
from quire.ledger.entries import Said, TurnClosed
from quire.ledger.store import SessionStore
from quire.ledger.trace import Trajectory
from quire.ledger.writer import Ledger


def import_session(
    store: SessionStore, trajectory: Trajectory, project: Path, name: str = ""
) -> str:
    """Store a trajectory as a session and return its id. Imported work has no receipt."""
    notice = (
        f"The above is from another program's session in {trajectory.root}. Its tools were others, "
    )
    notice += "and files may have changed since, so read a file again before you rely on it."
    with closing(Ledger(store.create(project, name=name))) as ledger:
        for entry in (*trajectory.entries, Said(note(notice)), TurnClosed("completed")):
            ledger.append(entry)
        ledger.sync()
        return ledger.header.id
