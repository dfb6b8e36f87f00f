"""Giving each run an id at its start, and a receipt at its end."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.errors import QuireError, describe_error
from quire.core.events import Event, Listener, Notice, TextDelta, ThinkingDelta, ToolEnded
from quire.core.model import ModelInfo
from quire.core.records import new_id
from quire.core.version import VERSION
from quire.core.work import WorkOrder
from quire.ledger.entries import TurnOpened
from quire.ledger.writer import Ledger
from quire.receipts.open_runs import OpenRun, current_identity, register_run
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.git import head_commit

if TYPE_CHECKING:
    from quire.receipts.sealing import Sealer

RUN_ID_LENGTH = 12
CALLS_BETWEEN_READS = 32


def opening_entry(
    root: Path,
    model: ModelInfo,
    settings: Settings,
    previous: str | None,
    order: WorkOrder | None = None,
) -> TurnOpened:
    """Return the first ledger entry of a new run, with its id. A worker's has an `order`."""
    return TurnOpened(
        run=new_id(RUN_ID_LENGTH),
        model=model,
        autonomy=settings.autonomy,
        network=settings.sandbox.network,
        identity=current_identity(),
        quire_version=VERSION,
        head=head_commit(root),
        previous_run=previous,
        commission=order,
        root=None if order else str(root),
    )


class ReceiptWriter:
    """Opens and seals the runs of a session and of its workers. No receipt holds any of `keys`."""

    def __init__(self, paths: Paths, emit: Listener, keys: Callable[[], Collection[str]]) -> None:
        self._paths = paths
        self._emit = emit
        self._keys = keys
        self._open: dict[str, tuple[OpenRun, Ledger]] = {}
        self._following: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._calls = 0

    def listen(self, event: Event) -> None:
        """Load the signing code and read the ledger while the run goes on.

        None of that precedes the first request, and little of it is left for the run's end.
        """
        if isinstance(event, TextDelta | ThinkingDelta | ToolEnded):
            self._calls += isinstance(event, ToolEnded)
            is_due = self._calls >= CALLS_BETWEEN_READS
            if self._following is None or (is_due and self._following.done()):
                self._follow_runs()

    def open(self, ledger: Ledger, opened: TurnOpened) -> None:
        """Mark a run as running, so that it is sealed even if it is killed.

        `opened` is its `opening_entry`, as the ledger has saved it.
        """
        offset = ledger.locations[opened.id].offset
        try:
            run = register_run(self._paths, opened.run, ledger.path, offset)
        except OSError as error:
            raise QuireError(f"The run cannot be recorded: {describe_error(error)}.") from None
        self._open[run.id] = run, ledger

    async def seal(self, run: str) -> None:
        """Seal this run, and any whose owner has died. A failure is only a warning."""
        own, _ = self._open.pop(run)
        sealing = self._thread.submit(lambda: self._sealer.seal(self._keys(), own))
        for fault in await asyncio.shield(asyncio.wrap_future(sealing)):
            self._emit(Notice("warning", fault))

    def digest(self, run: str) -> str | None:
        """Return the digest of a run's receipt, if it has a sound one."""
        from quire.receipts.index import read_receipt, receipt_path

        with suppress(QuireError):
            return read_receipt(receipt_path(self._paths, run))[1].digest
        return None

    def _follow_runs(self) -> None:
        ends = [(run, ledger.end) for run, ledger in self._open.values()]

        def follow() -> None:
            for run, end in ends:
                self._sealer.follow(run, end)

        self._calls = 0
        self._following = self._thread.submit(follow)

    @cached_property
    def _sealer(self) -> "Sealer":
        from quire.receipts.sealing import Sealer

        return Sealer(self._paths)
