"""Starting a command under the filter, and answering its paused calls from a thread."""

import errno
import operator
import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from quire.workspace.interception.operations import CallGuard, Operation, decode
from quire.workspace.interception.seccomp import NotificationListener, PausedCall

if TYPE_CHECKING:
    from quire.workspace.interception.peers import PeerGuard

_T = TypeVar("_T")

_TICK_SECONDS = 0.05


class WriteObserver(Protocol):
    """Whoever is told of one command's changes. It is called from the supervisor's thread."""

    def before(self, operation: Operation) -> None:
        """Get ready for a change, or raise the `OSError` with which it must fail."""

    def report_failure(self, error: Exception) -> None:
        """Take note that a call was made to fail because it could not be examined."""

    def tick(self) -> bool:
        """Catch up with changes that have been made, and tell whether more are under way."""

    def finish(self) -> None:
        """Take note that the last process of the command has ended."""


class Unobserved:
    """A `WriteObserver` that does nothing."""

    def before(self, operation: Operation) -> None:
        pass

    def report_failure(self, error: Exception) -> None:
        pass

    def tick(self) -> bool:
        return False

    def finish(self) -> None:
        pass


def with_guard(
    start_with: Callable[..., Any],
    guard: CallGuard | None,
    peers: "PeerGuard | None",
    *,
    has_set_up: bool,
) -> Callable[..., Any]:
    """Add guards to a launch's way of starting, which is the plain one or `start_supervised`."""
    if start_with is operator.call:
        start_with = partial(start_supervised, observer=Unobserved(), has_set_up=has_set_up)
    return partial(start_with, guard=guard, peers=peers)


def start_supervised(
    start: Callable[[], _T],
    observer: WriteObserver,
    *,
    has_set_up: bool = False,
    guard: CallGuard | None = None,
    peers: "PeerGuard | None" = None,
) -> _T:
    """Call `start` so that the observer hears of all that its child processes are about to change.

    A filter binds one thread and its children for good, so `start` gets a thread of its own.
    Supervision goes on for as long as any descendant lives.

    With `has_set_up`, the first child of the started process builds a sandbox's mounts. Its
    hundreds of calls change none of the user's files, and go on unexamined.
    """
    started = Future[_T]()

    def start_filtered() -> None:
        try:
            reads = bool(guard and guard.pauses_reads)
            listening.set_result(NotificationListener(reads=reads, sockets=bool(peers)))
            started.set_result(start())
        except BaseException as error:
            (started if listening.done() else listening).set_exception(error)

    listening = Future[NotificationListener]()
    threading.Thread(target=start_filtered, name="start").start()
    # Not from the filtered thread, since the supervisor would then wait for itself.
    arguments = listening.result(), observer, guard, peers, has_set_up
    threading.Thread(target=_supervise, args=arguments, name="supervisor", daemon=True).start()
    return started.result()


def _supervise(
    listener: NotificationListener,
    observer: WriteObserver,
    guard: CallGuard | None,
    peers: "PeerGuard | None",
    has_set_up: bool,
) -> None:
    answer = partial(_answer, listener, observer, guard, peers)
    poller = select.poll()
    poller.register(listener.descriptor, select.POLLIN)
    waiting: list[PausedCall] = []
    next_tick = set_up = None
    try:
        while True:
            timeout = 0 if waiting else next_tick and 1000 * _TICK_SECONDS
            ready = poller.poll(timeout)
            events = ready[0][1] if ready else 0
            # A signal can make a call fail until it is received, so that comes before all else.
            if events & select.POLLIN:
                if call := listener.receive(trusted=set_up):
                    waiting.append(call)
                continue
            if waiting:
                call = waiting.pop(0)
                if has_set_up and not set_up and _is_grandchild(call.thread):
                    set_up = call.thread
                answer(call, call.thread == set_up)
                next_tick = next_tick or time.monotonic() + _TICK_SECONDS
            elif events:
                return
            if next_tick and time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS if observer.tick() else None
    except OSError as failure:  # before Linux 5.5, a call cannot be let go on
        observer.report_failure(failure)
    finally:
        listener.close()
        observer.finish()


def _answer(
    listener: NotificationListener,
    observer: WriteObserver,
    guard: CallGuard | None,
    peers: "PeerGuard | None",
    call: PausedCall,
    is_set_up: bool,
) -> None:
    if is_set_up:
        listener.answer(call)
    elif peers and not call.syscall.operands:  # it names no file, and so is a socket's
        peers.answer(listener, call)
    else:
        listener.answer(call, _examine(call, observer, guard))


def _examine(call: PausedCall, observer: WriteObserver, guard: CallGuard | None) -> int:
    """Return the error number with which a call must fail, or 0."""
    try:
        operation = decode(call, reads=bool(guard and guard.pauses_reads))
    except Exception as error:
        observer.report_failure(error)
        return errno.EPERM
    try:
        if operation and guard:
            guard.check(operation)
        if operation and operation.action != "read":
            observer.before(operation)
    except OSError as error:
        return error.errno or errno.EIO
    except Exception as error:  # a bug must not let a change through unsaved
        observer.report_failure(error)
        return errno.EIO
    return 0


def has_left_kernel(thread: int) -> bool:
    """Tell whether a thread has surely finished the call that was let go on: it is not running."""
    return _state_and_parent(thread)[0] not in (b"R", b"D")


def _is_grandchild(thread: int) -> bool:
    return _state_and_parent(_state_and_parent(thread)[1])[1] == os.getpid()


def _state_and_parent(thread: int) -> tuple[bytes, int]:
    try:
        descriptor = os.open(f"/proc/{thread}/stat", os.O_RDONLY)
        try:
            state, parent, _ = os.read(descriptor, 512).rpartition(b") ")[2].split(b" ", 2)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return b"", 0
    return state, int(parent)
