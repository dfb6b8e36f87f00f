"""A run's changes to the project: whose they are, and rolling back those outside a boundary."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

import psutil

from quire.core.errors import UsageError
from quire.core.records import now
from quire.core.text import format_list
from quire.receipts.activity import MAX_LISTED
from quire.receipts.envelope import sign
from quire.receipts.keys import signing_key
from quire.receipts.receipt import BoundaryVerdict, RolledBack, Unrecoverable
from quire.storage.saving import save_atomically
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask, is_within_writes
from quire.workflows.log import BoundaryJudged, BoundaryOpened
from quire.workflows.progress import WorkflowProgress
from quire.workspace.git import head_commit
from quire.workspace.snapshots.changes import (
    Changes,
    FileVersion,
    PathChange,
    changes_between,
    net_changes,
)
from quire.workspace.snapshots.history import close_killed_turn
from quire.workspace.snapshots.log import read_logs
from quire.workspace.snapshots.new_paths import OVER_BUDGET
from quire.workspace.snapshots.report import describe_uncopied
from quire.workspace.snapshots.restore import back_up, restore
from quire.workspace.snapshots.scanner import TOO_LARGE, TreeScanner
from quire.workspace.snapshots.store import Snapshot, SnapshotStore


async def changes_by_task(
    store: SnapshotStore, progress: WorkflowProgress
) -> list[tuple[str, Changes]]:
    """Return what changed during each task's own calls, and not between them."""
    tasks = {attempt.session: attempt.task for attempt in progress.attempts}
    logs = (log for log in read_logs(store) if log.header.session in tasks)
    found = [(tasks[log.header.session], await net_changes(store, log.marks)) for log in logs]
    return [
        (task, {p: c for p, c in each.items() if not (c.is_folder or c.shared)})
        for task, each in found
    ]


async def recover_run(store: SnapshotStore, root_id: str, progress: WorkflowProgress) -> None:
    """Close what a killed run left open. Raise `UsageError` if finished work has gone."""
    for attempt in (each for each in progress.attempts if each.task not in progress.ended):
        await close_killed_turn(store, attempt.session)
    if not ((last := await close_killed_turn(store, root_id)) and last.marks):
        return
    with closing(TreeScanner(store)) as scanner:
        since = await changes_between(store, last.marks[-1].snapshot, await scanner.take())
    for task, made in await changes_by_task(store, progress) if since else ():
        is_gone = made and all(p in since and since[p].after == c.before for p, c in made.items())
        if is_gone and task in progress.in_state("succeeded"):
            raise UsageError(
                f"What `{task}` did to {format_list(list(made), 5)} "
                "has been taken back since. Bring it "
                "back, as with `quire redo` or `git stash pop`, or start a new run."
            )


def open_for_writing(root: Path, paths: Collection[str]) -> set[str]:
    """Return those of the paths that a process has open for writing.

    One may be a log of Quire's own output. The steps are over, so the process is not one of theirs.
    """
    wanted = {str(root / path): path for path in paths}
    found = set[str]()
    for process in psutil.process_iter() if wanted else ():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                files = (file for file in process.open_files() if file.path in wanted)
                found |= {wanted[f.path] for f in files if getattr(f, "mode", "w") != "r"}
    return found


_WATCHED_WITHOUT_A_COPY = (TOO_LARGE, OVER_BUDGET)


async def open_window(
    run: WorkflowContext, name: str, tasks: Sequence[WorkflowTask]
) -> BoundaryOpened:
    """Snapshot the project before some tasks, so that their changes can be judged."""
    before = await run.recorder.snapshot()
    names = tuple(task.id for task in tasks)
    assert run.recorder.log
    return BoundaryOpened(
        name, names, before, now(), head_commit(run.store.root), run.recorder.log.header.id
    )


async def changed_since_kill(run: WorkflowContext, window: BoundaryOpened) -> set[str]:
    """Return the paths changed since a run was killed, which are not its doing."""
    marks = [m for log in read_logs(run.store) if log.header.id == window.turn for m in log.marks]
    then, late = (marks[-1].snapshot, marks[-1].shared) if marks else (window.before, ())
    return {*late, *await changes_between(run.store, then, await run.recorder.snapshot())}


