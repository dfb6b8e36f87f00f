"""Which changes to the project are a run's own, and whether they are still there."""

import os
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

import psutil

from quire.core.errors import UsageError
from quire.core.text import listed
from quire.workflows.progress import WorkflowProgress
from quire.workspace.snapshots.changes import Changes, changes_between, net_changes
from quire.workspace.snapshots.history import close_killed
from quire.workspace.snapshots.log import read_logs
from quire.workspace.snapshots.scanner import TreeScanner
from quire.workspace.snapshots.store import SnapshotStore


async def changes_by_task(
    store: SnapshotStore, progress: WorkflowProgress
) -> list[tuple[str, Changes]]:
    """Only what changed during a step's own calls counts, and not what did between them."""
    tasks = {attempt.session: attempt.task for attempt in progress.attempts}
    logs = (log for log in read_logs(store) if log.begun.session in tasks)
    found = [(tasks[log.begun.session], await net_changes(store, log.marks)) for log in logs]
    return [
        (task, {p: c for p, c in each.items() if not (c.is_folder or c.shared)})
        for task, each in found
    ]


async def take_over(store: SnapshotStore, root_id: str, progress: WorkflowProgress) -> None:
    """End what a killed run left open. Raise `UsageError` if a finished step's work has gone."""
    for attempt in (each for each in progress.attempts if each.task not in progress.ended):
        await close_killed(store, attempt.session)
    if not ((last := await close_killed(store, root_id)) and last.marks):
        return
    with closing(TreeScanner(store)) as scanner:
        since = await changes_between(store, last.marks[-1].snapshot, await scanner.take())
    for task, made in await changes_by_task(store, progress) if since else ():
        is_gone = made and all(p in since and since[p].after == c.before for p, c in made.items())
        if is_gone and task in progress.in_state("succeeded"):
            raise UsageError(
                f"What `{task}` did to {listed(list(made), 5)} has been taken back since. Bring it "
                "back, as with `quire redo` or `git stash pop`, or start a new run."
            )


def being_written(root: Path, paths: Collection[str]) -> set[str]:
    """Choose those that a process has open for writing, as it has a log of Quire's own output.

    The steps are over, so that process is not one of theirs.
    """
    wanted, found = {str(root / path): path for path in paths}, set[str]()
    for process in psutil.process_iter() if wanted else ():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                files = (file for file in process.open_files() if file.path in wanted)
                found |= {wanted[f.path] for f in files if getattr(f, "mode", "w") != "r"}
    return found
