"""Taking snapshots around whatever a session does to its project."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.events import Listener, Notice
from quire.core.text import format_list, one_line
from quire.storage.owners import keep_touching
from quire.workspace.snapshots.changes import net_changes
from quire.workspace.snapshots.log import Activity, RunningLog, SnapshotMark
from quire.workspace.snapshots.new_paths import OVER_BUDGET
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import Snapshot, SnapshotError, SnapshotStore

_QUICK_SECONDS = 0.015


class ChangeRecorder:
    """Takes snapshots around a session's calls and jobs, and logs them by turn.

    Snapshots are taken one at a time, in tasks that a cancelled turn does not cut short. In a large
    project, the one after a command is taken while the model thinks. If the next command comes
    before it is done, it serves as that command's snapshot too.
    """

    def __init__(
        self,
        store: SnapshotStore,
        session: str,
        task: str,
        emit: Listener,
        covered: bool = False,
        *,
        in_turn: bool = True,
    ) -> None:
        self._covered = covered
        self.log: RunningLog | None = None
        self._store = store
        self._session = session
        self._emit = emit
        self._scanner = TreeScanner(store)
        self._task = task
        self._in_turn = in_turn
        self._active = Counter[str]()
        self._has_own_jobs = False
        self._last_snapshot: asyncio.Task[Snapshot] | None = None
        self._last_was_whole = self._is_quick = self._has_warned = False
        self._heartbeat: asyncio.Task[None] | None = None

    async def begin_turn(self, task: str) -> None:
        """Start a new log. It takes over the jobs that are still running."""
        await self._wait_for_snapshots()
        self._scanner.forget_ignored()
        snapshot = await asyncio.shield(self._mark("idle")) if self._active.total() else None
        self._end_log()
        self._task = task
        self._in_turn = True
        self._has_own_jobs = False
        if snapshot:
            self._append(SnapshotMark(snapshot, "shared", time.time()))

    async def end_turn(self) -> None:
        await self._wait_for_snapshots()
        self._in_turn = False
        if self._active.total():
            self._mark("shared")
            await self._wait_for_snapshots()
        else:
            self._end_log()

    @asynccontextmanager
    async def watch(
        self, paths: Sequence[Path] = (), *, whole: bool = True, job: bool = False
    ) -> AsyncIterator[Snapshot]:
        """Count as the turn's work what changes meanwhile, in these paths or the `whole` tree.

        It yields the snapshot from before. A turn begins with one of the whole tree, so that
        the trees in its receipt are the project's.
        """
        whole |= self._active.total() > 0
        self._active["job" if job else "call"] += 1
        self._has_own_jobs |= job
        try:
            try:
                if not (whole or self.log):
                    await asyncio.shield(self._mark("idle"))
                marking = self._mark("busy", paths, whole=whole, reuse=not paths)
                before = await asyncio.shield(marking)
            except (SnapshotError, OSError) as error:
                raise SnapshotError(
                    f"Not run, as it could not be undone: no snapshot could be saved in "
                    f"{self._store.folder} ({describe_error(error)}). "
                    "The user should run `quire doctor`."
                ) from None
            yield before
        finally:
            self._active["job" if job else "call"] -= 1
            after = self._mark(self._activity, paths, whole=whole)
            if self._is_quick or not self._in_turn:
                await asyncio.wait([after])
            if not (self._in_turn or self._active.total()):
                self._end_log()

    async def snapshot(self) -> Snapshot:
        """Take a snapshot now. It is kept for as long as the turn is."""
        return await asyncio.shield(self._mark(self._activity))

    async def position(self) -> int:
        """Return the number of the span that has begun with the latest snapshot."""
        await self._wait_for_snapshots()
        return len(self.log.marks) - 1 if self.log else 0

    async def tree(self) -> str | None:
        """Return the tree of the latest snapshot, unless that failed."""
        await self._wait_for_snapshots()
        last = self._last_snapshot
        return last.result().tree if last and not (last.cancelled() or last.exception()) else None

    async def changed(self, counts: Callable[[int, Activity], bool]) -> list[str]:
        """Return the restorable files that changed in the spans for which `counts` is true."""
        await self._wait_for_snapshots()
        numbered = self.log.marks.oldest_first() if self.log else ()
        marks = (m if counts(at, m.then) else replace(m, then="idle") for at, m in numbered)
        changes = await net_changes(self._store, marks)
        return [path for path, c in changes.items() if c.is_restorable and not c.is_folder]

    async def aclose(self) -> None:
        await self._wait_for_snapshots()
        self._end_log()
        self._scanner.close()

    @property
    def _activity(self) -> Activity:
        if self._active["call"] or not self._active["job"]:
            return "busy" if self._active["call"] else "idle"
        return "jobs" if self._in_turn and self._has_own_jobs else "shared"

    def _mark(
        self, then: Activity, paths: Sequence[Path] = (), *, whole: bool = True, reuse: bool = False
    ) -> asyncio.Task[Snapshot]:
        """Queue a snapshot, to be logged with the activity that follows it."""
        last = self._last_snapshot
        last = None if last and last.done() else last
        root = self._store.root
        reused = last if reuse and self._last_was_whole else None
        named = [str(path.relative_to(root)) for path in paths if path.is_relative_to(root)]
        outside = tuple(str(path) for path in paths if not path.is_relative_to(root))

        async def take() -> Snapshot:
            if last:
                await asyncio.wait([last])
            started = time.monotonic()
            snapshot = await (reused or self._scanner.take(named, whole=whole))
            if whole and not reused:
                self._is_quick = time.monotonic() - started < _QUICK_SECONDS
                self._warn_of_budget()
            self._append(SnapshotMark(snapshot, then, time.time(), outside))
            return snapshot

        self._last_snapshot = asyncio.create_task(take())
        self._last_was_whole = whole
        self._last_snapshot.add_done_callback(self._report_failure)
        return self._last_snapshot

    async def _wait_for_snapshots(self) -> None:
        while self._last_snapshot and not self._last_snapshot.done():
            await asyncio.wait([self._last_snapshot])

    def _report_failure(self, task: asyncio.Task[Snapshot]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._emit(Notice("warning", f"A snapshot failed: {describe_error(error)}."))

    def _warn_of_budget(self) -> None:
        uncopied = {} if self._has_warned else self._scanner.uncopied
        if skipped := [path for path, reason in uncopied.items() if reason == OVER_BUDGET]:
            self._has_warned = True
            message = (
                f"The project is {OVER_BUDGET}, so what commands do to these cannot be undone, "
                f"though write and edit can: {format_list(sorted(skipped), 10)}"
            )
            self._emit(Notice("warning", message))

    def _append(self, mark: SnapshotMark) -> None:
        if self.log is None:
            task = one_line(self._task, 200)
            self.log = RunningLog(self._store, self._session, task, covered=self._covered)
            self._heartbeat = asyncio.create_task(keep_touching(self.log.path))
        self.log.mark(mark)

    def _end_log(self) -> None:
        if self.log and self._heartbeat:
            self._heartbeat.cancel()
            with suppress(OSError):  # then it reads as a turn that was killed
                self.log.end()
        self.log = None
