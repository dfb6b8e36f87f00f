"""The change that a reviewer reads: what is uncommitted, or a branch since it left its base."""

import os
from collections.abc import Callable
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import MB
from quire.workspace.editing import diff
from quire.workspace.files import real_path
from quire.workspace.git import (
    PLAIN_DIFF,
    filterless_launch,
    git_output,
    split_fields,
    without_encoded_images,
)
from quire.workspace.textfile import TextFile

_USUAL_BASES = ("origin/HEAD", "main", "master", "origin/main", "origin/master")
_MAX_NEW = 2 * MB  # of untracked files' text, beyond which they are only named


class WorkTree(Record, frozen=True):
    """A project's files in git. The content of those that are `hidden` is never read."""

    root: Path
    runner: Runner
    hidden: Callable[[Path], bool]

    async def has_commit(self, name: str) -> bool:
        query = ("rev-parse", "-q", "--verify", f"{name}^{{commit}}")
        return not name.startswith("-") and bool(await self._word(*query))

    async def usual_base(self) -> str | None:
        """Return the branch from which others are taken to start."""
        return next(iter([each for each in _USUAL_BASES if await self.has_commit(each)]), None)

    async def branch(self) -> str:
        return await self._word("symbolic-ref", "-q", "--short", "HEAD")

    async def changes_since(self, base: str) -> str:
        """Return the diff from where HEAD left `base` to the files, untracked ones included."""
        if not await self.has_commit("HEAD"):
            start = await self._word("hash-object", "-t", "tree", os.devnull)
        elif not (start := await self._word("merge-base", "HEAD", base)):
            raise QuireError(f"This branch has no commit in common with {base}. Name another base.")
        compare = ("diff", *PLAIN_DIFF, "--relative", start)
        changed = split_fields(await self._git(*compare, "--no-renames", "--name-only", "-z"))
        secrets = [name for name in changed if self.hidden(self.root / name)]
        # A secret file's content would show under the name that it was moved to.
        renames = "--no-renames" if secrets else "--find-renames"
        left_out = (f":(exclude,literal){name}" for name in secrets)
        patch = (await self._git(*compare, renames, "--", ".", *left_out)).decode(errors="replace")
        patch = without_encoded_images(patch)
        patch += "".join(f"Changed, and may hold secrets: {name}\n" for name in secrets)
        room = len(patch) + _MAX_NEW
        for name in split_fields(await self._git("ls-files", "-z", "-o", "--exclude-standard")):
            patch += f"New file: {name}\n{self._added_lines(name) if len(patch) < room else ''}"
        return patch

    def _added_lines(self, name: str) -> str:
        path = self.root / name
        try:
            if real_path(path) != path or self.hidden(path) or path.stat().st_size > _MAX_NEW:
                return ""
            return diff("", TextFile.load(path).text, most=None) + "\n"
        except (QuireError, OSError):  # it is not text
            return ""

    async def _word(self, *arguments: str) -> str:
        return os.fsdecode(await self._git(*arguments, max_status=1)).strip()

    async def _git(self, *arguments: str, max_status: int = 0) -> bytes:
        launch = await filterless_launch(self.runner, self.root, *arguments)
        return await git_output(self.runner, launch, max_status)
