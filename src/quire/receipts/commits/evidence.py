"""The evidence for a commit: which signed runs wrote, checked or reviewed its tree."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from quire.core.checks import redact_facts, untested_reason
from quire.core.records import Record
from quire.receipts.archive import RunArchive
from quire.receipts.changed_tests import changed_tests
from quire.receipts.commits.repository import Repository
from quire.receipts.envelope import BadReceiptError
from quire.receipts.index import read_receipt, receipt_path
from quire.receipts.keys import trusted_signers
from quire.receipts.receipt import (
    CommitCheck,
    ContributingRun,
    ReceiptCheck,
    RunReceipt,
)
from quire.receipts.redaction import redact_assignments
from quire.settings.paths import PROJECT_FOLDER, TRUST_EXEMPT
from quire.settings.project_ids import ProjectRegistry
from quire.settings.schema import UndoSettings
from quire.workspace.git import PLAIN_DIFF, GitObjects, tree_entries
from quire.workspace.undo.build_output import BuildOutput
from quire.workspace.undo.log import TurnLog, read_logs
from quire.workspace.undo.new_paths import path_and_parents
from quire.workspace.undo.store import UndoStore, UndoStoreError

_MAX_FILES = 50  # looked at for one run
_MAX_ADDED = 200  # new files among which a renamed one is looked for
_MIN_SHARED_CHARACTERS = 20  # characters, without white space


class Authorship:
    """A test of which runs wrote part of the change from tree `base` to tree `new`, by content."""

    def __init__(self, repository: Repository, base: str, new: str, paths: set[str]) -> None:
        self._repository = repository
        self._trees = base, new
        self._paths = paths
        self._added: list[tuple[bytes, set[bytes]]] | None = None
        self._logs: dict[Path, list[TurnLog]] = {}

    async def includes(self, run: RunReceipt, store: UndoStore) -> bool:
        """Tell whether a file is as the run left it, or has lines that the run added or removed."""
        if not (run.tree.before and run.tree.after):
            return False
        within = store.root.relative_to(self._repository.top)
        shared = [path for path in run.tree.written if str(within / path) in self._paths]
        gone = [path for path in run.tree.written if not os.path.lexists(store.root / path)]
        if (shared or gone) and self._is_undone(run, store):
            return False
        for path in shared[:_MAX_FILES]:
            blob, lines = await _file_edits(self._repository, *self._trees, str(within / path))
            run_blob, run_lines = await _file_edits(store, run.tree.before, run.tree.after, path)
            common = lines & run_lines
            is_enough = _characters(common) >= _MIN_SHARED_CHARACTERS
            if blob == run_blob or is_enough or (lines and lines == common):
                return True
        for path in gone[:_MAX_FILES] if await self._added_files() else ():
            if await self._was_renamed(
                *await _file_edits(store, run.tree.before, run.tree.after, path)
            ):
                return True
        return False

    async def _was_renamed(self, blob: bytes, lines: set[bytes]) -> bool:
        """Tell whether a new file is one that a run wrote, or has most of what the run added."""
        written = {line for line in lines if line.startswith(b"+")}
        least = max(_MIN_SHARED_CHARACTERS, _characters(written) / 2)
        return bool(written) and any(
            new_blob == blob or _characters(written & new_lines) >= least
            for new_blob, new_lines in await self._added_files()
        )

    async def _added_files(self) -> list[tuple[bytes, set[bytes]]]:
        """Return the id and the lines of each file that the change adds."""
        if self._added is None:
            options = "-r", "-z", "--name-only", "--no-renames", "--diff-filter=A"
            names = sorted(await self._repository.names("diff-tree", *options, *self._trees))
            self._added = [
                await _file_edits(self._repository, *self._trees, name)
                for name in names[:_MAX_ADDED]
            ]
        return self._added

    def _is_undone(self, run: RunReceipt, store: UndoStore) -> bool:
        """Tell whether a run was undone.

        A worker with no turn goes by its client's that it spans.
        """
        if store.root not in self._logs:
            every = read_logs(store)
            self._logs[store.root] = [log for log in every if not log.header.covered]
        logs = [log for log in self._logs[store.root] if log.header.at <= run.ended_at]
        turns = [log for log in logs if log.header.session == run.lineage.session_id][-1:]
        if run.worker and not turns:
            client_logs = [
                log for log in logs if log.header.session == run.worker.commission.snapshot_owner
            ]
            earlier = sum(log.header.at <= run.started_at for log in client_logs)
            turns = client_logs[max(0, earlier - 1) :]
        return bool(turns) and all(turn.is_undone for turn in turns)


def _characters(lines: set[bytes]) -> int:
    return sum(len(line) - 1 for line in lines)


async def _file_edits(
    objects: GitObjects, old: str, new: str, path: str
) -> tuple[bytes, set[bytes]]:
    """Return a file's new id, and its changed lines with their signs and without white space."""
    options = ("-p", "-U0", "--full-index", *PLAIN_DIFF)
    patch = await objects.output("--literal-pathspecs", "diff-tree", *options, old, new, "--", path)
    heading, _, hunks = patch.partition(b"\n@@")
    blob = re.search(rb"^index \w+\.\.(\w+)", heading, re.MULTILINE)
    lines = (b"".join(line.split()) for line in hunks.split(b"\n") if line[:1] in (b"+", b"-"))
    return blob[1] if blob else b"", {line for line in lines if line[1:]}


