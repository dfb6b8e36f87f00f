"""A worker's changes in a node's copy, which are on record here until they are merged or dropped.

The record is made before the worker starts, so that the work can be found after any crash.
"""

import asyncio
import glob
import os
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.model import ModelInfo
from quire.core.records import Record, now, to_json
from quire.core.text import escape_controls, format_list
from quire.core.work import ParentSpan, WorkOrder
from quire.dispatch.context import DispatchContext
from quire.dispatch.copies import MergeResult, NodeCopy, SentTree
from quire.dispatch.copies.merging import Recording, is_project_path
from quire.dispatch.nodes import find_node
from quire.dispatch.protocol import REPORT_FOLDERS, SentFile
from quire.ledger.entries import Snapshotted, TurnClosed
from quire.project.validation.contract import PinnedContract
from quire.receipts.changed_tests import changed_tests
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.project_ids import ProjectRegistry
from quire.storage.owners import is_alive
from quire.storage.reading import read_stored
from quire.storage.saving import save_atomically
from quire.workspace.files import real_path, replace_content
from quire.workspace.undo.log import Credited
from quire.workspace.undo.new_paths import NewPathClassifier
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore

FORMAT_VERSION = 1

_SILENCE_SECONDS = 7 * 24 * 3600  # for which another machine's worker may be running

_merging = WeakValueDictionary[Path, asyncio.Lock]()


class WorkRecord(Record, frozen=True):
    """A run that holds a copy of `root`, which is the `project` or a candidate's worktree.

    `written` are the files that its tools wrote, which come back even if git ignores them. With no
    `owner`, the run is over and its work is kept.
    """

    version: int
    run: str
    at: str
    project: str
    root: str
    sent: SentTree
    order: WorkOrder
    model: ModelInfo
    owner: str | None
    write_roots: tuple[str, ...] | None = None
    protected: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    reports: tuple[SentFile, ...] = ()

    def in_project(self, project: Path) -> "WorkRecord":
        """Return the record as one of the project itself, where that is now."""

        def moved(paths: tuple[str, ...]) -> tuple[str, ...]:
            inside = (path for path in map(Path, paths) if path.is_relative_to(self.root))
            return tuple(str(project / path.relative_to(self.root)) for path in inside)

        roots = self.write_roots and moved(self.write_roots)
        return replace(self, root=str(project), write_roots=roots, protected=moved(self.protected))

    @property
    def advice(self) -> str:
        return (
            f"Its changes are kept on {self.order.node.id}, and are not in the project. "
            f"`quire fleet fetch {self.run}` merges them, or drops them with --discard."
        )


class MergedWork(Record, frozen=True):
    """A merge, and the project's `tree` at the time `since`, which is just after it."""

    result: MergeResult
    snapshot: Snapshotted
    tree: str
    since: str

    def closing_entry(self, own: TurnClosed) -> TurnClosed:
        """Return a run's last entry, with what changed here in place of what did on the node."""
        result = self.result
        every = sorted({*result.changed, *result.outputs})
        changed = [name for name in every if not name.startswith(f"{PROJECT_FOLDER}/artifacts/")]
        return replace(
            own,
            verification="unvalidated_mutation" if changed else "no_mutation",
            changed=tuple(changed),
            borrowed=tuple(name for name in own.borrowed if name in changed),
            tree=self.tree,
        )


def record_path(paths: Paths, run: str) -> Path:
    return paths.node_work / f"{run}.json"


def kept_work(paths: Paths, project: Path, warn: Callable[[str], object]) -> list[WorkRecord]:
    """Return a project's work that waits on nodes, oldest first."""
    found = []
    projects = ProjectRegistry(paths.state)
    for path in paths.node_work.glob("*.json"):
        try:
            record = read_stored(path, WorkRecord, newest=FORMAT_VERSION, remedy="Delete it")
        except UsageError as error:
            warn(str(error))
        except FileNotFoundError:  # it has just been merged
            pass
        else:
            is_running = record.owner and is_alive(record.owner, path, _SILENCE_SECONDS)
            if not is_running and projects.locate(record.project, record.at) == project:
                found.append(record.in_project(project))
    return sorted(found, key=lambda record: record.at)


