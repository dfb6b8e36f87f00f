"""Giving each turn a run id at its start, and a receipt at its end."""

import asyncio
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quire.agent.journal import Journal
from quire.core.errors import QuireError, explain
from quire.core.events import Event, Notice, TextDelta, ThinkingDelta, ToolStarted
from quire.core.model import ModelInfo
from quire.core.records import new_id
from quire.core.version import VERSION
from quire.evidence.running import OpenRun, announce, identity
from quire.ledger.entries import TurnOpened
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.git import head_commit

if TYPE_CHECKING:
    from quire.evidence.sealing import Sealer

RUN_ID_LENGTH = 12


class Notary:
    """`keys` gives the credentials that no receipt may hold."""

    def __init__(self, paths: Paths, journal: Journal, keys: Callable[[], Collection[str]]) -> None:
        self._paths, self._journal, self._keys = paths, journal, keys
        self._loading: asyncio.Future[object] | None = None

    def listen(self, event: Event) -> None:
        """Load the signing code while the model is at work, and so not before it is asked."""
        if self._loading is None and isinstance(event, TextDelta | ThinkingDelta | ToolStarted):
            self._loading = asyncio.get_running_loop().run_in_executor(None, lambda: self._sealer)

    def open(self, model: ModelInfo, settings: Settings) -> OpenRun:
        ledger = self._journal.ledger
        opened = TurnOpened(
            run=new_id(RUN_ID_LENGTH),
            model=model,
            autonomy=settings.autonomy,
            network=settings.sandbox.network,
            identity=identity(),
            quire_version=VERSION,
            head=head_commit(Path(ledger.header.cwd)),
            previous_run=self._journal.view.last_run,
        )
        offset = ledger.places[self._journal.record(opened).id].offset
        try:
            return announce(self._paths, opened.run, ledger.path, offset)
        except OSError as error:
            raise QuireError(f"The run cannot be recorded: {explain(error)}.") from None

    async def seal(self, run: OpenRun) -> None:
        """Seal this run, and any whose owner has died. A failure is only a warning."""
        for fault in await asyncio.to_thread(lambda: self._sealer.seal(self._keys(), run)):
            self._journal.emit(Notice("warning", fault))

    @cached_property
    def _sealer(self) -> "Sealer":
        from quire.evidence.sealing import Sealer

        return Sealer(self._paths)
