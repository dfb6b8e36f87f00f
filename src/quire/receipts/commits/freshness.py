"""Whether a check ran on exactly the files of a tree.

A snapshot holds files byte for byte, so its ids usually equal the tree's. They do not where git
filters a file, in a submodule, or where the snapshot has no copy. Such a file counts if git finds
it equal to the tree's now, and it has not been touched since the check began.
"""

import os
from collections.abc import Iterable
from datetime import datetime
from typing import Self

from quire.core.records import Record
from quire.receipts.commits.repository import Repository
from quire.receipts.receipt import ReceiptCheck
from quire.settings.paths import INERT_PARTS, PROJECT_FOLDER
from quire.workspace.git import tree_entries
from quire.workspace.snapshots.newcomers import lineage
from quire.workspace.snapshots.store import SnapshotStore

_REPORTS = {f"{PROJECT_FOLDER}/{name}" for name in INERT_PARTS}


class TreeMatcher(Record, frozen=True):
    """`entries` are the tree's. `deleted` is what it drops, and `unlike` what differs on disk."""

    repository: Repository
    entries: dict[str, str]
    deleted: set[str]
    unlike: set[str]

    @classmethod
    async def of(cls, repository: Repository, tree: str, changed: set[str]) -> Self:
        entries = await tree_entries(repository, tree)
        how = ("--name-only", "-z", "--no-renames", "--ignore-submodules=none")
        flagged = await repository.names("ls-files", "-v", "-z")
        unwatched = {row[2:] for row in flagged if not row.startswith("H")}
        unlike = await repository.names("diff", *how, tree, "--") | unwatched
        return cls(repository, entries, changed - entries.keys(), unlike)

    async def holds(self, check: ReceiptCheck, store: SnapshotStore) -> bool:
        """A file that the check saw and the tree lacks counts against it, unless git ignores it.

        A pass must also have left the files as they were. A failure counts whatever it wrote.
        """
        if (stretch := check.tree) is None:
            return False
        prefix = f"{store.root.relative_to(self.repository.top)}/".removeprefix("./")
        before, after = [
            {prefix + path: entry for path, entry in (await tree_entries(store, tree)).items()}
            for tree in (stretch.before, stretch.after if check.passed else stretch.before)
        ]
        entries = self.entries
        unproven = {p for p in entries if not entries[p] == before.get(p) == after.get(p)}
        extra = {
            p
            for p in before.keys() - entries.keys()
            if _REPORTS.isdisjoint(lineage(p.removeprefix(prefix)))
        }
        in_submodules = {p for p in extra if not unproven.isdisjoint(lineage(p))}
        # Outside the project, the folder of a deleted file shows when it went.
        emptied = {os.path.dirname(p) for p in self.deleted if not p.startswith(prefix)}  # noqa: PTH120
        return (
            unproven.isdisjoint(self.unlike)
            and self._untouched({*unproven, *in_submodules, *emptied}, stretch.since)
            and await self._ignored(extra - in_submodules)
        )

    def _untouched(self, paths: Iterable[str], since: str) -> bool:
        start = datetime.fromisoformat(since).timestamp() + 0.001  # it was rounded down
        try:
            return all((self.repository.top / path).lstat().st_ctime < start for path in paths)
        except OSError:
            return False

    async def _ignored(self, paths: set[str]) -> bool:
        asked = ("--no-literal-pathspecs", "check-ignore", "-z", "--stdin")
        return not paths or paths == await self.repository.names(*asked, given=[*paths], fine=128)
