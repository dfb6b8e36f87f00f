"""What compete adds to a plan: a worktree for each candidate, and what became of each."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from quire.core.events import Notice
from quire.dispatch.context import DispatchContext
from quire.dispatch.records import CandidateEdit
from quire.dispatch.worktrees import Worktree, new_group, remove_group, whole_tree
from quire.workspace.files import shown
from quire.workspace.snapshots.store import SnapshotStore


class Competition:
    def __init__(
        self,
        host: DispatchContext,
        group: Path,
        project: SnapshotStore,
        start: str,
        is_sandboxed: bool,
    ) -> None:
        self.is_sandboxed = is_sandboxed
        self.edits: dict[str, list[CandidateEdit]] = {}
        self.exhibits: dict[str, str] = {}
        """For the judge, by title: the patch of each candidate that succeeded."""
        self._host, self._group, self._project, self._start = host, group, project, start

    async def enter(self, candidate: str, setup: str) -> Worktree:
        host = self._host
        worktree = Worktree(host.paths, self._group / candidate, host.runner, self._project.limits)
        await worktree.fill(self._project, self._start)
        if setup:
            await host.set_up(setup, worktree.path)
        await worktree.begin()
        return worktree

    async def leave(self, candidate: str, worktree: Worktree, *, succeeded: bool) -> None:
        self.edits[candidate], patch = await worktree.changes()
        if succeeded:
            title = (
                f"Candidate {candidate}, whose files are in {shown(self._host.root, worktree.path)}"
            )
            self.exhibits[title] = self._host.redact(patch) or "It changed nothing."


@asynccontextmanager
async def contest(host: DispatchContext, name: str) -> AsyncIterator[Competition]:
    group = new_group(host.root, name)
    try:
        project = SnapshotStore(host.paths, host.root, host.runner, host.authority().settings.undo)
        if not (is_sandboxed := bool(await host.has_sandbox())):
            host.emit(Notice("warning", "With no sandbox, candidates can edit but run nothing."))
        yield Competition(host, group, project, await whole_tree(project), is_sandboxed)
    finally:
        await remove_group(host.paths, host.runner, host.root, group)
