"""The compete topology: its candidates, its winner, and merging that into the project."""

import os
import stat
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.events import Notice
from quire.core.process import Runner, ignore
from quire.core.text import KB, clip_line, format_count, format_list, one_line
from quire.core.work import WorkerRun
from quire.dispatch.context import DispatchContext
from quire.dispatch.contracts import parse_answer
from quire.dispatch.recipes import ResultContract
from quire.dispatch.records import BatchRecord, CandidateEdit, StoredFile
from quire.dispatch.worktrees import Worktree, new_group, remove_group, snapshot_tree
from quire.ledger.entries import Checked
from quire.workspace.editing import diff
from quire.workspace.files import display_path, real_path, replace_content
from quire.workspace.git import git_launch
from quire.workspace.textfile import TextFile
from quire.workspace.undo.store import UndoStore

_SYMLINK_MODE = "120000"
_MAX_PATCH = 64 * KB
_MAX_CLAIMS = 1_500


class Competition:
    """The candidates of one batch: a worktree for each, and what each has changed."""

    def __init__(
        self,
        context: DispatchContext,
        group: Path,
        project: UndoStore,
        start: str,
        is_sandboxed: bool,
    ) -> None:
        self.is_sandboxed = is_sandboxed
        self.edits: dict[str, list[CandidateEdit]] = {}
        self.for_judge: dict[str, str] = {}
        """The checks, claims and patch of each candidate that succeeded, by their titles."""
        self._context = context
        self._group = group
        self._project = project
        self._start = start

    async def add_candidate(self, candidate: str, setup: str) -> Worktree:
        """Make a candidate's worktree, and run the set-up command in it."""
        context = self._context
        worktree = Worktree(
            context.paths, self._group / candidate, context.runner, self._project.limits
        )
        await worktree.fill(self._project, self._start)
        if setup:
            await context.run_setup(setup, worktree.path)
        await worktree.begin()
        return worktree

    async def collect(
        self, candidate: str, worktree: Worktree, run: WorkerRun | None, checks: Sequence[Checked]
    ) -> None:
        """Save a candidate's changes and, if it succeeded, what the judge is to see of it."""
        self.edits[candidate], patch = await worktree.changes()
        if not (run and run.state == "succeeded"):
            return
        folder = display_path(self._context.root, worktree.path)
        results = "\n".join(map(_check_line, checks)) or "No check ran on its final files."
        texts = {
            f"Candidate {candidate}'s checks, as Quire recorded them": results,
            f"Candidate {candidate}'s own claims, which nobody has checked": clip_line(
                run.answer, _MAX_CLAIMS
            ),
            f"Candidate {candidate}, whose files are in {folder}": patch or "It changed nothing.",
        }
        self.for_judge |= {title: self._context.redact(text) for title, text in texts.items()}


def _check_line(check: Checked) -> str:
    status = "passed" if check.passed else "FAILED"
    if check.exit_code:
        status += f" (exit {check.exit_code})"
    if check.tree and check.tree.before != check.tree.after:
        status += ", and files changed while it ran"
    facts = (one_line(text, 400) for text in (check.facts.summary, check.facts.error) if text)
    return " | ".join((f"{one_line(check.check, 200)}: {status}", *facts))


@asynccontextmanager
async def open_competition(context: DispatchContext, name: str) -> AsyncIterator[Competition]:
    """Yield a competition that starts from the project as it is, and then remove it."""
    group = new_group(context.root, name)
    try:
        project = UndoStore(
            context.paths, context.root, context.runner, context.permissions().settings.undo
        )
        if not (is_sandboxed := bool(await context.has_sandbox())):
            context.emit(Notice("warning", "With no sandbox, candidates can edit but run nothing."))
        yield Competition(context, group, project, await snapshot_tree(project), is_sandboxed)
    finally:
        await remove_group(context.paths, context.runner, context.root, group)


def winner_of(record: BatchRecord) -> str | None:
    """Return the candidate that the judge chose, if both of them succeeded."""
    last = {each.step: each.runs[-1] for each in record.assignments if each.runs}
    succeeded = {step: run for step, run in last.items() if run.state == "succeeded"}
    if not (judge := succeeded.get("judge")):
        return None
    winner = str(parse_answer(ResultContract("judge-report"), judge.answer).winner)
    return winner if winner in record.candidates and winner in succeeded else None


async def conclude_competition(
    context: DispatchContext, record: BatchRecord, *, apply: bool
) -> tuple[str, bool]:
    """Return a sentence on who won, and whether it means failure. `apply` merges the winner."""
    winner = winner_of(record)
    how = f'To apply one, use apply_winner={{"batch":"{record.id}","candidate":{winner or 1}}}.'
    how += " The user can use /apply."
    if not winner:
        return f"There is no winner. {how}", True
    if not apply:
        return f"Candidate {winner} won, and is not applied yet. {how}", False
    try:
        return f"Candidate {winner} won. {await apply_candidate(context, record, winner)}", False
    except QuireError as error:
        return f"Candidate {winner} won. {error} {how}", True