class NodeWork:
    """Merges, keeps or drops the work of one record."""

    def __init__(self, context: DispatchContext, record: WorkRecord) -> None:
        """Raise `UsageError` if the settings no longer have its node."""
        self.record = record
        self._context = context
        self._settings = settings = context.permissions().settings
        self._root = root = Path(record.root)
        node = find_node(settings.fleet, record.order.node.id)
        if not (node and node.workdir):
            raise UsageError(
                f"The node `{record.order.node.id}` has no `workdir` now. Put it back."
            )
        self._store = UndoStore(context.paths, root, context.runner, settings.undo)
        self._copy = NodeCopy(node, root, context.paths, settings, context.runner)

    def save(self) -> None:
        self._context.paths.node_work.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_atomically(record_path(self._context.paths, self.record.run), to_json(self.record))

    def forget(self) -> None:
        record_path(self._context.paths, self.record.run).unlink(missing_ok=True)

    def keep(self) -> None:
        self.record = replace(self.record, owner=None)
        with suppress(OSError):  # then it counts as kept once this process has ended
            self.save()

    async def release(self) -> None:
        """Give up the copy, and with it whatever was not merged."""
        await self._copy.release(self.record.sent)
        self.forget()

    async def merge(
        self, session: str, parent: ParentSpan | None, borrowed: Collection[str] = ()
    ) -> MergedWork:
        """Merge the changes as a turn of `session`, which undo treats like a local worker's."""
        record, store = self.record, self._store

        @asynccontextmanager
        async def recording(paths: list[Path]) -> AsyncIterator[None]:
            async with recorder.span(paths) as span:
                span.turn.log.append(*(Credited(span.number, "other", p) for p in borrowed))
                yield

        async with _merging.setdefault(self._root, asyncio.Lock()):
            with closing(ChangeRecorder(store, session, self._context.emit, parent)) as recorder:
                recorder.begin_turn(record.order.task)
                result = await self._bring_back(recording)
                async with recorder.span():  # its log keeps the trees, even if nothing has changed
                    since = now()
                    after = await recorder.tree()
                    before = await recorder.tree_before_turn()
        tests = await changed_tests(store, before, after, self._root)
        return MergedWork(result, Snapshotted(before, tuple(tests)), after, since)

    async def _bring_back(self, recording: Recording) -> MergeResult:
        """Fetch the source, the reports, and what the tools wrote that is not taken for source."""
        record, root = self.record, self._root
        is_guarded = self._guard()
        written = list(filter(is_project_path, record.written))
        self._store.create()
        classifier = NewPathClassifier(self._store)
        others = {*await classifier.ignored(written), *await classifier.built(written)}
        unseen = sorted(name for name in others if os.path.lexists(root / name))
        outputs = list(map(glob.escape, sorted(others.difference(unseen))))
        result = await self._copy.bring_back(
            record.sent, outputs=outputs, record=recording, is_guarded=is_guarded
        )
        saved = []
        for report in record.reports:
            path = root / report.path
            is_plain = report.path.startswith(REPORT_FOLDERS) and real_path(path) == path
            if is_plain and not is_guarded(path):
                async with recording([path]):
                    replace_content(path, report.data)
                saved.append(report.path)
        left = f"Left on {record.order.node.id}, as yours is no source and was never sent"
        lists = {"Saved": saved, left: [name for name in unseen if name not in result.changed]}
        notes = (f"{what}: {format_list(names, 10)}." for what, names in lists.items() if names)
        text = "\n".join(filter(None, (result.text, *map(escape_controls, notes))))
        return replace(result, outputs=(*result.outputs, *saved), text=text)

    def _guard(self) -> Callable[[Path], bool]:
        """Return the test of what this worker may not change. The merge adds the safety files."""
        context, record = self._context, self.record
        by_now = [each.path for each in context.permissions().protected if each.source == "user"]
        (contract := PinnedContract(self._root, context.paths)).reload()
        closed = [*map(Path, (*record.protected, *by_now)), *contract.reference_files]
        roots = (record.root,) if record.write_roots is None else record.write_roots
        return lambda path: (
            any(map(path.is_relative_to, closed)) or not any(map(path.is_relative_to, roots))
        )
