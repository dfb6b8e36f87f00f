"""Saving each file just before its first change in a turn, and noting how it was left.

A path is *touched* before a change and *settled* after it. Content is saved only when something
threatens it: a renamed file, or a log that is appended to, is found again where it lives.
"""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from quire.core.records import new_id
from quire.core.text import MB
from quire.workspace.files import RealPaths
from quire.workspace.interception.operations import Action, Operation
from quire.workspace.undo.build_files import BuildFolders
from quire.workspace.undo.coverage import Coverage, is_excluded
from quire.workspace.undo.git_files import is_index, is_object, repository_of
from quire.workspace.undo.log import Credited, Line, Saved, Settled, Touched, TurnLog, Unsaved
from quire.workspace.undo.open_files import is_being_written
from quire.workspace.undo.saved_files import NotSavedError, SavedFiles, place_of
from quire.workspace.undo.steps import WRITES, Step, StepFinder
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import (
    ABSENT,
    SMALL,
    FileVersion,
    Inode,
    inode_of,
    status_of,
    version_of,
    with_content,
)

_KEPT_FOR_PATCHES = 16 * MB  # in one turn
_LEAST_OBJECT = 4_096
_SLOWEST_CALL_SECONDS = 2

_Look = Callable[[str], os.stat_result | None]


@dataclass(eq=False)
class Writer:
    """One command, or one call of a tool, that changes files in a span."""

    span: int
    coverage: Coverage
    is_tool: bool = False
    checks_out: bool = False
    """Whether it has git bring files in, so that only its other programs' writes are its work."""
    is_idle: bool = False
    """Whether it is a server between calls, whose open files the user may change too."""


@dataclass
class _Original:
    """Content from before the turn, on which some touched path depends."""

    version: FileVersion
    path: str
    is_at_risk: bool = True
    is_written: bool = False
    """Whether the turn may have written to it, or given up its inode."""
    saved: Saved | None = None


@dataclass
class _Touch:
    """A path that has been touched, and is not yet known to be left alone."""

    writer: Writer
    before: FileVersion
    original: _Original | None
    thread: int = 0
    time: float = field(default_factory=time.monotonic)
    """When its latest call was let go on."""
    is_shared: bool = False
    """Whether a process that is not the turn's had the file open for writing too."""
    after: FileVersion | None = None
    """The state that was last logged, if the file was still open then."""


