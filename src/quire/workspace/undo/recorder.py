"""Recording what a session's calls change, in a log for each turn."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from quire.core.errors import describe_error
from quire.core.events import Listener, Notice, warn_once
from quire.core.text import format_list, one_line
from quire.core.work import ParentSpan
from quire.workspace.interception.operations import Operation
from quire.workspace.sandbox.host_resources import temporary_folders
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.log import Activity, SnapshotMark, TreeTaken, TurnLog, read_logs
from quire.workspace.undo.saver import Saver, Writer
from quire.workspace.undo.spans import UNDO_ADVICE, OpenTurn, Span, refusing_call
from quire.workspace.undo.store import Snapshot, UndoStore, UndoStoreError

if TYPE_CHECKING:
    from quire.workspace.undo.changes import ChangeEvent
    from quire.workspace.undo.scanner import TreeScanner
    from quire.workspace.undo.sources import SourceTree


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
        self._turn: OpenTurn | None = None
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
            span = Span(self._open_turn(), self._report_refusal)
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

    def _report_refusal(self, span: Span, reason: str) -> None:
        self._emit(Notice("warning", f"{reason} `quire prune` frees room."))
        if not span.is_in_call:
            self.tell_model(f"{reason} {UNDO_ADVICE}")

    def close(self) -> None:
        self.end_turn()
        for name in ("_scanner", "_source_tree"):
            if name in vars(self):
                getattr(self, name).close()

    def _open_turn(self) -> OpenTurn:
        if not self._turn:
            log = TurnLog.create(self.store, self._session, one_line(self._task, 200), self._parent)
            self._turn = OpenTurn(self.store, log)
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