async def judge(
    run: WorkflowContext, window: BoundaryOpened, user_paths: Collection[str]
) -> BoundaryJudged:
    """Roll back what a window's tasks changed outside their `writes`, and sign a verdict.

    The `user_paths` have changed since the run was killed, and are left alone.
    """
    tasks = [run.prepared.contract.tasks[name] for name in window.tasks]
    allow = [entry for task in tasks for entry in task.work.writes]
    after = present = await run.recorder.snapshot()
    changes: Changes = {}
    violating: Changes = {}
    left: dict[str, str] = {}
    kept = []
    for _ in range(2):  # putting back a .gitignore may bring more to light
        changes = await _changes(run, window, present) | changes
        new = changes.keys() - violating.keys() - set(user_paths)
        new = {path for path in new if not is_within_writes(allow, path)}
        more = {path: changes[path] for path in sorted(new - open_for_writing(run.store.root, new))}
        if all(change.is_folder for change in more.values()):
            break
        kept.append(await back_up(run.store, more))
        violating |= more
        left |= await _roll_back(run, window, more)
        present = await run.recorder.snapshot()
    violations = [path for path, change in violating.items() if not change.is_folder]
    if violations and head_commit(run.store.root) != window.head:
        left[".git"] = "a commit was made, which may hold the change"
    undone = [path for path in violations if path not in left]
    verdict = BoundaryVerdict(
        run.runner.id,
        window.window,
        list(window.tasks),
        allow,
        window.head,
        window.at,
        now(),
        before=window.before.tree,
        after=after.tree,
        changed_paths=[path for path, c in changes.items() if not c.is_folder][:MAX_LISTED],
        violations=violations[:MAX_LISTED],
        rolled_back=[
            RolledBack(path, "removed" if violating[path].before.kind == "absent" else "restored")
            for path in undone[:MAX_LISTED]
        ],
        unrecoverable=[Unrecoverable(*each) for each in left.items()][:MAX_LISTED],
        status="rollback-incomplete" if left else "rolled-back" if violations else "clean",
        reason="writes_boundary_violation" if violations else None,
        kept=[str(folder) for folder in kept if folder],
    )
    file = _save_verdict(run, verdict)
    if not violations:
        return BoundaryJudged(window.window, False, (), None)
    facts = [f"rolled back {format_list(undone, 10)}"] if undone else []
    facts += (f"what was there is kept in {folder}" for folder in verdict.kept)
    facts += (f"could not restore {path} ({why})" for path, why in list(left.items())[:10])
    suspects = tuple(task.id for task in tasks if task.work.writes or task.work.kind == "code")
    detail = f"{verdict.reason}: {'; '.join(facts)}. Verdict: {file}"
    return BoundaryJudged(window.window, True, suspects or window.tasks, detail)


async def _changes(run: WorkflowContext, window: BoundaryOpened, after: Snapshot) -> Changes:
    """Return a window's changes, without what git ignores.

    A file that is too large to copy is judged by its times.
    """
    found = await changes_between(run.store, window.before, after)
    found = {path: change for path, change in found.items() if not _is_ignored(change)}
    return dict(sorted((dict(_touched_large_files(run, window, after)) | found).items()))


def _is_ignored(change: PathChange) -> bool:
    """Tell whether a file differs only because the rules for ignoring have changed."""
    uncopied = (each for each in (change.before, change.after) if each.kind == "uncopied")
    return any(each.content not in _WATCHED_WITHOUT_A_COPY for each in uncopied)


def _touched_large_files(
    run: WorkflowContext, window: BoundaryOpened, after: Snapshot
) -> Iterator[tuple[str, PathChange]]:
    since = datetime.fromisoformat(window.at).timestamp()
    for path, why in run.store.notes(after).uncopied.items():
        with suppress(OSError):
            if why in _WATCHED_WITHOUT_A_COPY and (run.store.root / path).lstat().st_ctime > since:
                yield path, PathChange(FileVersion("uncopied", why), FileVersion("uncopied", why))


async def _roll_back(
    run: WorkflowContext, window: BoundaryOpened, violating: Changes
) -> dict[str, str]:
    """Restore files, and return why any is not restored. One with no copy is never removed."""
    uncopied = {
        path: f"it has no copy, being {describe_uncopied(version.content)}"
        for path, change in violating.items()
        for version in (change.before, change.after)
        if version.kind == "uncopied" and not change.is_restorable
    }
    failed = await restore(run.store, {p: c for p, c in violating.items() if p not in uncopied})
    still = await changes_between(run.store, window.before, await run.recorder.snapshot())
    again = {p: "it changed again" for p in violating if p in still and not still[p].is_folder}
    return again | failed | uncopied


def _save_verdict(run: WorkflowContext, verdict: BoundaryVerdict) -> str:
    """Save a signed verdict, beside any from before a resume, and return its path."""
    paths = run.store.paths
    (folder := paths.write_boundaries / run.runner.id).mkdir(
        mode=0o700, parents=True, exist_ok=True
    )
    files = (folder / f"{verdict.window}{f'.{n}' if n > 1 else ''}.json" for n in count(1))
    save_atomically(
        file := next(f for f in files if not f.exists()), sign(verdict, signing_key(paths))[0]
    )
    return str(file)
