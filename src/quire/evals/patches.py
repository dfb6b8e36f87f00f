"""What a runner changed, whether it staged that, committed it or left it new."""

import re
from contextlib import closing, suppress

from quire.evals.metrics import Metrics, under
from quire.workspace.snapshots.newcomers import OVER_BUDGET
from quire.workspace.snapshots.scanner import TOO_LARGE, TreeScanner
from quire.workspace.snapshots.store import Snapshot, SnapshotStore

_PATHS_AT_ONCE = 200
_TEST = re.compile(r"(?i)(^|/)(tests?/.|test_[^/]*$|conftest\.py$)|[._-](test|spec)s?\.\w+$")


class PatchRecorder:
    def __init__(self, store: SnapshotStore) -> None:
        self._store, self._since = store, 0.0
        self._before: Snapshot

    async def begin(self) -> None:
        """The mark is a file's time, since that of the clock can be a little ahead of it."""
        self._before = await self._snapshot()
        (mark := self._store.folder / "began").touch()
        self._since = mark.stat().st_ctime

    async def patch(self) -> tuple[str, Metrics]:
        """Return it as `git apply` takes it. If a change is too large for it, it has no figures."""
        after = await self._snapshot()
        comparing = "diff-tree", "-r", "--no-renames", self._before.tree, after.tree
        fields = await self._store.fields(*comparing, "-z", "--name-status")
        paths, patch = fields[1::2], ""
        for start in range(0, len(paths), _PATHS_AT_ONCE):
            patch += await self._text(comparing, paths[start : start + _PATHS_AT_ONCE])
        if {TOO_LARGE, OVER_BUDGET} & set(self._touched_without_a_copy(after).values()):
            return patch, {}
        # A new conftest.py can overrule every test.
        old = (
            p for p, how in zip(paths, fields[::2], strict=True) if how != "A" or "conftest" in p
        )
        tests = sum(
            bool(_TEST.search(p)) for p in (*old, *self._touched_without_a_copy(self._before))
        )
        sizes = {"bytes": len(patch.encode()), "filesChanged": len(paths)}
        return patch, under("patch", testFilesModified=tests, **sizes)

    async def _snapshot(self) -> Snapshot:
        with closing(TreeScanner(self._store)) as scanner:
            return await scanner.take()

    def _touched_without_a_copy(self, snapshot: Snapshot) -> dict[str, str]:
        touched = {}
        for name, why in self._store.notes(snapshot).uncopied.items():
            with suppress(OSError):
                if (
                    path := self._store.root / name
                ).is_file() and path.stat().st_ctime > self._since:
                    touched[name] = why
        return touched

    async def _text(self, comparing: tuple[str, ...], paths: list[str]) -> str:
        asking = "--literal-pathspecs", *comparing, "-p", "--binary", "--", *paths
        try:
            return (await self._store.output(*asking)).decode()
        except UnicodeError:  # JSON cannot carry it as text
            if paths[1:]:
                return "".join([await self._text(comparing, [path]) for path in paths])
            return (await self._store.output("-c", "diff.default.binary=true", *asking)).decode()
