"""What a turn changed: the events in its log and its workers', folded into one change a path."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from quire.core.records import Record
from quire.workspace.undo.coverage import EXCLUDED
from quire.workspace.undo.git_files import git_folder_of, is_head_log, is_index, is_object
from quire.workspace.undo.log import (
    Author,
    Credited,
    Line,
    Saved,
    Settled,
    Touched,
    TurnLog,
    Unsaved,
    descendants,
)
from quire.workspace.undo.scanned import differences_between, differences_in_slices
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import ABSENT, SMALL, FileVersion, present_version, with_content

_MOMENT_SECONDS = 1


class PathChange(Record, frozen=True, gc=False):
    """A change to one path.

    If it is `shared`, the user may have had a part in it. It is `named` if a tool made it, and
    `scanned` if it is only known to have happened during a call.
    """

    before: FileVersion
    after: FileVersion
    shared: bool = False
    named: bool = False
    scanned: bool = False

    @property
    def is_folder(self) -> bool:
        return {self.before.kind, self.after.kind} <= {"folder", "absent"}

    @property
    def is_restorable(self) -> bool:
        """Whether it can be undone. A path with no copy is removed only to put something back."""
        kinds = (self.before.kind, self.after.kind)
        return kinds[0] != "uncopied" and kinds != ("absent", "uncopied")


Changes = dict[str, PathChange]


class ChangeEvent(Record, frozen=True, gc=False):
    """One change, in the `span` of a call. If it `is_unchanged`, at most the file's time is new."""

    path: str
    change: PathChange
    span: int
    time: float
    is_unchanged: bool = False
    author: Author = "agent"


async def turn_events(store: UndoStore, log: TurnLog, logs: list[TurnLog]) -> Iterator[ChangeEvent]:
    """Return in order what a turn's calls and workers did, but not its own undos and redos.

    A worker's events count for the span that started it, and include its rollback. A delegate's are
    not the turn's own work.
    """
    spans = {log.header.id: -1}
    own = (each for each in await log_events(store, log) if each.span >= 0)
    of_workers: list[ChangeEvent] = []
    for child in descendants(log, logs):
        parent = child.header.parent
        assert parent
        span = spans[child.header.id] = (
            parent.span if spans[parent.turn] < 0 else spans[parent.turn]
        )
        of_workers += (
            replace(each, span=span, author="agent" if each.author == "agent" else "other")
            for each in await log_events(store, child)
        )
    return _merged(own, of_workers)


async def log_events(store: UndoStore, log: TurnLog) -> Iterator[ChangeEvent]:
    """Return the events of one log in order. They are read as they are asked for."""
    events = _merged(_touch_events(store, log), await _snapshot_events(store, log))
    credited = {(c.span, c.path): c.author for c in log.other_lines if isinstance(c, Credited)}

    def with_author(event: ChangeEvent) -> ChangeEvent:
        author = credited.get((event.span, event.path)) or credited.get((event.span, ""))
        return replace(event, author=author) if author else event

    return map(with_author, events) if credited else events


def _merged(ordered: Iterator[ChangeEvent], others: list[ChangeEvent]) -> Iterator[ChangeEvent]:
    time = attrgetter("time")
    return heapq.merge(ordered, sorted(others, key=time), key=time) if others else ordered


async def _snapshot_events(store: UndoStore, log: TurnLog) -> list[ChangeEvent]:
    """Return the changes that only a log's snapshots show."""
    events: list[ChangeEvent] = []
    times: dict[str, list[float]] = {}
    for line in log.path_lines() if (marks := log.marks) else ():
        if isinstance(line, Touched):
            times.setdefault(line.path, []).append(line.time)
    async for start, end, found in differences_in_slices(store, marks):
        # What changes in a moment is taken for the turn's, as it is while a command runs.
        is_long = end.time - start.time > _MOMENT_SECONDS
        is_open_to_user = start.then == "shared" or (start.then == "jobs" and is_long)
        for path, (before, after) in found.items():
            is_known = any(start.time <= each <= end.time for each in times.get(path, ()))
            # What had no copy, and has one from now on, was not made by the turn.
            if not is_known and (before.kind != "uncopied" or after == ABSENT):
                shared = is_open_to_user or path in end.shared
                change = PathChange(before, after, shared, scanned=True)
                author: Author = "other" if start.then == "shared" else "agent"
                events.append(ChangeEvent(path, change, start.span, end.time, author=author))
    for number, move in enumerate(log.moves, start=1):
        if move.before and move.after:
            found = await differences_between(store, move.before, move.after)
            events += (ChangeEvent(p, PathChange(*pair), -number, 0) for p, pair in found.items())
    return events


