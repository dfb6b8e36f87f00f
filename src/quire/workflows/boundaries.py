"""A run's changes to the project: whose they are, and rolling back those outside a boundary."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from msgspec.structs import replace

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
from quire.workflows.log import BoundaryJudged, BoundaryOpened, TaskAttempted
from quire.workflows.progress import WorkflowProgress
from quire.workspace.git import head_commit
from quire.workspace.undo.changes import Changes, PathChange, net_changes, turn_events
from quire.workspace.undo.history import close_killed_turn, family_saves
from quire.workspace.undo.log import TurnLog, read_logs
from quire.workspace.undo.new_paths import OVER_BUDGET
from quire.workspace.undo.report import describe_uncopied
from quire.workspace.undo.restore import Restorer, back_up, pending_changes
from quire.workspace.undo.scanned import changed_without_a_copy
from quire.workspace.undo.scanner import TOO_LARGE
from quire.workspace.undo.sources import source_changes
from quire.workspace.undo.store import Snapshot, UndoStore
from quire.workspace.undo.versions import ABSENT, FileVersion

_WATCHED_WITHOUT_A_COPY = (TOO_LARGE, OVER_BUDGET)


async def changes_by_task(
    store: UndoStore, progress: WorkflowProgress
) -> list[tuple[str, Changes]]:
    """Return the changes that each task made to source files."""
    found = []
    for attempt in progress.attempts:
        changes = await source_changes(store, await _changes_of(store, _logs_of(store, [attempt])))
        found.append((attempt.task, {p: c for p, c in changes.items() if not c.shared}))
    return found


async def recover_run(store: UndoStore, root_id: str, progress: WorkflowProgress) -> None:
    """Close what a killed run left open. Raise `UsageError` if finished work has gone."""
    for attempt in (each for each in progress.attempts if each.task not in progress.ended):
        await close_killed_turn(store, attempt.session)
    await close_killed_turn(store, root_id)
    whole = await _changes_of(store, _logs_of(store, progress.attempts))
    for task, made in await changes_by_task(store, progress):
        is_gone = made and made.keys() <= whole.keys() and not pending_changes(store, made)
        if is_gone and task in progress.in_state("succeeded"):
            raise UsageError(
                f"What `{task}` did to {format_list(list(made), 5)} has been taken back since. "
                "Bring it back, as with `quire redo` or `git stash pop`, or start a new run."
            )


def _logs_of(store: UndoStore, attempts: Sequence[TaskAttempted]) -> list[TurnLog]:
    sessions = {attempt.session for attempt in attempts}
    return [log for log in read_logs(store) if log.header.session in sessions]


async def _changes_of(store: UndoStore, logs: list[TurnLog]) -> Changes:
    """Return the net changes of some tasks, without those of an attempt that was rolled back."""
    every = read_logs(store)
    events = [e for log in logs if not log.is_undone for e in await turn_events(store, log, every)]
    changes = net_changes(sorted(events, key=lambda event: event.time))
    # A snapshot may have caught a file that takes Quire's own output.
    written = _open_for_writing(store.root, [path for path, c in changes.items() if c.scanned])
    return {path: change for path, change in changes.items() if path not in written}


def _open_for_writing(root: Path, paths: Collection[str]) -> set[str]:
    """Return those of the paths that a process has open for writing."""
    wanted = {str(root / path): path for path in paths}
    found = set[str]()
    for process in psutil.process_iter() if wanted else ():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                files = (file for file in process.open_files() if file.path in wanted)
                found |= {wanted[f.path] for f in files if getattr(f, "mode", "w") != "r"}
    return found


async def open_window(
    run: WorkflowContext, name: str, tasks: Sequence[WorkflowTask]
) -> BoundaryOpened:
    """Note the project's tree before some tasks whose changes are to be judged."""
    before = Snapshot(await run.recorder.tree(), "")
    names = tuple(task.id for task in tasks)
    turn = run.span.as_parent.turn
    return BoundaryOpened(name, names, before, now(), head_commit(run.store.root), turn)


async def judge(run: WorkflowContext, window: BoundaryOpened) -> BoundaryJudged:
    """Roll back what a window's tasks changed outside their `writes`, and sign a verdict."""
    tasks = [run.prepared.contract.tasks[name] for name in window.tasks]
    allow = [entry for task in tasks for entry in task.work.writes]
    logs = _logs_of(run.store, run.progress.attempts[run.progress.attempts_before_window :])
    after = await run.recorder.tree()
    every = await _changes_of(run.store, logs)
    changes: Changes = {}
    violating: Changes = {}
    left: dict[str, str] = {}
    kept = []
    for _ in range(2):  # putting back a .gitignore may bring more to light
        changes = dict(sorted((changes | await _judged(run.store, logs, every)).items()))
        new = changes.keys() - violating.keys()
        if not (more := {p: changes[p] for p in sorted(new) if not is_within_writes(allow, p)}):
            break
        kept.append(back_up(run.store, more))
        violating |= more
        made = {p: c for p, c in every.items() if c.is_folder and c.before == ABSENT}
        folders = {p: c for p, c in made.items() if any(n.startswith(f"{p}/") for n in more)}
        left |= await _roll_back(run, logs, every, more | folders)
    violations = list(violating)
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
        after=after,
        changed_paths=list(changes)[:MAX_LISTED],
        violations=violations[:MAX_LISTED],
        rolled_back=[
            RolledBack(path, "removed" if violating[path].before == ABSENT else "restored")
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


async def _judged(store: UndoStore, logs: list[TurnLog], changes: Changes) -> Changes:
    """Choose the changes that a boundary is about: those to what git does not ignore.

    A file that is too large for a snapshot is judged by its times.
    """
    unnamed = {path: replace(change, named=False) for path, change in changes.items()}
    judged = await source_changes(store, unnamed)
    for path, change in changes.items():
        if {change.before.content, change.after.content} & set(_WATCHED_WITHOUT_A_COPY):
            judged[path] = change
    for log in logs:
        for path, (_, why) in changed_without_a_copy(store, log.marks, set(judged)).items():
            if why in _WATCHED_WITHOUT_A_COPY:
                uncopied = FileVersion("uncopied", why)
                judged.setdefault(path, PathChange(uncopied, uncopied))
    return judged


async def _roll_back(
    run: WorkflowContext, logs: list[TurnLog], every: Changes, violating: Changes
) -> dict[str, str]:
    """Restore files, and return why any is not. Nothing that is somebody else's is replaced."""
    left = {
        path: f"it has no copy, being {describe_uncopied(version.content)}"
        for path, change in violating.items()
        for version in (change.before, change.after)
        if version.kind == "uncopied" and not change.is_restorable
    }
    pending = pending_changes(run.store, {p: c for p, c in violating.items() if p not in left})
    for path, change in pending.items():
        if not change.is_folder and (change.shared or not change.after.matches(every[path].after)):
            left[path] = "somebody else has changed it since"
    saves = {n: s for log in logs for n, s in family_saves(log, read_logs(run.store)).items()}
    restorer = Restorer(run.store, run.span.turn.log, run.span.number, saves)
    with run.store.scratch_folder() as scratch:
        await restorer.fetch(every, {p: c for p, c in pending.items() if p not in left}, scratch)
        await restorer.restore()
    restorer.drop_restored_links()
    return left | restorer.failures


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