_REPORT_FOLDERS = {f"{PROJECT_FOLDER}/{name}" for name in TRUST_EXEMPT}


class TreeMatcher(Record, frozen=True):
    """A test of whether a check ran on exactly the files of a tree.

    A snapshot holds files byte for byte, so its ids usually equal the tree's. They do not where git
    filters a file, in a submodule, or where the snapshot has no copy. Such a file counts if git
    finds it equal to the tree's now, and it has not been touched since the check began.
    """

    repository: Repository
    entries: dict[str, str]
    deleted: set[str]
    differing: set[str]  # paths whose copy on disk is not the tree's

    @classmethod
    async def of(cls, repository: Repository, tree: str, changed: set[str]) -> Self:
        entries = await tree_entries(repository, tree)
        options = ("--name-only", "-z", "--no-renames", "--ignore-submodules=none")
        flagged = await repository.names("ls-files", "-v", "-z")
        unwatched = {row[2:] for row in flagged if not row.startswith("H")}
        differing = await repository.names("diff", *options, tree, "--") | unwatched
        return cls(repository, entries, changed - entries.keys(), differing)

    async def matches(self, check: ReceiptCheck, store: UndoStore) -> bool:
        """Tell whether a check saw this tree, and no other files but ignored ones and build output.

        A pass must also have left the files as they were. A failure counts whatever it wrote.
        """
        if (interval := check.tree) is None:
            return False
        prefix = f"{store.root.relative_to(self.repository.top)}/".removeprefix("./")
        before, after = [
            {prefix + path: entry for path, entry in (await tree_entries(store, tree)).items()}
            for tree in (interval.before, interval.after if check.passed else interval.before)
        ]
        entries = self.entries
        unproven = {p for p in entries if not entries[p] == before.get(p) == after.get(p)}
        extra = {
            p
            for p in before.keys() - entries.keys()
            if _REPORT_FOLDERS.isdisjoint(path_and_parents(p.removeprefix(prefix)))
        }
        extra -= BuildOutput(self.repository.top).tops(extra - self.deleted).keys()
        in_submodules = {p for p in extra if not unproven.isdisjoint(path_and_parents(p))}
        # Outside the project, the folder of a deleted file shows when it went.
        emptied = {os.path.dirname(p) for p in self.deleted if not p.startswith(prefix)}  # noqa: PTH120
        return (
            unproven.isdisjoint(self.differing)
            and self._are_untouched({*unproven, *in_submodules, *emptied}, interval.since)
            and await self._are_ignored(extra - in_submodules)
        )

    def _are_untouched(self, paths: Iterable[str], since: str) -> bool:
        start = datetime.fromisoformat(since).timestamp() + 0.001  # it was rounded down
        try:
            return all((self.repository.top / path).lstat().st_ctime < start for path in paths)
        except OSError:
            return False

    async def _are_ignored(self, paths: set[str]) -> bool:
        command = ("--no-literal-pathspecs", "check-ignore", "-z", "--stdin")
        return not paths or paths == await self.repository.names(*command, given=[*paths], fine=128)


MAX_RUNS = 500
MAX_CHECKS = 50