def _touch_events(store: UndoStore, log: TurnLog) -> Iterator[ChangeEvent]:
    """Pair each touch with how it was last settled. One that never was is taken as it is now."""
    saves = log.saves
    unsaved = {line.name for line in log.other_lines if isinstance(line, Unsaved)}
    for touched, settled in touches_of(log):
        before = _with_saved_content(touched, saves.get(touched.before.saved))
        if before.saved in unsaved:
            before = FileVersion("uncopied", EXCLUDED)
        settled = settled or Settled(touched.path, observe(store, touched.path))
        change = PathChange(before, settled.after, settled.shared, touched.named)
        yield ChangeEvent(touched.path, change, touched.span, touched.time, settled.is_unchanged)


def touches_of(log: TurnLog) -> Iterator[tuple[Touched, Settled | None]]:
    """Yield each touch of a log, with the last word on how it was left."""
    return pair_touches(log.path_lines(), has_ended=log.has_ended)


def pair_touches(
    lines: Iterable[Line], *, has_ended: bool = True
) -> Iterator[tuple[Touched, Settled | None]]:
    """Yield the touches in order. Until a turn `has_ended`, each comes as soon as it is settled.

    After that a path may be settled twice: by `quire diff`, say, and then by a process that the
    turn left running. The second counts, unless the path has been undone in between.
    """
    pairs: dict[int, tuple[Touched, Settled | None]] = {}
    latest: dict[str, int] = {}
    first = 0
    for line in lines:
        if isinstance(line, Touched):
            if (at := latest.get(line.path, -1)) in pairs and is_open(pairs[at][1]):
                pairs[at] = pairs[at][0], Settled(line.path, line.before)
            at = latest[line.path] = first + len(pairs)
            pairs[at] = line, None
        elif isinstance(line, Settled) and (at := latest.get(line.path, -1)) in pairs:
            touched, settled = pairs[at]
            if touched.span >= 0 or is_open(settled):
                pairs[at] = touched, line
        while not has_ended and pairs and not is_open(pairs[first][1]):
            yield pairs.pop(first)
            first += 1
    yield from pairs.values()


def is_open(settled: Settled | None) -> bool:
    """Tell whether a touched path may yet change, by the last word on it."""
    return settled is None or settled.is_open


def observe(store: UndoStore, path: str) -> FileVersion:
    """Return the present state of a path that nobody settled."""
    with suppress(OSError):
        version = present_version(store.root / path)
        is_known_by_content = version.kind == "file" and (version.size <= SMALL or is_index(path))
        return with_content(store.root / path, version) if is_known_by_content else version
    return ABSENT


def _with_saved_content(touched: Touched, saved: Saved | None) -> FileVersion:
    before = touched.before
    is_whole = saved is not None and saved.size == before.size and not before.content
    return replace(before, content=saved.content) if saved and is_whole else before


class ChangeFold:
    """A fold of events into the change from each path's first state to its last."""

    def __init__(self) -> None:
        self._net: Changes = {}

    def add(self, event: ChangeEvent) -> None:
        change = event.change
        if (first := self._net.get(event.path)) is None:
            if not event.is_unchanged:
                self._net[event.path] = change
        elif not (change.scanned and first.after.is_same(change.after)):  # two workers both saw it
            is_broken = not first.after.matches(change.before)
            shared = first.shared or change.shared or is_broken
            # After a rollback, the newer save is the one that is still there.
            is_fresh_start = change.before.saved and first.before.is_same(change.before)
            before = change.before if is_fresh_start and not event.is_unchanged else first.before
            named = first.named or change.named
            self._net[event.path] = PathChange(
                before, change.after, shared, named, first.scanned or change.scanned
            )

    def changes(self) -> Changes:
        """Return the changes so far, in order of path."""
        net = ((path, self._net[path]) for path in sorted(self._net))
        return _without_git_additions({p: c for p, c in net if not c.before.is_same(c.after)})


def net_changes(events: Iterable[ChangeEvent]) -> Changes:
    """Return the changes that some events add up to."""
    fold = ChangeFold()
    for event in events:
        fold.add(event)
    return fold.changes()


def _without_git_additions(changes: Changes) -> Changes:
    """Leave out what git only adds to: its objects, and the reflog that keeps them reachable.

    They do go with a repository that was itself made, as by a clone or `git worktree add`.
    """

    def is_addition(path: str, change: PathChange) -> bool:
        if change.after == ABSENT or not (repository := git_folder_of(path)):
            return False
        if (head := changes.get(f"{repository}/HEAD")) and head.before == ABSENT:
            return False
        return is_object(path) or (is_head_log(path) and change.after.size >= change.before.size)

    return {path: change for path, change in changes.items() if not is_addition(path, change)}
