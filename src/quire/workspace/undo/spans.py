"""Spans, which are the parts of a turn, and observing the commands that run in them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.process import Launch, Runner, Sink
from quire.core.work import ParentSpan
from quire.storage.owners import keep_touching
from quire.workspace.interception.operations import Operation
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.log import Author, Credited, TurnLog
from quire.workspace.undo.saved_files import NotSavedError
from quire.workspace.undo.saver import Saver, Writer
from quire.workspace.undo.store import Snapshot, UndoStore, UndoStoreError

_T = TypeVar("_T")

UNDO_ADVICE = (
    "Deleting or renaming a file needs no copy. Otherwise tell the user, who can free room with "
    "`quire prune`, raise undo.maxBytes, or list the path under undo.exclude."
)
_MAX_REFUSALS = 5


class OpenTurn:
    """A turn's log while it is written. It ends when the turn and all of its spans have."""

    def __init__(self, store: UndoStore, log: TurnLog) -> None:
        self.log = log
        self.saver = Saver(store, log)
        self.spans = 0
        self._holders = 1
        self._heartbeat = asyncio.create_task(keep_touching(log.path))

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._heartbeat.cancel()
            self.log.end()


class Span:
    """The part of a turn that one call makes, with any job or worker that the call starts."""

    def __init__(self, turn: OpenTurn, report_refusal: "Callable[[Span, str], None]") -> None:
        self.turn = turn
        self.number = turn.spans
        self.holders = 0
        self.is_in_call = True
        self.checks_out = False
        """As in `Writer`."""
        self.refusals: list[str] = []
        """Why each write was made to fail."""
        self.snapshot: Snapshot | None = None
        """The project at its start, if it is watched by snapshots."""
        self.is_in_doubt = False
        """Whether what only snapshots see may be the user's, and so is not taken for its work."""
        self.commands: list[CommandObserver] = []
        """The intercepted commands that it started, while they run."""
        self._report_refusal = report_refusal
        turn.spans += 1

    @property
    def as_parent(self) -> ParentSpan:
        """What a worker's log names, to be part of this span."""
        return ParentSpan(self.turn.log.header.id, self.number)

    def credit(self, author: Author) -> None:
        """Record that its changes are not Quire's own work. They are undone all the same."""
        self.turn.log.append(Credited(self.number, author))

    def intercept(self, runner: Runner, coverage: Coverage, *, has_set_up: bool = False) -> Runner:
        """Return a runner whose commands have each file saved just before they change it."""
        return _InterceptingRunner(runner, self, coverage, has_set_up)

    def take_over(self, earlier: "Span") -> None:
        """Count what an earlier span's running commands change from now on as this span's work."""
        for observer in earlier.commands:
            observer.move_to(self)

    @property
    def advice(self) -> list[str]:
        """What to tell the model of the writes that were made to fail, if any were."""
        return [*self.refusals, UNDO_ADVICE] if self.refusals else []

    def refuse(self, reason: str) -> None:
        """Tell the user, and later the model, why a write was made to fail."""
        is_new = not any(each.startswith(reason.partition(": ")[0]) for each in self.refusals)
        if is_new and len(self.refusals) < _MAX_REFUSALS:
            self.refusals.append(reason)
            self._report_refusal(self, reason)


class _InterceptingRunner:
    def __init__(self, runner: Runner, span: Span, coverage: Coverage, has_set_up: bool) -> None:
        self._has_set_up = has_set_up
        self._runner = runner
        self._span = span
        self._coverage = coverage

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        async with AsyncExitStack() as stack:
            start_with = partial(self._start, stack)
            return await self._runner.run(replace(launch, start_with=start_with), out, err)

    def _start(self, stack: AsyncExitStack, start: Callable[[], _T], **guards: Any) -> _T:
        """Start a process with an observer of its own, as a sandbox may need several tries."""
        from quire.workspace.interception.supervisor import start_supervised

        writer = Writer(self._span.number, self._coverage, checks_out=self._span.checks_out)
        observer = CommandObserver(self._span, writer)
        self._span.commands.append(observer)
        stack.push_async_callback(self._settle, observer)
        return start_supervised(start, observer, has_set_up=self._has_set_up, **guards)

    async def _settle(self, observer: "CommandObserver") -> None:
        self._span.commands.remove(observer)
        with observer.held_turns:
            if not observer.has_finished:
                await asyncio.shield(asyncio.to_thread(observer.settle))


class CommandObserver:
    """The `WriteObserver` of one command, which outlives it if it leaves a process running."""

    def __init__(self, span: Span, writer: Writer) -> None:
        self.held_turns = ExitStack()
        self.span = span
        self.has_finished = False
        self._writers = [(span.turn.saver, writer)]
        """The last takes new changes. The others keep the files that were opened under them."""
        self._loop = asyncio.get_running_loop()

    def move_to(self, span: Span) -> None:
        """Record changes in another span, whose turn then lasts as long as the command."""
        span.turn.hold()
        self.held_turns.callback(span.turn.release)
        self._writers.append((span.turn.saver, Writer(span.number, self._writers[0][1].coverage)))
        self.span = span

    def before(self, operation: Operation) -> None:
        saver, writer = self._writers[-1]
        try:
            saver.before(writer, operation)
        except NotSavedError as error:
            self._report(describe_refusal(error))
            raise

    def report_failure(self, error: Exception) -> None:
        self._report(
            f"A write was refused, as Quire could not examine it: {describe_error(error)}."
        )

    def tick(self) -> bool:
        from quire.workspace.interception.supervisor import has_left_kernel

        left = [saver.settle_finished(writer, has_left_kernel) for saver, writer in self._writers]
        return any(left)

    def settle(self) -> None:
        for saver, writer in self._writers:
            saver.settle(writer, is_final=False)

    def finish(self) -> None:
        for saver, writer in self._writers:
            saver.settle(writer, is_final=True)
        self.has_finished = True

    def _report(self, reason: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.span.refuse, reason)


def describe_refusal(error: NotSavedError) -> str:
    return (
        f"A write to {error.filename or 'a file'} was refused, because it could not be undone: "
        f"{error.strerror}."
    )


@contextmanager
def refusing_call(span: Span) -> Iterator[None]:
    """Turn a failure to save a file before a call into the error that the call ends with."""
    try:
        yield
    except NotSavedError as error:
        span.refuse(reason := describe_refusal(error))
        raise UndoStoreError(f"Not run. {reason} {UNDO_ADVICE}") from None