class CommitEvidence(Record, frozen=True):
    """The runs, checks and review that bear on one tree."""

    runs: list[ContributingRun]
    checks: list[CommitCheck]
    review: CommitCheck | None
    changed_tests: list[str]

    @property
    def is_assisted(self) -> bool:
        return any(run.authored for run in self.runs)

    @property
    def is_authored(self) -> bool:
        return any(run.authored and not run.delegated for run in self.runs)

    @property
    def is_tested(self) -> bool:
        return untested_reason(self.checks) is None


async def collect_evidence(
    runs: RunArchive, repository: Repository, base: str, tree: str
) -> CommitEvidence:
    """Gather evidence from the repository's newest runs. A run with no trees proves nothing."""
    changed = await repository.names("diff-tree", "-r", "-z", "--name-only", base, tree)
    authorship = Authorship(repository, base, tree, changed)
    matcher = await TreeMatcher.of(repository, tree, changed)
    authors: dict[str, ContributingRun] = {}
    candidates: list[tuple[ReceiptCheck, str, UndoStore]] = []
    review = None
    for run, digest, root in islice(_trusted_receipts(runs, repository.top), MAX_RUNS):
        store = UndoStore(runs.paths, root, repository.runner, UndoSettings())
        authored = False
        with suppress(UndoStoreError, OSError):
            authored = await authorship.includes(run, store)
            review = review or await _review(run, matcher, store)
        model = _anonymize(run.route.model, repository.top)
        authors[run.run_id] = ContributingRun(run.run_id, digest, model, authored, run.is_delegated)
        candidates += ((each, run.run_id, store) for each in reversed(run.checks))

    def shareable(text: str) -> str:
        return _anonymize(runs.redact(text), repository.top)

    checks = [
        CommitCheck(
            run_id,
            shareable(each.check),
            each.passed,
            each.exit_code,
            each.at,
            redact_facts(replace(each.facts, error=""), shareable),
        )
        for each, run_id in await _checks_on_tree(candidates, matcher)
    ]
    checkers = {each.run_id for each in (review, *checks) if each}
    contributions = [each for each in authors.values() if each.authored or each.run_id in checkers]
    tests = await changed_tests(repository, base, tree, repository.top)
    return CommitEvidence(contributions, checks, review, tests)


async def _checks_on_tree(
    candidates: list[tuple[ReceiptCheck, str, UndoStore]], matcher: TreeMatcher
) -> list[tuple[ReceiptCheck, str]]:
    """Return, oldest first, the checks that saw the tree. Of repeats, only the last is kept."""
    found: dict[object, tuple[ReceiptCheck, str]] = {}
    room = MAX_CHECKS
    for each, run_id, store in sorted(candidates, key=lambda row: row[0].at, reverse=True):
        key = each.check, each.passed, each.facts.scope
        if room and key not in found:
            room -= 1
            with suppress(UndoStoreError, OSError):
                if await matcher.matches(each, store):
                    found[key] = each, run_id
    return list(found.values())[::-1]


async def _review(run: RunReceipt, matcher: TreeMatcher, store: UndoStore) -> CommitCheck | None:
    """Return the verdict of a run that reviewed exactly the tree."""
    settlement = run.worker.settlement if run.worker else None
    if not (settlement and settlement.outcome == "succeeded"):
        return None
    check = ReceiptCheck(
        "review", settlement.quality != "fail", None, run.ended_at, settlement.reviewed
    )
    is_fresh = await matcher.matches(check, store)
    return CommitCheck(run.run_id, check.check, check.passed, None, check.at) if is_fresh else None


def _anonymize(text: str, top: Path) -> str:
    """Remove local paths, and the value of any variable, which may be a secret."""
    for folder, short in ((top, "."), (Path.home(), "~")):
        text = re.sub(rf"{re.escape(str(folder))}(?![\w.-])", short, text)
    return redact_assignments(text)


def _trusted_receipts(runs: RunArchive, top: Path) -> Iterator[tuple[RunReceipt, str, Path]]:
    """Yield each verified receipt of a repository, its digest, and where its project now is.

    The index is not trusted.
    """
    trusted = trusted_signers(runs.paths).keys()
    projects = ProjectRegistry(runs.paths.state)
    for row in runs.sealed_rows():
        root = projects.locate(row.project, row.started_at)
        if root and root.is_relative_to(top):
            with suppress(BadReceiptError):
                receipt, signed = read_receipt(receipt_path(runs.paths, row.run_id))
                if trusted & signed.signers and receipt.project == row.project:
                    yield receipt, signed.digest, root
