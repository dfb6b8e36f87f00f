"""What git knows of the two sides: the base's files, and which are tracked or ignored now."""

import os
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.process import Runner
from quire.workspace.git import (
    PLAIN_DIFF,
    filterless_launch,
    git_folder,
    git_output,
    split_fields,
)

_SUBMODULE = "160000"
_SECONDS = 600


class GitListing:
    """The files of a project and its submodules, by their names in the project.

    `base` says where the content of each of the base's files is: in the working tree if it has not
    changed, or else in the folder `export`. The repository is only read.
    """

    def __init__(self, root: Path, export: Path, runner: Runner) -> None:
        self.commit = ""
        self.base: dict[str, Path] = {}
        self.tracked: set[str] = set()
        self.committed: set[str] = set()
        """The files of HEAD."""
        self.ignored: set[str] = set()
        self._root = root
        self._export = export
        self._runner = runner

    async def load(self, ref: str) -> None:
        """Read the listing, or raise `UsageError` if there is no such base."""
        if not git_folder(self._root):
            raise UsageError(
                f"{self._root} is not in a git repository, so there is no base. "
                "Run `git init`, and commit the version to compare with."
            )
        try:
            self.commit = await self._resolve(self._root, ref)
        except FileNotFoundError:
            raise UsageError("git is not installed. Install it, to read the base.") from None
        if not self.commit and await self._resolve(self._root, "HEAD"):
            raise UsageError(f"The base `{ref}` is not a commit. Give a branch, a tag or an id.")
        if not self.commit:
            raise UsageError("There are no commits yet. Commit the version to compare with.")
        await self._add_repository("", self.commit)
        if not self.base:
            raise UsageError(f"`{ref}` has no files in {self._root}. Give a commit that has.")

    async def _resolve(self, folder: Path, ref: str) -> str:
        query = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
        return (await self._git(folder, *query, max_status=1)).decode().strip()

    async def _add_repository(self, prefix: str, commit: str) -> None:
        folder = self._root / prefix

        async def names(*arguments: str) -> set[str]:
            listed = split_fields(await self._git(folder, arguments[0], "-z", *arguments[1:]))
            return {prefix + name.rstrip("/") for name in listed}

        self.tracked |= await names("ls-files")
        self.ignored |= await names("ls-files", "-oi", "--exclude-standard", "--directory")
        if await self._resolve(folder, "HEAD"):
            self.committed |= await names("ls-tree", "-r", "--name-only", "HEAD")
        plain = "--name-only", "--no-renames", "--relative", *PLAIN_DIFF
        changed = await names("diff", *plain, commit, "--")
        flagged = split_fields(await self._git(folder, "ls-files", "-z", "-v"))
        unwatched = (row[2:] for row in flagged if row[0] != "H")  # `diff` skips these
        changed |= {prefix + name for name in unwatched if os.path.lexists(folder / name)}
        wanted = []
        for row in split_fields(await self._git(folder, "ls-tree", "-r", "-z", commit)):
            about, name = row.split("\t", 1)
            mode, _, object_id = about.split()
            if mode == _SUBMODULE:
                await self._add_submodule(prefix + name, object_id)
            elif prefix + name in changed:
                wanted.append(name)
            elif os.path.lexists(folder / name):  # a sparse checkout leaves it out of both
                self.base[prefix + name] = folder / name
        if wanted:
            await self._check_out(prefix, commit, wanted)

    async def _add_submodule(self, name: str, commit: str) -> None:
        if not (self._root / name / ".git").exists():
            return
        if not await self._resolve(self._root / name, commit):
            raise UsageError(
                f"The submodule {name} lacks {commit[:7]}, which the base needs. "
                f"Run `git -C {name} fetch`."
            )
        await self._add_repository(f"{name}/", commit)

    async def _check_out(self, prefix: str, commit: str, names: list[str]) -> None:
        """Write files of a commit to the export, through an index of its own."""
        folder = self._root / prefix
        inside = os.fsdecode(await self._git(folder, "rev-parse", "--show-prefix")).rstrip("\n")
        target = self._export / str(len(self.base))
        target.mkdir(parents=True)
        index = target.with_suffix(".index")
        await self._git(folder, "-c", "core.splitIndex=false", "read-tree", commit, index=index)
        listed = os.fsencode("".join(f"{name}\0" for name in names))
        write = "checkout-index", f"--prefix={target}/", "-z", "--stdin"
        await self._git(folder, *write, index=index, stdin=listed)
        self.base |= {prefix + name: target / inside / name for name in names}

    async def _git(
        self,
        folder: Path,
        *arguments: str,
        max_status: int = 0,
        index: Path | None = None,
        stdin: bytes = b"",
    ) -> bytes:
        launch = await filterless_launch(self._runner, folder, *arguments)
        env = {**launch.env, **({"GIT_INDEX_FILE": str(index)} if index else {})}
        launch = replace(launch, env=env, stdin=stdin, timeout=_SECONDS)
        try:
            return await git_output(self._runner, launch, max_status)
        except TimeoutError:
            raise QuireError(f"git took over {_SECONDS} s in {folder}. Try again.") from None
