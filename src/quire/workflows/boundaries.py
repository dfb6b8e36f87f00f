"""Write boundaries: what changed outside them is put back from a snapshot, under a verdict."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import count

from quire.core.records import now
from quire.core.text import listed
from quire.receipts.account import MAX_LISTED
from quire.receipts.boundary import BoundaryVerdict, RolledBack, Unrecoverable
from quire.receipts.envelope import sign
from quire.receipts.keys import signing_key
from quire.storage.saving import save
from quire.workflows.changes import being_written
from quire.workflows.context import WorkflowContext
from quire.workflows.contract import WorkflowTask, allows
from quire.workflows.log import WindowJudged, WindowOpened
from quire.workspace.git import head_commit
from quire.workspace.snapshots.changes import Changes, FileVersion, PathChange, changes_between
from quire.workspace.snapshots.log import read_logs
from quire.workspace.snapshots.newcomers import OVER_BUDGET
from quire.workspace.snapshots.report import why_uncopied
from quire.workspace.snapshots.restore import restore, set_aside
from quire.workspace.snapshots.scanner import TOO_LARGE
from quire.workspace.snapshots.store import Snapshot

_WATCHED_WITHOUT_A_COPY = (TOO_LARGE, OVER_BUDGET)


async def open_window(
    run: WorkflowContext, name: str, tasks: Sequence[WorkflowTask]
) -> WindowOpened:
    before, names = await run.recorder.snapshot(), tuple(task.id for task in tasks)
    assert run.recorder.log
    return WindowOpened(
        name, names, before, now(), head_commit(run.store.root), run.recorder.log.begun.id
    )


async def changed_since_death(run: WorkflowContext, window: WindowOpened) -> set[str]:
    """Name what has changed since a run was killed in a window, and so is not its doing."""
    marks = [m for log in read_logs(run.store) if log.begun.id == window.turn for m in log.marks]
    then, late = (marks[-1].snapshot, marks[-1].shared) if marks else (window.before, ())
    return {*late, *await changes_between(run.store, then, await run.recorder.snapshot())}


async def judge(run: WorkflowContext, window: WindowOpened, users: Collection[str]) -> WindowJudged:
    """The `users` paths have changed since the run was killed, and are left alone."""
    tasks = [run.prepared.contract.tasks[name] for name in window.tasks]
    allow = [entry for task in tasks for entry in task.work.writes]
    after = present = await run.recorder.snapshot()
    changes: Changes = {}
    strays: Changes = {}
    left: dict[str, str] = {}
    kept = []
    for _ in range(2):  # putting back a .gitignore may bring more to light
        changes = await _changes(run, window, present) | changes
        new = changes.keys() - strays.keys() - set(users)
        new = {path for path in new if not allows(allow, path)}
        more = {path: changes[path] for path in sorted(new - being_written(run.store.root, new))}
        if all(change.is_folder for change in more.values()):
            break
        kept.append(await set_aside(run.store, more))
        strays, left = strays | more, left | await _roll_back(run, window, more)
        present = await run.recorder.snapshot()
    violations = [path for path, change in strays.items() if not change.is_folder]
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
            RolledBack(path, "removed" if strays[path].before.kind == "absent" else "restored")
            for path in undone[:MAX_LISTED]
        ],
        unrecoverable=[Unrecoverable(*each) for each in left.items()][:MAX_LISTED],
        status="rollback-incomplete" if left else "rolled-back" if violations else "clean",
        reason="writes_boundary_violation" if violations else None,
        kept=[str(folder) for folder in kept if folder],
    )
    file = _saved(run, verdict)
    if not violations:
        return WindowJudged(window.window, False, (), None)
    facts = [f"rolled back {listed(undone, 10)}"] if undone else []
    facts += (f"what was there is kept in {folder}" for folder in verdict.kept)
    facts += (f"could not restore {path} ({why})" for path, why in list(left.items())[:10])
    able = tuple(task.id for task in tasks if task.work.writes or task.work.kind == "code")
    detail = f"{verdict.reason}: {'; '.join(facts)}. Verdict: {file}"
    return WindowJudged(window.window, True, able or window.tasks, detail)


async def _changes(run: WorkflowContext, window: WindowOpened, after: Snapshot) -> Changes:
    """What git ignores is not looked at. What is too large to copy is judged by its times."""
    found = await changes_between(run.store, window.before, after)
    found = {path: change for path, change in found.items() if not _is_ignored(change)}
    return dict(sorted((dict(_touched(run, window, after)) | found).items()))


def _is_ignored(change: PathChange) -> bool:
    """A file that the rules for ignoring have let go, or taken in, has not changed by that."""
    uncopied = (each for each in (change.before, change.after) if each.kind == "uncopied")
    return any(each.content not in _WATCHED_WITHOUT_A_COPY for each in uncopied)


def _touched(
    run: WorkflowContext, window: WindowOpened, after: Snapshot
) -> Iterator[tuple[str, PathChange]]:
    since = datetime.fromisoformat(window.at).timestamp()
    for path, why in run.store.notes(after).uncopied.items():
        with suppress(OSError):
            if why in _WATCHED_WITHOUT_A_COPY and (run.store.root / path).lstat().st_ctime > since:
                yield path, PathChange(FileVersion("uncopied", why), FileVersion("uncopied", why))


async def _roll_back(run: WorkflowContext, window: WindowOpened, strays: Changes) -> dict[str, str]:
    """Return what is not as it was, and why. What has no copy is never removed."""
    uncopied = {
        path: f"it has no copy, being {why_uncopied(version.content)}"
        for path, change in strays.items()
        for version in (change.before, change.after)
        if version.kind == "uncopied" and not change.is_restorable
    }
    failed = await restore(run.store, {p: c for p, c in strays.items() if p not in uncopied})
    still = await changes_between(run.store, window.before, await run.recorder.snapshot())
    again = {p: "it changed again" for p in strays if p in still and not still[p].is_folder}
    return again | failed | uncopied


def _saved(run: WorkflowContext, verdict: BoundaryVerdict) -> str:
    """A window that is opened again after a resume keeps its earlier verdict too."""
    paths = run.store.paths
    (folder := paths.write_boundaries / run.runner.id).mkdir(
        mode=0o700, parents=True, exist_ok=True
    )
    files = (folder / f"{verdict.window}{f'.{n}' if n > 1 else ''}.json" for n in count(1))
    save(file := next(f for f in files if not f.exists()), sign(verdict, signing_key(paths))[0])
    return str(file)
