"""Recording the writes of a server, which lives through many turns but keeps none running."""

import asyncio
import os
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress

import psutil

from quire.workspace.interception.operations import Operation
from quire.workspace.interception.supervisor import start_supervised
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.saver import Writer
from quire.workspace.undo.spans import CommandObserver, Span, refusing_call


class ServerObserver:
    """The `WriteObserver` of a server. Its writes count for its latest call, and none before."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pid = 0
        self._latest: CommandObserver | None = None
        """The observer of the turn in which it was last called."""
        self._writer: Writer | None = None

    def start_with(self, start: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
        process = start_supervised(start, self)
        self._pid = process.pid
        return process

    @asynccontextmanager
    async def following(self, span: Span, coverage: Coverage) -> AsyncIterator[None]:
        """Count its writes for a span from now on. Raise if a file that is open cannot be saved."""
        writer = Writer(span.number, coverage)
        observer = CommandObserver(span, writer)
        try:
            with refusing_call(span):
                await asyncio.shield(asyncio.to_thread(self._move_to, observer, writer))
            yield
        finally:
            await asyncio.shield(asyncio.to_thread(self.settle))
            if self._writer:
                self._writer.is_idle = True

    def end_idling(self) -> None:
        """Count changes to its open files as its own again. Those so far stay in doubt."""
        self.settle()
        if self._writer:
            self._writer.is_idle = False

    def has_files_open(self) -> bool:
        self.settle()
        return self.tick()

    def before(self, operation: Operation) -> None:
        with self._lock:
            if self._latest and self._latest.span.turn.log.path.exists():  # unless it was pruned
                self._latest.before(operation)

    def report_failure(self, error: Exception) -> None:
        if self._latest:
            self._latest.report_failure(error)

    def tick(self) -> bool:
        return bool(self._latest and self._latest.tick())

    def settle(self) -> None:
        if self._latest:
            self._latest.settle()

    def finish(self) -> None:
        if self._latest:
            self._latest.finish()

    def _move_to(self, observer: CommandObserver, writer: Writer) -> None:
        span = observer.span
        with self._lock:
            if self._latest and self._writer and self._latest.span.turn is span.turn:
                self.settle()
                self._latest.span = span
                self._writer.span = writer.span
                self._writer.coverage = writer.coverage
                self._writer.is_idle = False
            else:
                if self._latest and self._writer:
                    self._latest.span.turn.saver.let_go(self._writer)
                self._latest = observer
                self._writer = writer
            for operation in sorted(_earlier_opens(self._pid), reverse=True):
                span.turn.saver.adopt(self._writer, operation)


def _earlier_opens(pid: int) -> Iterator[Operation]:
    """Yield the open files that a process and its children can write with no call being paused."""
    processes = []
    with suppress(psutil.Error):
        processes = [top := psutil.Process(pid), *top.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                flags: int = getattr(file, "flags", 0)
                if flags & (os.O_WRONLY | os.O_RDWR):
                    appends = flags & os.O_APPEND and not flags & os.O_RDWR
                    yield Operation("append" if appends else "write", file.path)