class Saver:
    """Keeps one turn's log, for any number of writers in any threads."""

    def __init__(self, store: UndoStore, log: TurnLog, *, is_limited: bool = True) -> None:
        """Undo itself saves without `is_limited`: no budget or exclusion holds for it."""
        self._store = store
        self._log = log
        self.files = SavedFiles(
            store, log.header.id, store.limits.max_bytes if is_limited else None
        )
        self._excluded = store.limits.exclude if is_limited else []
        self._is_move = not is_limited
        self._builds = BuildFolders(str(store.root))
        self._lock = threading.Lock()
        self._touches: dict[str, _Touch] = {}
        self._left: dict[str, FileVersion] = {}
        """The state in which the turn has left each path that it changed."""
        self._originals: dict[Inode, _Original] = {}
        self._first: dict[str, _Original] = {}
        self._finder = StepFinder(str(store.root))
        self._room_for_patches = _KEPT_FOR_PATCHES

    def before(self, writer: Writer, operation: Operation) -> None:
        """Save what a change threatens, or raise the `OSError` with which it must fail."""
        lines: list[Line] = []
        with self._lock:
            try:
                touches = self._prepare_all(writer, operation, lines)
                if writer.checks_out and touches and not _is_git(operation.thread):
                    names = map(writer.coverage.name, touches)
                    lines += (Credited(writer.span, "agent", name) for name in names)
            finally:
                self._write(lines, sync=operation.action != "metadata")
            for touch in touches.values():  # only now, since saving can take long
                touch.thread = operation.thread
                touch.time = time.monotonic()

    def adopt(self, writer: Writer, operation: Operation) -> None:
        """Save a file that the writer has had open since before the turn, as if it opened it."""
        if operation.path not in self._touches:
            self.before(writer, operation)
            if touch := self._touches.get(operation.path):
                touch.is_shared = False  # the process that has it open is the writer's own

    def let_go(self, writer: Writer) -> None:
        """Settle all of a writer's paths for good, although it may still have them open."""
        with self._lock:
            self._settle([path for path, _ in self._touches_of(writer)])

    def settle_finished(self, writer: Writer, has_returned: Callable[[int], bool]) -> bool:
        """Settle the paths that nothing is writing any more, and tell whether others are left.

        So what the user does to a file later, while the command goes on, is not the command's.
        """
        with self._lock:
            began = time.monotonic()
            own = self._touches_of(writer)
            done = {t.thread for _, t in own}
            done = {thread for thread in done if has_returned(thread)}
            self._settle(
                [
                    path
                    for path, touch in own
                    if (touch.thread in done or began - touch.time > _SLOWEST_CALL_SECONDS)
                    and is_being_written(path) is False
                ]
            )
            return any(path in self._touches for path, _ in own)

    def settle(self, writer: Writer, *, is_final: bool) -> None:
        """Settle all of a writer's paths. Unless `is_final`, open ones are settled again."""
        with self._lock:
            own = dict(self._touches_of(writer))
            still_open = set(filter(is_being_written, own))
            for path in still_open if is_final and not self._is_move else ():
                own[path].is_shared = True  # since none of the writer's own processes is left
            self._settle(list(own), still_open=set() if is_final else still_open)

    def _touches_of(self, writer: Writer) -> list[tuple[str, _Touch]]:
        return [(path, touch) for path, touch in self._touches.items() if touch.writer is writer]

    def _prepare_all(
        self, writer: Writer, operation: Operation, lines: list[Line]
    ) -> dict[str, _Touch]:
        """Get ready for each step of an operation, and return the paths that it touches."""
        steps: Iterable[Step] = [(operation.path, operation.action)]
        look: _Look = {operation.path: (status := status_of(operation.path))}.get
        if operation.destination or (status and operation.action != "unlink"):
            self._guard_saves(writer, operation, lines)
            steps, look = self._finder.steps(operation, writer.coverage), _look_for(operation)
        touches = {}
        for path, action in steps:
            if touch := self._prepare(writer, path, action, look, lines):
                touches[path] = touch
        return touches

    def _guard_saves(self, writer: Writer, operation: Operation, lines: list[Line]) -> None:
        """Keep an operation from spoiling what is already known, whether or not it is a change."""
        action, path, *_ = operation
        if action not in ("write", "update", "append", "metadata") or not (now := status_of(path)):
            return
        if action == "metadata" and stat.S_ISDIR(now.st_mode):  # it may be about to be closed
            inside = [each for each in self._touches if each.startswith(f"{path}/")]
            self._settle(inside, still_open=set(inside), lines=lines)
        elif action != "metadata" and now.st_nlink > 1 and _is_writable_file(path, now):
            with _refusing(writer, path, action):
                self.files.detach(path, writer.coverage.besides)

    def _prepare(
        self, writer: Writer, path: str, action: Action, look: _Look, lines: list[Line]
    ) -> _Touch | None:
        zone = writer.coverage.zone(path)
        if zone.kind == "exempt":
            return None
        status = look(path)
        if zone.kind == "reserved" and not (status and action == "create"):
            raise PermissionError(errno.EPERM, "Quire keeps saved files there")
        if not self._is_change(path, action, status, zone.kind == "temporary"):
            return None
        touch = self._touches.get(path)
        if touch and touch.writer is not writer:
            self._settle([path], lines=lines)
        touch = self._touches.get(path) or self._touch(writer, path, status, lines)
        if status and stat.S_ISREG(status.st_mode):
            original = self._originals.get(inode_of(status))
            if original and not original.is_written and action in WRITES and not writer.is_tool:
                touch.is_shared = bool(is_being_written(path))
            if original:
                with _refusing(writer, path, action):
                    self._protect(writer, path, status, action, lines)
                original.is_written |= action in (*WRITES, "unlink")
        return touch

    def _is_change(
        self, path: str, action: Action, status: os.stat_result | None, is_temporary: bool
    ) -> bool:
        """Tell whether an action could change a path in a way that counts."""
        if action == "stop_appending":
            return path in self._touches
        if is_temporary and path not in self._touches and path not in self._left:
            # `metadata` on nothing is the destination of something older, which must be followed.
            if not status and action == "unlink":
                return False
            if not status and action != "metadata":
                self._finder.scratch.add(path)
            if path in self._finder.scratch:
                return False
        if not status:
            return True
        if action in WRITES:
            return _is_writable_file(path, status)
        return action != "create" and not stat.S_ISSOCK(status.st_mode)

    def _touch(
        self, writer: Writer, path: str, status: os.stat_result | None, lines: list[Line]
    ) -> _Touch:
        name = writer.coverage.name(path)
        before = version_of(path, status)
        original = None
        if (left := self._left.get(path)) and self._is_as_left(path, before, left):
            before = left
        elif status and before.kind == "file":
            original = self._original(path, name, status, before)
            before = original.version
            self._first.setdefault(path, original)
        lines.append(Touched(name, before, writer.span, time.time(), writer.is_tool))
        touch = self._touches[path] = _Touch(writer, before, original)
        return touch

    def _is_as_left(self, path: str, present: FileVersion, left: FileVersion) -> bool:
        """Tell whether a path holds the turn's own work, which needs no copy."""
        if present.kind == "file" and left.content and present.size == left.size <= SMALL:
            present = with_content(path, present)
        return present.matches(left)

    def _original(
        self, path: str, name: str, status: os.stat_result, version: FileVersion
    ) -> _Original:
        """Return the original of a file, which its other hard links share."""
        if (known := self._originals.get(inode_of(status))) and known.version.names > 1:
            is_in_use = known.path in self._touches
            left = self._left.get(known.path, ABSENT)
            if is_in_use or version.matches(known.version) or version.matches(left):
                return known
        product = self._builds.product(name, version.mode)
        version = replace(version, saved=f"{status.st_ino}.{new_id(6)}", product=product)
        if is_index(name):
            version = with_content(path, version)
        original = self._originals[inode_of(status)] = _Original(version, path)
        return original

    def _protect(
        self, writer: Writer, path: str, status: os.stat_result, action: Action, lines: list[Line]
    ) -> None:
        """Save a file's content if some path depends on it and the action threatens it."""
        original = self._originals.get(inode_of(status))
        if action == "unlink" and status.st_nlink == 1 and not (original and original.is_at_risk):
            self._originals.pop(inode_of(status), None)  # its number may be given to another file
        if not (original and original.is_at_risk) or action == "metadata":
            return
        names = map(writer.coverage.name, {path, original.path})
        may_go_unsaved = all(is_excluded(name, self._excluded) for name in names)
        if action in ("append", "rename"):
            # The content lives on, so a copy only guards it from the user. It would not be one of
            # the names of a file that has several.
            is_cheap = status.st_size <= SMALL and (action == "append" or status.st_nlink == 1)
            with suppress(NotSavedError):
                if is_cheap and not may_go_unsaved:
                    original.saved = self.files.copy(path, original.version)
            if not original.saved:
                return
        elif may_go_unsaved:
            lines.append(Unsaved(original.version.saved))
        else:
            beside = writer.coverage.zone(path).beside
            saved = self.files.link(path, original.version, beside) if action == "unlink" else None
            original.saved = saved or self.files.copy(path, original.version)
        lines += filter(None, [original.saved])
        original.is_at_risk = False

    def _write(self, lines: list[Line], *, sync: bool) -> None:
        """Log some lines, and sync them if they are all that remembers something."""
        if not lines:
            return
        must_last = sync and any(map(_must_last, lines))
        # The next move reverses only what this one has logged. A file's line goes with its save.
        is_unlisted = self._is_move and any(
            isinstance(line, Touched) and line.before.kind != "file" for line in lines
        )
        try:
            self._log.append(*lines, sync=is_unlisted or must_last)
        except OSError as error:
            self._forget(lines)
            why = f"{self._log.path} could not be written: {error.strerror}"
            raise NotSavedError(error.errno, why) from None

    def _forget(self, lines: list[Line]) -> None:
        """Take back what was not logged, so that the next attempt saves it again."""
        for line in lines:
            if isinstance(line, Touched):
                self._touches.pop(str(self._store.root / line.path), None)
            for original in self._originals.values() if isinstance(line, Saved | Unsaved) else ():
                if original.saved is line or line == Unsaved(original.version.saved):
                    if original.saved:
                        self.files.discard(original.saved)
                    original.saved = None
                    original.is_at_risk = True

    def _settle(
        self, paths: list[str], still_open: set[str] | None = None, lines: list[Line] | None = None
    ) -> None:
        settled: list[Line] = []
        needless: list[Saved] = []
        real = RealPaths()
        for path in paths:
            touch = self._touches[path]
            with suppress(OSError):  # then it is settled when the log is next read
                status = _status_by(real, path)
                after = self._describe(path, touch, status, settled)
                is_unchanged = self._is_unchanged(touch, after)
                is_open = path in (still_open or ())
                if touch.writer.is_idle and touch.after and not after.matches(touch.after):
                    touch.is_shared = True
                if after != touch.after or not is_open:
                    name = touch.writer.coverage.name(path)
                    settled.append(Settled(name, after, is_unchanged, touch.is_shared, is_open))
                touch.after = after
                if is_open:
                    continue
                if not is_unchanged or path in self._left:
                    self._left[path] = after
                elif status:
                    needless += self._release(path, touch.original, status)
            del self._touches[path]
        if lines is not None:
            lines += settled
        elif settled:
            with suppress(OSError):
                self._log.append(*settled)
                for saved in needless:
                    self.files.discard(saved)

    def _describe(
        self, path: str, touch: _Touch, status: os.stat_result | None, lines: list[Line]
    ) -> FileVersion:
        """Return the state in which a path was left. Only what the turn wrote is read."""
        name = touch.writer.coverage.name(path)
        after = version_of(path, status)
        if not status or after.kind != "file" or is_object(name):
            return after
        known = self._originals.get(inode_of(status))
        if known and not known.is_written and after.size != known.version.size:
            # The turn only renamed it or set its mode, while somebody else wrote to it.
            return replace(after, size=known.version.size, mtime=known.version.mtime)
        if known and known.is_at_risk:
            return replace(after, content=known.version.content, product=known.version.product)
        after = replace(after, product=self._builds.product(name, after.mode))
        first = self._first.get(path)
        could_be_first = bool(first and first.version.size == after.size and not after.product)
        if after.size <= SMALL and not (after.product or is_index(name)):
            after = self._keep_for_patch(path, name, after)
        elif is_index(name) or (first and could_be_first and first.version.inode == after.inode):
            after = with_content(path, after)
        if first and could_be_first and after.content and first.saved and not first.saved.content:
            found = with_content(place_of(self._store, first.saved), ABSENT).content
            first.saved = replace(first.saved, content=found)
            lines.append(first.saved)
        return after

    def _keep_for_patch(self, path: str, name: str, version: FileVersion) -> FileVersion:
        """Add the content of a small file, and keep it for `quire diff` if it may be source."""
        is_output = name[0] == "/" or repository_of(name) or self._builds.contains(name)
        if is_output or self._room_for_patches < 0:
            return with_content(path, version)
        self._room_for_patches -= max(version.size, _LEAST_OBJECT)
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                return replace(version, content=self._store.write_object(file.read()))
        except OSError:
            return with_content(path, version)

    def _is_unchanged(self, touch: _Touch, after: FileVersion) -> bool:
        before = touch.before
        if not (original := touch.original) or before.kind != "file" or before.content:
            return before.is_same(after)
        if original.is_at_risk:  # so nothing has written to it, though its time may be new
            return replace(after, mtime=before.mtime).is_same(before)
        saved = original.saved
        content = saved.content if saved and saved.size == before.size else ""
        return replace(before, content=content).is_same(after)

    def _release(
        self, path: str, original: _Original | None, status: os.stat_result
    ) -> list[Saved]:
        """Forget a file that was touched for nothing, and return its needless save."""
        self._first.pop(path, None)
        if not original or original.version.names > 1:
            return []
        key = status.st_dev, original.version.inode
        if self._originals.get(key) is original:
            del self._originals[key]
        return [original.saved] if original.saved else []