async def apply_candidate(context: DispatchContext, record: BatchRecord, candidate: str) -> str:
    """Merge a candidate's changes into the project, and say what was applied."""
    if (edits := record.candidates.get(candidate)) is None:
        raise UsageError(f"Batch {record.id} has no candidate {candidate}.")
    async with context.record_changes([context.root / edit.path for edit in edits]):
        await _apply_edits(context, edits)
    return (
        f"Applied {format_count(len(edits), 'file')}: "
        f"{format_list([edit.path for edit in edits], 10)}."
    )


async def _apply_edits(context: DispatchContext, edits: Sequence[CandidateEdit]) -> None:
    """Merge each file three ways. If any conflicts or is guarded, raise and change nothing."""

    def content(version: StoredFile | None) -> bytes | None:
        return (context.paths.blobs / version.blob).read_bytes() if version else None

    merged: dict[CandidateEdit, bytes | None] = {}
    refused = []
    for edit in edits:
        path = context.root / edit.path
        base = content(edit.before)
        theirs = content(edit.after)
        is_closed = real_path(path.parent) != path.parent or context.is_guarded(path)
        if edit.is_uncopied:
            refused.append(f"{edit.path} (too large to keep, or not a plain file)")
        elif is_closed or (path.is_dir() and not path.is_symlink()):
            refused.append(f"{edit.path} (protected, or not a plain path)")
        elif (ours := _read_current(path)) in (base, theirs):
            merged[edit] = theirs
        elif (
            both := await _merge_three_ways(context.runner, ours, base, theirs)
        ) is not None and not path.is_symlink():
            merged[edit] = both
        else:
            refused.append(f"{edit.path} (changed here too; set that aside first)")
    if refused:
        raise QuireError(f"Nothing was applied, because of {format_list(refused, 8)}.")
    for edit in sorted(merged, key=lambda edit: edit.after is not None):  # removals make room
        _write(context.root / edit.path, merged[edit], edit)


def render_edits(blobs: Path, edits: Sequence[CandidateEdit]) -> str:
    """Return the changes for a person to read, and name the files for which there is no room."""
    patch = ""
    for at, edit in enumerate(edits):
        patch += "".join(f"{line}\n" for line in _patch_lines(blobs, edit) if line)
        if len(patch) > _MAX_PATCH:
            rest = format_list([one_line(each.path, 200) for each in edits[at:]], 100)
            shown = patch[:_MAX_PATCH].rpartition("\n")[0]
            return f"{shown}\nNot shown: the rest of {rest}"
    return patch.removesuffix("\n")


def _patch_lines(blobs: Path, edit: CandidateEdit) -> Iterator[str]:
    name = one_line(edit.path, 200)
    versions = (edit.before, edit.after)
    yield f"diff --git a/{name} b/{name}"
    if edit.after is None:
        yield "Not shown: it has no copy" if edit.is_uncopied else "deleted file"
        return
    if edit.after.mode != (edit.before.mode if edit.before else "100644"):
        yield f"new mode {edit.after.mode}{', a link' * (edit.after.mode == _SYMLINK_MODE)}"
    try:
        before, after = (TextFile.load(blobs / each.blob).text if each else "" for each in versions)
    except QuireError:
        yield "Not shown: it is not text, or is too large"
    else:
        yield diff(before, after, most=None)


def _read_current(path: Path) -> bytes | None:
    if path.is_symlink():
        return os.fsencode(path.readlink())
    return path.read_bytes() if path.is_file() else None


async def _merge_three_ways(runner: Runner, *versions: bytes | None) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in enumerate(versions):
            if content is None:
                return None
            Path(folder, str(name)).write_bytes(content)
        output = bytearray()
        launch = git_launch(Path(folder), "merge-file", "-p", "0", "1", "2")
        return bytes(output) if await runner.run(launch, output.extend, ignore) == 0 else None


def _write(path: Path, content: bytes | None, edit: CandidateEdit) -> None:
    mode = edit.after.mode if edit.after else ""
    if content is None or mode == _SYMLINK_MODE or path.is_symlink():
        path.unlink(missing_ok=True)
    if content is not None and mode == _SYMLINK_MODE:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.fsdecode(content))
    elif content is not None:
        replace_content(path, content)
        if mode != (edit.before.mode if edit.before else "100644"):
            now = stat.S_IMODE(path.stat().st_mode)
            path.chmod(now | (now & 0o444) >> 2 if mode == "100755" else now & ~0o111)
