"""The worker of a batch job, which needs no orchestrator, and so has no lease."""

import asyncio
import os
import signal
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.process import Launch
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.storage.saving import save_atomically
from quire.worker.confined import open_confined
from quire.workspace.processes import Processes
from quire.workspace.undo.log import read_logs
from quire.workspace.undo.store import UndoStore

_TIMED_OUT = 124
_RESERVED_BYTES = 256 * 1024


async def run_batch_job(order: protocol.BatchOrder) -> int:
    """Run the command in the node's sandbox, and write its log and its status. Return that."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    # The scheduler signals the command too. This process stays to complete undo's log.
    was_ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, was_ended.set)
    command = _with_live_parent(order.command)
    folder = Path(order.folder)
    launch = Launch(command.argv, Path(command.cwd), order.timeout, env=command.env)
    status = None
    with closing(_Log(folder)) as log:
        has_run = False
        try:
            async with open_confined(command) as runner:
                runner.recorder.begin_turn(f"Job: {command.argv[-1]}")
                log.open()
                with suppress(TimeoutError):
                    status = await runner.run(launch, log)
                has_run = True
        except OSError:
            if not has_run:  # or else the status matters more than the clearing up
                raise
    if not was_ended.is_set():
        text = protocol.BATCH_TIMED_OUT if status is None else str(status)
        save_atomically(folder / protocol.BATCH_STATUS, text.encode())
    return _TIMED_OUT if status is None else 128 - status if status < 0 else status


def _with_live_parent(command: protocol.Command) -> protocol.Command:
    """Make the job a turn of its own, if the one that submitted it has been undone or pruned."""
    root = Path(command.root)
    store = UndoStore(Paths.from_environment(), root, Processes(root), command.undo)
    turn = command.parent and command.parent.turn
    is_live = any(log.header.id == turn and not log.is_undone for log in read_logs(store))
    return command if is_live else replace(command, parent=None)


class _Log:
    """A sink that appends to a file. A full disk loses output, and does not end hours of work.

    Until it is closed it reserves room, for its own last line and for the job's status.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / protocol.BATCH_LOG
        self._reserve = folder / "reserve"
        self._descriptor: int | None = None
        self._gap = b""

    def open(self) -> None:
        self._reserve.write_bytes(os.urandom(_RESERVED_BYTES))  # which cannot be compressed
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def __call__(self, chunk: bytes) -> None:
        assert self._descriptor is not None
        unwritten = self._gap + chunk
        try:
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            self._gap = b""
        except OSError as error:
            self._gap = f"\n[output was lost here: {describe_error(error)}]\n".encode()

    def close(self) -> None:
        self._reserve.unlink(missing_ok=True)
        if self._descriptor is not None:
            self(b"")
            os.close(self._descriptor)
