"""Whether a run wrote part of a change, judged by content and not by what anyone says."""

import re
from pathlib import Path

from quire.receipts.commits.repository import Repository
from quire.receipts.receipt import RunReceipt
from quire.workspace.git import PLAIN_DIFF, GitObjects
from quire.workspace.snapshots.log import TurnLog, read_logs
from quire.workspace.snapshots.store import SnapshotStore

_MOST_FILES = 50  # looked at for one run
_SUBSTANTIAL = 20  # characters, without white space


class Authorship:
    """The change from the tree `base` to the tree `new`."""

    def __init__(self, repository: Repository, base: str, new: str, paths: set[str]) -> None:
        self._repository, self._trees, self._paths = repository, (base, new), paths
        self._logs: dict[Path, list[TurnLog]] = {}

    async def includes(self, run: RunReceipt, store: SnapshotStore) -> bool:
        """Tell whether a file is as the run left it, or has lines that the run added or removed."""
        if not (run.tree.before and run.tree.after):
            return False
        within = store.root.relative_to(self._repository.top)
        shared = [path for path in run.tree.written if str(within / path) in self._paths]
        if shared and self._is_undone(run, store):
            return False
        for path in shared[:_MOST_FILES]:
            blob, lines = await _edits(self._repository, *self._trees, str(within / path))
            its_blob, its_lines = await _edits(store, run.tree.before, run.tree.after, path)
            common = lines & its_lines
            is_enough = sum(len(line) - 1 for line in common) >= _SUBSTANTIAL
            if blob == its_blob or is_enough or (lines and lines == common):
                return True
        return False

    def _is_undone(self, run: RunReceipt, store: SnapshotStore) -> bool:
        """A worker with no turn of its own is undone with those of its overseer that it spans."""
        if store.root not in self._logs:
            every = read_logs(store)
            self._logs[store.root] = [log for log in every if log.marks and not log.begun.covered]
        logs = [log for log in self._logs[store.root] if log.begun.at <= run.ended_at]
        turns = [log for log in logs if log.begun.session == run.lineage.session_id][-1:]
        if run.worker and not turns:
            theirs = [log for log in logs if log.begun.session == run.worker.commission.acp_client]
            earlier = sum(log.begun.at <= run.started_at for log in theirs)
            turns = theirs[max(0, earlier - 1) :]
        return bool(turns) and all(turn.is_undone for turn in turns)


async def _edits(objects: GitObjects, old: str, new: str, path: str) -> tuple[bytes, set[bytes]]:
    """Return a file's new id, and its changed lines with their signs and without white space."""
    options = ("-p", "-U0", "--full-index", *PLAIN_DIFF)
    patch = await objects.output("--literal-pathspecs", "diff-tree", *options, old, new, "--", path)
    heading, _, hunks = patch.partition(b"\n@@")
    blob = re.search(rb"^index \w+\.\.(\w+)", heading, re.MULTILINE)
    lines = (b"".join(line.split()) for line in hunks.split(b"\n") if line[:1] in (b"+", b"-"))
    return blob[1] if blob else b"", {line for line in lines if line[1:]}
