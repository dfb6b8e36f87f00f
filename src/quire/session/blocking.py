"""The same session for code that is not async."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from quire.agent.session import Session
from quire.core.commands import Cancel, Command
from quire.core.events import Outcome
from quire.session.opening import open_session


class BlockingSession:
    """A session whose loop runs in another thread, where listeners are called too."""

    def __init__(self, session: Session, portal: BlockingPortal) -> None:
        self._session = session
        self._portal = portal
        self._loop = portal.call(asyncio.get_running_loop)
        self.id = session.id
        self.ledger_path = session.ledger_path

    def run(self, text: str, attachments: Iterable[str | Path] = ()) -> Outcome:
        """As `Session.run`. Ctrl+C cancels the turn."""
        turn = self._portal.start_task_soon(self._session.run, text, attachments)
        try:
            return turn.result()
        except KeyboardInterrupt:
            self.send(Cancel())
            turn.result()
            raise

    def send(self, command: Command) -> None:
        """As `Session.send`, from any thread or from a listener."""
        self._loop.call_soon_threadsafe(self._session.send, command)


@contextmanager
def open_blocking_session(project: str | Path = ".", **options: Any) -> Iterator[BlockingSession]:
    """As `open_session`, with the same arguments. It works inside a notebook too."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(open_session(project, **options)) as session,
    ):
        yield BlockingSession(session, portal)
