"""The thread through which a process changes the slot table, and waits for room in it."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

_Table = TypeVar("_Table")
_T = TypeVar("_T")
_Request = tuple[Callable[[Any], Any], Future[Any]]

_SHORTEST_PAUSE_SECONDS = 0.004
_LONGEST_PAUSE_SECONDS = 0.1
_RETRY_ALL_SECONDS = 0.5


class NoFreeSlotError(Exception):
    """A change's request to be tried again, after the others that wait in the same `line`.

    `has_room` tells whether that is worth doing, from a table that it does not change.
    """

    def __init__(self, line: Hashable, has_room: Callable[[Any], object]) -> None:
        self.line = line
        self.has_room = has_room


class SlotEditor(Generic[_Table]):
    """Applies changes to the table at `path`, in order, and many of them with one save.

    When the table changes, each line is tried only as far as it moves, so the cost of a change does
    not depend on how many wait. All are tried twice a second, for what changes with time alone.
    What other processes change is seen through `peek`, which takes no lock.
    """

    def __init__(
        self,
        path: Path,
        peek: Callable[[], _Table],
        edit: Callable[[], AbstractContextManager[_Table]],
    ) -> None:
        self._path = path
        self._peek = peek
        self._edit = edit
        self._arrivals = SimpleQueue[_Request]()
        self._lines = defaultdict[Hashable, deque[tuple[_Request, NoFreeSlotError]]](deque)
        self._is_running = False
        self._lock = threading.Lock()

    def submit(self, change: Callable[[_Table], _T]) -> asyncio.Future[_T]:
        """Return the result of a change, which is set once the table has been saved.

        A cancelled change may still be made, but not after one that is submitted later.
        """
        future = Future[_T]()
        with self._lock:
            self._arrivals.put((change, future))
            if not self._is_running:
                threading.Thread(target=self._run, name="slots").start()
                self._is_running = True
        return asyncio.wrap_future(future)

    def _run(self) -> None:
        seen = None
        changed_at = retried_at = now = time.monotonic()
        while self._has_work():
            pause = max(_SHORTEST_PAUSE_SECONDS, (now - changed_at) / 4)
            arrivals = self._take_arrivals(min(pause, _LONGEST_PAUSE_SECONDS))
            now = time.monotonic()
            if is_due := now - retried_at > _RETRY_ALL_SECONDS:
                retried_at = now
            if has_changed := (stamp := self._stamp()) != seen:
                seen, changed_at = stamp, now
            if arrivals or is_due or (has_changed and self._has_room()):
                self._apply(arrivals, retry_all=is_due)

    def _has_work(self) -> bool:
        with self._lock:
            is_awaited = bool(self._lines) and threading.main_thread().is_alive()
            self._is_running = is_awaited or not self._arrivals.empty()
            return self._is_running

    def _take_arrivals(self, pause: float) -> list[_Request]:
        try:
            first = self._arrivals.get(timeout=pause)
        except Empty:
            return []
        return [first, *self._take_present()]

    def _take_present(self) -> list[_Request]:
        return [self._arrivals.get() for _ in range(self._arrivals.qsize())]

    def _has_room(self) -> bool:
        try:
            table = self._peek()
            return any(line[0][1].has_room(table) for line in self._lines.values())
        except Exception:  # the attempt will meet it too, and report it
            return True

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _apply(self, arrivals: list[_Request], *, retry_all: bool) -> None:
        if retry_all:
            arrivals = [*self._empty_lines(), *arrivals]
        outcomes: list[Callable[[], None]] = []
        try:
            with self._edit() as table:
                arrivals += self._take_present()  # which came while it waited for the lock
                for request in arrivals:
                    if refusal := _attempt(request, table, outcomes):
                        self._lines[refusal.line].append((request, refusal))
                for name, line in list(self._lines.items()):
                    while line and not _attempt(line[0][0], table, outcomes):
                        arrivals.append(line.popleft()[0])
                    if not line:
                        del self._lines[name]
        except Exception as error:
            failed = [*arrivals, *self._empty_lines()]
            outcomes = [partial(future.set_exception, error) for _, future in failed]
        for settle in outcomes:
            with suppress(InvalidStateError):  # it was cancelled meanwhile
                settle()

    def _empty_lines(self) -> list[_Request]:
        waiting = [request for line in self._lines.values() for request, _ in line]
        self._lines.clear()
        return waiting


def _attempt(
    request: _Request, table: object, outcomes: list[Callable[[], None]]
) -> NoFreeSlotError | None:
    """Try a change, and add to `outcomes` the call that will tell its result."""
    change, future = request
    try:
        if not future.cancelled():
            outcomes.append(partial(future.set_result, change(table)))
    except NoFreeSlotError as refusal:
        return refusal.with_traceback(None)  # which would keep the table in memory
    except Exception as error:
        outcomes.append(partial(future.set_exception, error))
    return None
