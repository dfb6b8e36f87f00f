"""Recording what a session's calls change, in a log for each turn."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.events import Listener, Notice, warn_once
from quire.core.process import Launch, Runner, Sink
from quire.core.text import format_list, one_line
from quire.core.work import ParentSpan
from quire.storage.owners import keep_touching
from quire.workspace.interception.operations import Operation
from quire.workspace.sandbox.host_resources import temporary_folders
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.log import (
    Activity,
    Author,
    Credited,
    SnapshotMark,
    TreeTaken,
    TurnLog,
    read_logs,
)
from quire.workspace.undo.saved_files import NotSavedError
from quire.workspace.undo.saver import Saver, Writer
from quire.workspace.undo.store import Snapshot, UndoStore, UndoStoreError

if TYPE_CHECKING:
    from quire.workspace.undo.changes import ChangeEvent
    from quire.workspace.undo.scanner import TreeScanner
    from quire.workspace.undo.sources import SourceTree

_T = TypeVar("_T")

_UNDO_ADVICE = (
    "Deleting or renaming a file needs no copy. Otherwise tell the user, who can free room with "
    "`quire prune`, raise undo.maxBytes, or list the path under undo.exclude."
)
_MAX_REFUSALS = 5


class _OpenTurn:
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

    def __init__(self, recorder: "ChangeRecorder", turn: _OpenTurn) -> None:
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
        self._recorder = recorder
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
        return [*self.refusals, _UNDO_ADVICE] if self.refusals else []

    def refuse(self, reason: str) -> None:
        """Tell the user, and later the model, why a write was made to fail."""
        is_new = not any(each.startswith(reason.partition(": ")[0]) for each in self.refusals)
        if is_new and len(self.refusals) < _MAX_REFUSALS:
            self.refusals.append(reason)
            self._recorder.report_refusal(self, reason)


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
        raise UndoStoreError(f"Not run. {reason} {_UNDO_ADVICE}") from None


class ChangeRecorder:
    """Gives a session's calls their spans, and answers what its turn has changed."""

    def __init__(
        self, store: UndoStore, session: str, emit: Listener, parent: ParentSpan | None = None
    ) -> None:
        """With a `parent`, the turns are a worker's, and are undone as part of that span."""
        self.store = store
        self.tell_model: Callable[[str], object] = lambda _: None
        """Takes word of a write that was refused after its call had ended."""
        self._session = session
        self._emit = emit
        self._warn_once = warn_once(emit)
        self._parent = parent
        self._task = ""
        self._is_in_turn = False
        self._turn: _OpenTurn | None = None
        self._scanned: list[Span] = []
        self._last_scanned: Span | None = None
        self._scanning = asyncio.Lock()

    def begin_turn(self, task: str) -> None:
        self.end_turn()
        self._task = task
        self._is_in_turn = True
        if "_scanner" in vars(self):
            self._scanner.forget_ignored()

    def end_turn(self) -> None:
        """End the turn's log, or have it end with the last of its jobs."""
        self._is_in_turn = False
        if self._turn:
            self._turn.release()
        self._turn = None

    @asynccontextmanager
    async def span(
        self, paths: Sequence[Path] = (), *, scan: bool = False, in_doubt: bool = False
    ) -> AsyncIterator[Span]:
        """Open the span of a call, after saving the `paths` that it will write by itself.

        With `scan`, all that changes in the project meanwhile is taken for its work. With
        `in_doubt`, that is recorded too, but as what may be the user's.
        """
        try:
            span = Span(self, self._open_turn())
        except OSError as error:
            raise self._not_run(describe_error(error)) from None
        writer = None
        if paths:
            coverage = Coverage(self.store, temporary=temporary_folders(), everywhere=True)
            writer = Writer(span.number, coverage, is_tool=True)
        async with self.hold(span):
            if not self._is_in_turn:
                self.end_turn()
            try:
                if scan or in_doubt:
                    await self.scan(span, in_doubt=in_doubt)
                if writer:
                    await self._save(span, writer, paths)
                yield span
            finally:
                span.is_in_call = False
                if writer:
                    settle = partial(span.turn.saver.settle, writer, is_final=True)
                    await asyncio.shield(asyncio.to_thread(settle))

    async def scan(self, span: Span, *, in_doubt: bool) -> None:
        """Have snapshots record all that changes in the project until an open span ends."""
        span.is_in_doubt = in_doubt
        self._scanned.append(span)
        try:
            span.snapshot = await asyncio.shield(self._mark())
        except (UndoStoreError, OSError) as error:
            raise self._not_run(describe_error(error)) from None

    @asynccontextmanager
    async def saving(self, span: Span, paths: Sequence[Path]) -> AsyncIterator[None]:
        """Save files that Quire is about to write for a command that ran elsewhere."""
        writer = Writer(span.number, Coverage(self.store))
        try:
            await self._save(span, writer, paths)
            yield
        finally:
            settle = partial(span.turn.saver.settle, writer, is_final=True)
            await asyncio.shield(asyncio.to_thread(settle))

    @asynccontextmanager
    async def hold(self, span: Span) -> AsyncIterator[None]:
        """Keep a span open, and its turn running, as for a job."""
        span.holders += 1
        span.turn.hold()
        try:
            yield
        finally:
            span.holders -= 1
            try:
                if span in self._scanned:
                    if not span.holders:
                        self._scanned.remove(span)
                    await asyncio.shield(self._mark_or_warn())
            finally:
                span.turn.release()

    async def events(self) -> "Iterator[ChangeEvent]":
        """Return what the running turn has changed so far, its workers' changes included."""
        from quire.workspace.undo.changes import turn_events

        if not self._turn:
            return iter(())
        logs = await asyncio.to_thread(read_logs, self.store)
        log = TurnLog(self._turn.log.path, self._turn.log.header)
        return await turn_events(self.store, log, logs)

    async def tree(self) -> str:
        """Return the tree of the source files as they are now."""
        from quire.workspace.undo.changes import ChangeFold
        from quire.workspace.undo.sources import source_changes

        fold, touched = ChangeFold(), {}
        for event in await self.events():
            fold.add(event)
            touched[event.path] = event.change
        touched |= fold.changes()
        return self._keep(await self._source_tree.take(await source_changes(self.store, touched)))

    async def tree_before_turn(self) -> str:
        """Return the latest `tree` without the turn's changes, which alone set the two apart."""
        from quire.workspace.undo.changes import net_changes
        from quire.workspace.undo.history import family_saves
        from quire.workspace.undo.sources import source_changes

        assert self._turn
        changes = await source_changes(self.store, net_changes(await self.events()))
        log = TurnLog(self._turn.log.path, self._turn.log.header)
        saves = family_saves(log, read_logs(self.store))
        return self._keep(await self._source_tree.without(changes, saves))

    def report_refusal(self, span: Span, reason: str) -> None:
        self._emit(Notice("warning", f"{reason} `quire prune` frees room."))
        if not span.is_in_call:
            self.tell_model(f"{reason} {_UNDO_ADVICE}")

    def close(self) -> None:
        self.end_turn()
        for name in ("_scanner", "_source_tree"):
            if name in vars(self):
                getattr(self, name).close()

    def _open_turn(self) -> _OpenTurn:
        if not self._turn:
            log = TurnLog.create(self.store, self._session, one_line(self._task, 200), self._parent)
            self._turn = _OpenTurn(self.store, log)
        return self._turn

    def _keep(self, tree: str) -> str:
        if self._turn:
            with suppress(OSError):
                self._turn.log.append(TreeTaken(tree))
        return tree

    async def _save(self, span: Span, writer: Writer, paths: Sequence[Path]) -> None:
        try:
            with refusing_call(span):
                await asyncio.shield(asyncio.to_thread(_save_paths, span.turn.saver, writer, paths))
        except OSError as error:
            raise self._not_run(describe_error(error)) from None

    def _not_run(self, cause: str) -> UndoStoreError:
        return UndoStoreError(
            f"Not run, as it could not be undone: nothing can be saved in {self.store.folder} "
            f"({cause}). The user should run `quire doctor`."
        )

    async def _mark(self) -> Snapshot:
        """Take a snapshot. What changes until the next counts for the newest call, or else job."""
        async with self._scanning:
            snapshot = await self._scanner.take()
            ended = self._last_scanned
            begun = max(self._scanned[::-1], key=lambda span: span.is_in_call, default=None)
            if ended and (not begun or begun.turn is not ended.turn):
                ended.turn.log.append(SnapshotMark(snapshot, "idle", time.time()))
            if begun:
                then: Activity = "busy" if begun.is_in_call else "jobs"
                then = "shared" if begun.is_in_doubt else then
                mark = SnapshotMark(snapshot, then, time.time(), span=begun.number)
                begun.turn.log.append(mark, sync=True)
            self._last_scanned = begun
            self._warn_of_budget()
            return snapshot

    async def _mark_or_warn(self) -> None:
        try:
            await self._mark()
        except (UndoStoreError, OSError) as error:
            self._emit(Notice("warning", f"A snapshot failed: {describe_error(error)}."))

    def _warn_of_budget(self) -> None:
        from quire.workspace.undo.new_paths import OVER_BUDGET

        if skipped := [p for p, reason in self._scanner.uncopied.items() if reason == OVER_BUDGET]:
            self._warn_once(
                "The project is beyond undo.maxFiles or undo.maxBytes, so snapshots leave out "
                f"{format_list(sorted(skipped), 10)}. What write and edit do there can be undone."
            )

    @cached_property
    def _scanner(self) -> "TreeScanner":
        from quire.workspace.undo.scanner import TreeScanner

        return TreeScanner(self.store)

    @cached_property
    def _source_tree(self) -> "SourceTree":
        from quire.workspace.undo.sources import SourceTree

        return SourceTree(self.store)


def _save_paths(saver: Saver, writer: Writer, paths: Sequence[Path]) -> None:
    """Save files that a tool will write or delete, and note the folders that it must make."""
    for path in paths:
        for folder in reversed([each for each in path.parents if not os.path.lexists(each)]):
            saver.before(writer, Operation("create", str(folder)))
        is_special = os.path.lexists(path) and (
            path.is_symlink() or not (path.is_file() and os.access(path, os.W_OK))
        )
        saver.before(writer, Operation("unlink" if is_special else "write", str(path)))