def _status_by(real: RealPaths, path: str) -> os.stat_result | None:
    """Return a path's status, unless a link leads to its folder. Then it is some other path."""
    return status_of(path) if real.is_real(path.rpartition("/")[0] or "/") else None


def _look_for(operation: Operation) -> _Look:
    """Return how to get the status of the paths that an operation changes."""
    if not operation.destination:
        return status_of
    folders = (path.rpartition("/")[0] for path in (operation.path, operation.destination))
    return partial(_status_by, RealPaths((folder, folder) for folder in folders))


def _must_last(line: Line) -> bool:
    """Tell whether a line alone says where content is or what a path was."""
    if isinstance(line, Touched):
        before = line.before
        is_saved = bool(before.saved) and not before.product
        return is_saved or before.kind in ("link", "pipe", "folder")
    return isinstance(line, Saved) and "/rebuildable/" not in line.file


def _is_git(thread: int) -> bool:
    """Tell whether a paused thread is git's, or of a program such as `git-lfs`."""
    with suppress(OSError), open(f"/proc/{thread}/comm", "rb") as name:  # noqa: PTH123
        return name.read().strip().partition(b"-")[0] == b"git"
    return True


def _is_writable_file(path: str, status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)


@contextmanager
def _refusing(writer: Writer, path: str, action: Action) -> Iterator[None]:
    """Turn a failure to save a file into the error with which its change must fail."""
    try:
        yield
    except OSError as error:
        if not os.path.lexists(path):  # there is nothing to lose, and the call fails by itself
            return
        why = error.strerror if isinstance(error, NotSavedError) else str(error)
        # A Fortran program that is refused so opens its input again, to read only.
        number = errno.EACCES if action == "update" else error.errno
        raise NotSavedError(number, why, writer.coverage.name(path)) from None
